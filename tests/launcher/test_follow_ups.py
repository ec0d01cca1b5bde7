"""`after_run`."""

import json

import pytest

from tests.backends.test_chain import drain
from tests.cluster import wait_until
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE, store

EVALUATE = """\
import json, os, pathlib, snaplaunch
parent = pathlib.Path(os.environ["SNAPLAUNCH_AFTER_DIR"])
assert (parent / "output/ended").exists()
word = json.loads((parent / "output/seen.jsonl").read_text().splitlines()[0])["argv"][0]
snaplaunch.log({"test/score": float(word)})
"""
AUTO = ("slurm=true", "job_sequence_length=auto")


@pytest.fixture(autouse=True)
def _evaluation(project):
    project.write("evaluate.py", EVALUATE)
    project.commit()


@pytest.mark.lengthy
def test_a_sweep_with_its_evaluations_queued_at_once(project, cluster):
    project.set("hold")
    project.set("fail_2")
    project.launch(PLAIN, "-m", "+x=1,2,3,4", "script_args=${x}", "slurm=true")
    sweep = project.run("sweep")
    both = [f"code_from={sweep.name}", f"after_run={sweep.name}"]
    project.launch(*both, "script=evaluate.py", "slurm=true")
    preempted = sweep.trials[2]
    preempted.wait_started()
    cluster.preempt(preempted.job_ids[0])
    preempted.wait_for(lambda: cluster.hasten() or len(preempted.seen) == 2, "it is back")
    project.unset("hold")
    wait_until(lambda: cluster.hasten() or not cluster.queue(), "the queue is empty")

    evaluations = project.run("evaluate")
    states = [trial.status["state"] for trial in evaluations.trials]
    assert states == ["finished", "cancelled", "finished", "finished"]
    why = f"it was to follow {sweep.trials[1].name}, which failed"
    assert why in project.call("status", evaluations.name).out
    assert evaluations.trials[1].attempts == []
    for named in ([sweep.name], []):
        rows = json.loads(
            project.call("compare", *named, "--metric=test/score", "--mode=max", "--json").out
        )
        assert [(row["settings"]["x"], row["best"]) for row in rows] == [
            (4, 4),
            (3, 3),
            (1, 1),
            (2, None),
        ]

    project.unset("fail_2")
    project.follow(project.refused(f"resume={evaluations.name}"))
    project.launch(f"resume={evaluations.name}")
    drain(cluster)
    assert evaluations.trials[1].metrics == [{"step": 0, "test/score": 2}]


def test_it_waits_for_links_that_are_added_later(project, cluster):
    project.set("hold")
    project.launch(PLAIN, "script_args=1", *AUTO)
    run = project.run()
    project.launch("script=evaluate.py", f"after_run={run.name}", "slurm=true", "exp_suffix=next")
    follower = project.run("next")
    for link in range(3):
        run.wait_started(link + 1)
        if link == 1:  # as if its dependency had been lost
            cluster.call("scontrol", "update", f"JobId={follower.job_ids[0]}", "Dependency=")
            wait_until(
                lambda: (
                    "afterany" in (job := cluster.job(follower.job_ids[0]))["Dependency"]
                    and job["Restarts"] == "1"
                ),
                "it waits again",
            )
        cluster.call("scancel", run.job_ids[link])
    run.wait_started(4)
    assert (follower.status["state"], follower.attempts) == ("queued", [])
    project.unset("hold")
    wait_until(lambda: cluster.hasten() or not cluster.queue(), "the queue is empty")
    assert follower.metrics == [{"step": 0, "test/score": 1}]


def test_cancelling_a_run_cancels_what_follows_it(project, cluster):
    project.launch(PLAIN, "slurm=true", "sbatch_args.begin=now+1hour")
    run = project.run()
    project.launch(PLAIN, f"after_run={run.name}", *AUTO, "exp_suffix=second")
    project.launch(
        PLAIN, f"after_run={project.run('second').name}", "slurm=true", "exp_suffix=third"
    )
    assert "Cancelled 2 follow-ups too" in project.call("cancel", run.name).out
    drain(cluster)
    assert (
        project.run("third")
        .status["why_cancelled"]
        .endswith(f"{project.run('second').name}, which was cancelled")
    )


def test_a_follow_up_finds_out_by_itself_that_its_parent_was_removed(project, cluster):
    project.launch(PLAIN, "slurm=true", "sbatch_args.begin=now+1hour")
    run = project.run()
    project.launch(PLAIN, f"after_run={run.name}", *AUTO, "exp_suffix=next")
    cluster.call("scancel", *run.job_ids)
    drain(cluster)
    assert "which was interrupted" in project.call("status", project.run("next").name).out
    assert project.run("next").seen == []


@pytest.mark.parametrize("fails", [False, True])
def test_here_the_launcher_waits(project, fails):
    project.set("hold")
    project.set("fail_1" if fails else "nothing")
    first = project.start(PLAIN, "script_args=1")
    run = project.run()
    second = project.start("script=evaluate.py", f"after_run={run.name}", "exp_suffix=next")
    assert project.run("next").status["state"] == "queued"
    project.unset("hold")
    project.finish(first, int(fails))
    assert ("which failed" in project.finish(second, int(fails))) == fails
    assert project.run("next").status["state"] == ("cancelled" if fails else "finished")
    assert ("test/score" in project.call("compare").out) != fails


@pytest.mark.slow
def test_init_from_is_bound_at_the_start(project, unbroken):
    flat = "training.decay_steps=0"
    project.pause_in(3)
    first = project.start(flat, "training.max_steps=10")
    project.wait_paused()
    run = project.run()
    lines = [f"after_run={run.name}", f"init_from={run.name}", flat, "exp_suffix=next"]
    assert "leaves nothing to do" in project.refused(*lines, "training.max_steps=10")
    second = project.start(*lines)
    best = f"init_from={run.output}/best.safetensors"
    third = project.start(PLAIN, f"after_run={run.name}", best, "exp_suffix=best")
    project.run("next"), project.run("best")
    project.go_on()
    for launch in (first, second, third):
        project.finish(launch)
    assert project.run("next").weights == unbroken(flat).weights
    copy = project.run("best").path / ".snaplaunch/init/weights.safetensors"
    assert copy.read_bytes() == (run.output / "best.safetensors").read_bytes()
    assert (
        len(json.loads(project.call("compare", "--json").out)) == 2
    )  # one trains, so it has a row


@pytest.mark.slow
def test_a_score_leaves_the_row_of_a_run_that_was_trained_further(project):
    project.write("scores.py", "import snaplaunch; snaplaunch.log({'test/score': 1})")
    project.commit()
    project.launch()
    name = project.run().name
    project.launch(f"code_from={name}", f"after_run={name}", "script=scores.py")
    assert "test/score" in project.call("compare", name).out
    project.launch(f"resume={name}", "training.max_steps=21")
    assert "test/score" not in project.call("compare", name).out


def test_a_follow_up_that_has_started_keeps_a_parent_that_is_overwritten(project, plan):
    project.write("parent.py", "import sys\nopen('output/name', 'w').write(sys.argv[1])")
    read = "open(os.environ['SNAPLAUNCH_AFTER_DIR'] + '/output/name').read()"
    project.write("child.py", f"import os\nprint('after', {read})\n1 / 0")
    project.commit()
    project.launch("script=parent.py", "--", "first")
    project.launch(
        "script=child.py", NO_CLONE, "exp_suffix=child", f"after_run={project.run().name}", code=1
    )
    second = store(project, plan("script=parent.py", "overwrite=true"))
    (second.output / "name").write_text("second")
    child = project.run("child")
    assert "after first" in project.launch(f"resume={child.name}", code=1).out
