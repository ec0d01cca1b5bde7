"""Hand-written loops end with the same weights, wherever they are interrupted."""

import json
import re
import signal

import pytest

from tests import forks
from tests.harness import ROOT, Project

pytestmark = pytest.mark.slow

STOP, KILL = signal.SIGTERM, signal.SIGKILL
FORMS = (
    *("epochs", "workers", "persistent_workers", "bar", "logging_generator", "prefetching"),
    *("prefetching_object", "filtering", "own_shuffle", "new_loader_each_epoch", "stream"),
    *("cycling", "bar_over_a_variable", "next_of_an_iterator", "next_of_a_generator"),
    *("accumulation", "two_optimizers", "by_hand", "loops_in_a_row", "phases", "folds"),
    *("models_made_in_the_loop", "own_checkpoints", "compiled", "accelerate", "fabric"),
)
UNSEEN = {"phases": (5, 9), "folds": (5, 9)}  # a script cannot see its step in a training's first


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, template=ROOT / "tests" / "programs", server=forks.FRAMEWORKS)
    project.env["OMP_NUM_THREADS"] = "1"
    yield project
    project.close()


def finals(text):
    return sorted(re.findall(r"FINAL \d .*", text))


def assert_exact(project, form, ends, *lines):
    """Launch it alone, and then with a signal in each attempt. Return the second run."""
    start = "script=loops.py", *lines
    alone = project.launch(*start, "script_adapter=null", "exp_suffix=alone", "--", form)
    project.env["ENDS"] = json.dumps(dict(enumerate(ends)))
    result = project.launch(*start, "script_adapter=loop", "--", form, code=None)
    run = project.run()
    for _ in ends:
        if result.code == 143:
            result = run.train_on()
    assert result.code == 0, run.log
    assert finals(result.text) == finals(alone.text) != [], run.log
    status = run.status
    assert (status["resume_check"], status["inexact"]) == ("matched", False), run.log
    assert len(run.attempts) == len(ends) + 1
    return run


@pytest.mark.parametrize("form", FORMS)
def test_a_loop_is_exact_from_its_first_turn_its_last_and_one_between(project, form):
    ends = [(4, STOP), (5, STOP), (10, KILL), (11, STOP)]
    run = assert_exact(project, form, ends, "training.checkpoint_every=7")
    is_new = 5 in UNSEEN.get(form, ())
    assert [attempt["start_step"] for attempt in run.attempts][:3] == [0, 4, 5 + is_new]


@pytest.mark.variant
@pytest.mark.parametrize("form", FORMS)
def test_a_loop_is_exact_from_every_step(project, form):
    steps = (step for step in range(2, 12) if step not in UNSEEN.get(form, ()))
    assert_exact(project, form, [(step, STOP) for step in steps])
