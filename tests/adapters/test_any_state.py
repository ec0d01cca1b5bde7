"""Programs with random kinds of state, interrupted at random: each is exact, or is stopped."""

import json
import random
import re
import signal

import pytest

from tests import forks
from tests.harness import ROOT, Project

pytestmark = pytest.mark.slow

SAVED = (
    *("average", "frozen_copy", "window", "counts", "large_array", "global_sum", "own_generator"),
    *("own_schedule", "made_late", "second_loader", "cycle", "timers"),
)
UNSAVED = ("running_generator", "split_by_system")
DATA = {"lightning": ("one", "two", "reloaded", "stream"), "transformers": ("one", "stream")}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, template=ROOT / "tests" / "programs", server=forks.FRAMEWORKS)
    project.env["OMP_NUM_THREADS"] = "1"
    yield project
    project.close()


def launch(project, plan, *lines):
    words = "script=kinds.py", "training.checkpoint_every=3", *lines, "--", json.dumps(plan)
    return project.launch(*words, code=None)


def to_the_end(project, plan):
    result, run = launch(project, plan), project.run()
    for _ in plan["ends"]:
        if result.code == 143:
            result = run.train_on()
    return result, run.status


def final(result):
    return re.search("(?m)^FINAL .*", result.text)[0]


def assert_exact(project, plan):
    result, status = to_the_end(project, plan)
    assert result.code == 0, result.text
    alone = launch(project, plan | {"ends": {}}, "script_adapter=null", "exp_suffix=alone")
    assert final(result) == final(alone)
    assert (status["resume_check"], status["inexact"]) == ("matched", False), result.text


def draw(seed):
    chance = random.Random(seed)
    loop = chance.choice(sorted(DATA))
    ends = [(chance.randint(4, 6), chance.choice([signal.SIGTERM, signal.SIGKILL])) for _ in "ab"]
    kinds = chance.sample(SAVED, 4) + chance.sample(UNSAVED, chance.random() < 0.2)
    plan = {"loop": loop, "kinds": kinds, "seeded": True, "ends": dict(enumerate(ends))}
    return plan | {"data": chance.choice(DATA[loop]), "workers": chance.randint(0, 2)}


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled("^[0-3]$")
def test_a_random_program_is_exact_or_is_stopped(project, seed):
    plan = draw(seed)
    if set(plan["kinds"]).isdisjoint(UNSAVED):
        assert_exact(project, plan)
    else:
        _, status = to_the_end(project, plan)
        assert (status["failure"]["kind"], status["resume_check"]) == ("mismatch", "differs")


PLAIN = {"loop": "lightning", "kinds": [], "seeded": True, "data": "one", "workers": 0}
STOPS = {"ends": {0: (6, signal.SIGTERM), 1: (4, signal.SIGTERM)}}


@pytest.mark.parametrize(
    "changes",
    [
        {"kinds": SAVED},
        {"data": "two", "workers": 2},
        {"data": "reloaded"},
        {"loop": "transformers", "data": "stream"},
    ],
    ids=["all kinds", "two loaders", "reloaded loaders", "a stream with set_epoch"],
)
def test_the_hard_cases_are_exact(project, changes):
    assert_exact(project, PLAIN | STOPS | changes)


def test_a_mismatch_is_announced_keeps_the_checkpoint_and_the_advice_goes_on(project):
    plan = PLAIN | {"kinds": ["running_generator"], "ends": {0: (5, signal.SIGKILL)}}
    result, status = to_the_end(project, plan)
    run = project.run()
    assert (
        "cannot be saved (cannot pickle 'generator' object), so a resume will stop" in result.text
    )
    assert ([each["step"] for each in run.attempts][1:], run.checkpoints) == ([3], [3])
    assert "training.on_mismatch=continue" in status["failure"]["advice"]
    project.launch(f"resume={run.name}", "training.on_mismatch=continue")
    assert (run.status["state"], run.status["inexact"]) == ("finished", True)
    assert "Resume check: differs at step 3 (model.kinds" in project.call("status", run.name).out


def test_status_says_what_was_compared(project):
    launch(project, PLAIN | {"ends": {0: (6, signal.SIGKILL)}})
    line = r"Resume check: matched at step 3\. Compared: \d data sets, "
    line += r"\d unsaved tensors, \d+ restored values, 2 repeated steps\."
    assert re.search(line, project.call("status", project.run().name).out)
    launch(project, PLAIN | {"ends": {}}, "exp_suffix=whole")
    assert project.run("whole").status["resume_check"] is None


def test_a_program_with_no_seed_ends_as_it_would_have_and_another_run_differently(project):
    plan = PLAIN | {"seeded": False, "ends": {}}
    whole, run = launch(project, plan, "training.milestone_every=6"), project.run()
    for step in run.checkpoints[1:]:
        (run.output / f"checkpoints/step_{step}").rename(project.control / str(step))
    history = run.path / ".snaplaunch/history.json"
    history.write_text(history.read_text().replace('"finished"', '"interrupted"'))
    again = run.train_on()
    assert "resuming at step 6" in again.text
    assert final(again) == final(whole) != final(launch(project, plan, "exp_suffix=other"))
