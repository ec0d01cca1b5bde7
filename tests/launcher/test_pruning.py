"""`sweep.prune` and `sweep.zip`."""

import json
import math

import pytest

from snaplaunch.runs.pruning import judge
from snaplaunch.runs.spec import Pruning
from tests.backends.test_chain import drain
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE, store

# It waits at its second step for the pruning decision, so the test does not depend on its speed.
REPORTS = """\
import json, pathlib, sys, time
record = pathlib.Path(".snaplaunch/rungs.json")
is_resumed = record.exists()
for step in range(1, 5):
    print(f"step {step} acc {sys.argv[1]}")
    while step == 2 and not is_resumed:
        time.sleep(0.05)
        if record.exists() and json.loads(record.read_text())["rungs"][0]["goes_on"]:
            break
"""
SCRIPT = (
    *(
        "script=reports.py",
        "script_args=${x}",
        r"script_metrics=step (?P<step>\d+) acc (?P<acc>\S+)",
    ),
    *("sweep.prune=halving", "sweep.prune_steps=2", "training.monitor=acc", "sweep.max_parallel=1"),
    NO_CLONE,
)


@pytest.mark.parametrize(
    ("name", "mode", "value", "others", "goes_on"),
    [
        ("halving", "min", 9, [], True),
        ("halving", "min", 2, [1], False),
        ("halving", "min", 1, [1], True),
        ("halving", "min", 2, [1, 3, 4, 5], False),
        ("halving", "min", 2, [1, 3, 4, 5, 6], True),
        ("halving", "max", 5, [1, 3, 4, 2, 6], True),
        ("halving", "max", 3.5, [1, 3, 4, 2, 6], False),
        ("median", "min", 9, [1, 2], True),
        ("median", "min", 2, [1, 2, 3], True),
        ("median", "min", 2.6, [1, 2, 3, 4], False),
        ("median", "max", 2.6, [1, 2, 3, 4], True),
        ("median", "min", None, [], False),
        ("halving", "max", math.inf, [1], False),
    ],
)
def test_the_rule(name, mode, value, others, goes_on):
    assert judge(Pruning(name, [1], "m", mode), 1, value, others).goes_on == goes_on


@pytest.mark.parametrize("where", ["here", "array", "chains"])
@pytest.mark.sampled("here")
def test_any_script_is_pruned_with_evidence_and_left_alone(project, request, where):
    project.write("reports.py", REPORTS)
    project.commit()
    cluster = None if where == "here" else request.getfixturevalue("cluster")
    keys = {"here": [], "array": ["slurm=true"], "chains": ["slurm=true", "job_sequence_length=2"]}
    said = project.launch(*SCRIPT, "-m", "+x=1,2,3,4", *keys[where]).out
    assert "Pruning by the highest acc, at step 2." in said
    if cluster:
        drain(cluster)
    sweep = project.run("sweep")
    by_start = sorted(
        project.statuses(sweep.name), key=lambda status: status["attempts"][0]["started"]
    )
    values = [status["metrics"]["acc"] for status in by_start]
    for at, status in enumerate(by_start):
        is_best = values[at] == max(values[: at + 1])
        assert (status["state"], len(status["attempts"])) == (
            "finished" if is_best else "pruned",
            1,
        )
        if not is_best:
            assert status["pruned"]["others"] == sorted(values[:at], reverse=True)
    pruned = next(status for status in by_start if status["pruned"])
    assert "pruned" in project.launch(f"resume={sweep.name}").out.partition("left as they are")[2]
    shown = project.call("status", pruned["name"]).out
    assert f"acc was {pruned['metrics']['acc']:g} at step 2, but among" in shown
    project.follow(shown)
    project.launch(f"resume={sweep.name}", "sweep.prune=null")
    if cluster:
        drain(cluster)
    assert {status["state"] for status in project.statuses(sweep.name)} == {"finished"}


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_pruned_trial_goes_on_to_the_bytes_that_it_would_have_had(project, unbroken):
    training = (
        "training.max_steps=90",
        "training.warmup_steps=0",
        "env.variables.OMP_NUM_THREADS=1",
    )
    project.launch(
        *training, "-m", "training.lr=1e-6,2e-6", "sweep.prune=halving", "sweep.max_parallel=1"
    )
    sweep = project.run("sweep")
    project.set("pace", 0.1)
    project.launch(f"resume={sweep.name}", "-m", "training.lr=0.02,0.03")
    project.unset("pace")
    poor = next(trial for trial in sweep.trials if trial.config["training"]["lr"] == 0.02)
    assert (poor.status["state"], poor.status["pruned"]["step"]) == ("pruned", 10)
    assert 10 <= poor.checkpoints[-1] == poor.status["step"] < 90
    project.launch(f"resume={poor.path}")
    assert poor.weights == unbroken(*training, "training.lr=0.02").weights


def test_what_cannot_be_pruned_is_said(project):
    sweep = ("-m", "training.seed=1,2", "sweep.prune=median")
    assert "sweep.prune_steps=" in project.refused(PLAIN, *sweep)
    assert "training.val_every=2" in project.refused(*sweep, "training.val_every=20")
    assert (
        "at step 2, 4, 6" in project.launch(*sweep, "training.val_every=2", "print_only=true").out
    )
    assert "need a sweep" in project.refused("sweep.prune=median")
    said = project.launch(PLAIN, *sweep, "sweep.prune_steps=[5]").err
    assert "sweep.prune did nothing: training.monitor is val/loss, but it logged nothing" in said
    assert "sweep.prune did nothing" in project.call("status", project.run("sweep").name).out
    assert "ends at step 20" in project.refused(*sweep, "sweep.prune_steps=[20]", "exp_suffix=b")


def test_a_script_that_counts_epochs_is_told_how_far_they_went(project):
    project.write("short.py", "print('epoch 40 loss 1')")
    project.commit()
    pattern = r"script_metrics=epoch (?P<step>\d+) loss (?P<loss>\S+)"
    rule = ("sweep.prune=median", "sweep.prune_steps=[100]", "training.monitor=loss")
    said = project.launch("script=short.py", pattern, *rule, "-m", "script_args=a,b").err
    assert "loss was last logged as step 40, and sweep.prune_steps starts at 100" in said


def test_a_metric_that_the_patterns_do_not_name_is_doubted_at_launch(project):
    project.write("reports.py", REPORTS)
    project.commit()
    lines = [*SCRIPT, "-m", "+x=1,2", "print_only=true"]
    lines.remove("training.monitor=acc")
    *_, advice = project.launch(*lines).err.split()
    assert advice == "training.monitor=acc"
    assert project.launch(*lines, advice).err == ""


def test_a_sweep_whose_rule_judged_no_trial_says_so(project):
    project.write("reports.py", REPORTS)
    project.commit()
    said = project.launch(*SCRIPT, "sweep.prune=median", "-m", "+x=1,2").err
    assert "sweep.prune=median can judge none of fewer than 4 trials" in said
    assert "judged no trial: fewer than 4 trials logged acc" in project.call("status").out
    project.launch(f"resume={project.run('sweep').name}", "-m", "+x=3,4")
    assert "judged no trial" not in project.call("status").out


def test_zipped_values_are_paired_and_crossed_with_the_rest(project, plan):
    lines = [PLAIN, "-m", "+a=1,2", "+b=x,y", "+c=7,8", "script_args='${a}${b}${c}'"]

    def points(*more):
        return sorted(planned.spec.arguments[-1] for planned in plan(*lines, *more).runs)

    assert points("sweep.zip=[a,b]") == ["1x7", "1x8", "2y7", "2y8"]
    assert points("sweep.zip=[[a,b,c]]") == ["1x7", "2y8"]
    assert points("sweep.zip=[c,a]", "sweep.trials=99") == ["1x7", "1y7", "2x8", "2y8"]
    assert "+a has 2, +d has 3" in project.refused(*lines, "+d=1,2,3", "sweep.zip=[a,d]")
    assert "not swept" in project.refused(*lines, "sweep.zip=[a,typo]")
    sweep = store(project, plan(*lines, NO_CLONE, "sweep.zip=[a,b,c]"))
    store(project, plan(f"resume={sweep.name}", "-m", "+a=3,4", "+b=v,w", "+c=5,6"))
    assert len(json.loads(project.call("status", "--json").out)) == 4
