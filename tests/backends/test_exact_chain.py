"""Real training on the real cluster, against an unbroken local run."""

import itertools
from contextlib import suppress

import psutil
import pytest

from tests.chaos import time_out_and_preempt
from tests.cluster import wait_until

pytestmark = pytest.mark.slow

LONG = ("training.max_steps=150", "training.checkpoint_every=50", "training.val_every=50")
TWO_NODES = ("slurm=true", "num_nodes=2", "sbatch_args.time=10", *LONG)
ONE_THREAD = "env.variables.OMP_NUM_THREADS=1"


def assert_exact(project, cluster, reference, repeats=False):
    project.unset("pace")
    run = project.run()
    run.wait_for(lambda: cluster.hasten() or not cluster.queue(), "the run has ended")
    assert run.status["state"] == "finished", run.log
    assert run.weights == reference.weights
    assert run.metrics == reference.metrics
    for before, after in itertools.pairwise([] if repeats else run.attempts):
        assert before["step"] == after["start_step"]


@pytest.mark.lengthy
def test_a_time_limit_a_preemption_and_a_scancel_repeat_no_step(project, cluster, unbroken):
    project.set("pace", 0.6)
    project.launch(*TWO_NODES, "procs_per_node=2", "job_sequence_length=4")
    run = project.run()
    time_out_and_preempt(cluster, run)
    cluster.call("scancel", run.job_ids[1])
    run.wait_for(lambda: len(run.attempts) == 4, "the third link has started")
    assert_exact(project, cluster, unbroken("procs_per_node=4", *LONG))
    assert [attempt["reason"] for attempt in run.attempts] == [
        "time limit",
        "preempted or requeued",
        "scancel",
        "",
    ]
    assert (run.path / "slurm_1.log").read_text().count("resuming from step") == 2


def test_a_link_that_is_killed_outright_is_continued_from_its_last_checkpoint(
    project, cluster, unbroken
):
    project.fault("model", "(CONTROL / 'there').touch(); time.sleep(600)", step=14, once=True)
    project.launch("slurm=true", "job_sequence_length=2", ONE_THREAD)
    run = project.run()
    run.wait_for(
        lambda: (project.control / "there").exists() and 10 in run.checkpoints, "it is in step 14"
    )
    cluster.call("scancel", "--full", "--signal=KILL", run.job_ids[0])
    for process in project.processes():
        with suppress(psutil.Error):
            process.kill()
    assert_exact(project, cluster, unbroken(ONE_THREAD), repeats=True)
    assert run.attempts[-1]["start_step"] == 10


@pytest.mark.lengthy
def test_a_save_that_takes_most_of_the_grace_time_is_left_to_finish(project, cluster):
    slow = (
        "import time, torch, toy\nsave = torch.save\ndef slowly(*arguments, **options):\n"
        "    time.sleep(0 if options else 40)  # with options, pickle has called it\n"
        "    save(*arguments, **options)\ntorch.save = slowly\nNet = toy.Net"
    )
    project.write("slow.py", slow)
    project.commit()
    project.set("pace", 0.3)
    project.launch(
        "slurm=true",
        "model._target_=slow.Net",
        "sbatch_args.partition=graceful",
        "procs_per_node=2",
        *LONG,
    )
    run = project.run()
    run.wait_training()
    cluster.preempt(run.job_ids[0])
    (attempt, *_) = run.attempts
    assert (attempt["outcome"], run.checkpoints) == ("interrupted", [attempt["step"]]), run.log


@pytest.mark.lengthy
def test_a_packed_search_loses_no_trial_and_each_equals_its_rerun(project, cluster, unbroken):
    training = ("training.max_steps=90", ONE_THREAD)
    search = ("sweep.sampler=tpe", "sweep.trials=14", "training.lr=tag(log,interval(1e-5,0.1))")
    packing = ("slurm=true", "sbatch_args.time=20", "sweep.per_job=2", "sweep.max_parallel=2")
    project.set("pace", 2)
    project.launch(*training, *search, *packing, "sweep.prune=halving", "sweep.prune_steps=60")
    sweep = project.run("sweep")
    first, second, *_ = trials = sweep.trials

    def wait_for_both(attempt):
        for trial in (first, second):
            trial.wait_for(lambda t=trial: cluster.hasten() or len(t.attempts) > attempt, "it runs")
            trial.wait_training(attempt)

    wait_for_both(0)
    cluster.bring_the_limit_near(first.job_ids[-1])
    wait_for_both(1)
    cluster.preempt(first.job_ids[-1])
    wait_for_both(2)
    psutil.Process(first.attempts[-1]["owner"]["pid"]).kill()
    project.call("cancel", second.path)
    first.wait_training(3)
    project.set("pace", 0.1)  # so that a trial lasts until it is judged
    wait_until(lambda: not cluster.queue(), "the sweep has ended", timeout=1500)

    stops = ["time limit", "preempted or requeued"]
    assert [attempt["reason"] for attempt in first.attempts[:3]] == [*stops, "its runner vanished"]
    assert [attempt["reason"] for attempt in second.attempts] == [*stops, "cancelled"]
    assert {len(trial.attempts) for trial in trials[2:]} == {1}
    states = [status["state"] for status in project.statuses()]
    assert states.pop(1) == "cancelled"
    assert (len(states), set(states)) == (13, {"finished", "pruned"})
    assert len({trial.config["training"]["lr"] for trial in trials}) == 14
    for trial in (trial for trial in trials if trial.status["state"] == "finished"):
        alone = unbroken(*training, f"training.lr={trial.config['training']['lr']}")
        assert (trial.weights, trial.metrics) == (alone.weights, alone.metrics)
