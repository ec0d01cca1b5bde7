"""Chains that meet a node with a broken GPU, or a controller that is down."""

import os
import signal
import subprocess

import pytest

from tests.backends.test_chain import CHAIN, drain, outcomes, wrap
from tests.cluster import wait_until
from tests.harness import PLAIN


def finish(cluster, run):
    run.wait_for(lambda: cluster.hasten() or not cluster.queue(), "no job is left")


@pytest.mark.parametrize(
    "lines",
    [
        (),
        ("num_nodes=2", "job_sequence_length=auto"),
        ("job_sequence_length=2", "sbatch_args.no_requeue=true"),
        ("executor=submitit",),
        ("-m", "training.seed=range(1)"),
    ],
    ids=["one job on one node", "two nodes", "no requeue", "submitit", "array"],
)
@pytest.mark.sampled("one job|array")
def test_a_run_goes_on_without_a_node_that_fails_at_once(project, cluster, lines):
    project.set("broken_node1")
    project.launch(PLAIN, "slurm=true", *lines)
    run = project.run("sweep").trials[0] if "-m" in lines else project.run()
    finish(cluster, run)
    first, second = run.status["attempts"]
    assert (first["failure"]["kind"], first["failure"]["host"]) == ("node", "node1")
    assert (second["outcome"], "node1" in second["hosts"]) == ("finished", False)


@pytest.mark.slow
def test_an_agent_that_does_not_end_holds_up_no_attempt(project, cluster):
    project.pause_in(8)
    project.launch("slurm=true", "num_nodes=2")
    run = project.run()
    project.wait_paused()
    os.kill(run.record("attempts/0/node_1.json")["pid"], signal.SIGSTOP)
    os.kill(run.record("attempts/0/node_0.json")["pid"], signal.SIGKILL)
    drain(cluster)
    assert outcomes(run) == ["failed", "finished"]


def test_srun_that_cannot_start_since_the_job_is_over_is_no_fault_of_the_set_up(project, cluster):
    said = "srun: error: Unable to confirm allocation: Job is pending execution"
    fail = f"trap '' TERM; scontrol requeue $SLURM_JOB_ID; echo '{said}' >&2; exit 1"
    once = f"mkdir $TOY_CONTROL/failed 2>/dev/null && {{ {fail}; }}"
    project.launch(*CHAIN, env=wrap(project, "srun", once))
    run = project.run()
    finish(cluster, run)
    assert (run.status["state"], len(run.attempts)) == ("finished", 2)


def test_a_script_that_was_given_no_gpu_does_not_blame_the_node(project):
    project.write("cuda.py", "raise RuntimeError('No CUDA GPUs are available')")
    project.commit()
    project.launch("script=cuda.py", "recovery.restart_scripts=true", code=1)
    (attempt,) = project.run().status["attempts"]
    assert (attempt["failure"]["kind"], "num_gpus" in attempt["failure"]["advice"]) == (
        "setup",
        True,
    )


def test_a_link_that_waits_on_its_own_exclusion_is_freed_as_status_advises(project, cluster):
    project.set("broken_node1")
    project.launch(*CHAIN, "num_nodes=2", "job_sequence_length=2")
    run = project.run()
    run.wait_for(lambda: run.attempts and run.attempts[0]["action"], "it has failed")
    wait_until(lambda: cluster.queue()[run.job_ids[0]] == "PENDING", "the link waits again")
    cluster.set_node("node3", "down")
    assert [cluster.job(job)["ExcNodeList"] for job in run.job_ids] == ["node1"] * 2
    assert list(cluster.queue().values()) == ["PENDING"] * 2
    said = project.call("status", run.name).out
    assert ("It has left node1" in said, "cancel and resume it" in said) == (True, True)
    project.unset("broken_node1")
    assert "left behind" not in project.call("cancel", run.name).out
    project.launch(f"resume={run.name}")
    drain(cluster)
    assert (run.status["state"], run.attempts[-1]["hosts"]) == ("finished", ["node1", "node2"])


def test_cancel_removes_the_review_job_of_an_older_runner(project, cluster):
    project.launch(PLAIN, "slurm=true", "sbatch_args.begin=now+1hour")
    run = project.run()
    options = ("--job-name=snaplaunch-review", "--begin=now+1hour", f"--chdir={run.path}")
    subprocess.run(["sbatch", *options, "--wrap=true"], env=project.env, check=True)
    project.call("cancel", run.name)
    assert cluster.queue() == {}


@pytest.mark.parametrize("event", ["restart", "next link"])
@pytest.mark.sampled("next link")
def test_a_link_waits_for_a_controller_that_is_away(project, new_site, event):
    cluster = new_site(MessageTimeout=3)
    project.set("hold")
    lines = ("job_sequence_length=auto", "recovery.restart_scripts=true", "script_signal=TERM")
    project.launch(PLAIN, "slurm=true", *lines)
    run = project.run()
    run.wait_started()
    rank = run.wait_for(lambda: run.ranks(0), "it reports")[0]
    cluster.call("scancel", run.job_ids[1])
    with cluster.controller_down():
        if event == "restart":
            os.kill(rank, signal.SIGKILL)
        else:
            os.kill(run.attempts[0]["owner"]["pid"], signal.SIGUSR1)
        run.wait_for(lambda: "waiting for Slurm's controller" in run.log, "it has noticed")
        project.unset("hold")
    drain(cluster)
    assert (run.status["state"], len(run.attempts)) == ("finished", 2)
