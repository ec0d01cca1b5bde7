"""Commands that are cut short while they deal with Slurm, and the jobs that they leave."""

import os
import shutil

import pytest

from tests.backends.test_chain import CHAIN, drain, wrap
from tests.cluster import wait_until
from tests.harness import PLAIN

KILL_AT_RELEASE = ("scontrol", "[[ $1 == release ]] && kill -9 $PPID && exit")
KILL_AT_LINK_2 = ("sbatch", '[[ $* == *slurm_1.log* ]] && "$real" "$@" && kill -9 $PPID && exit')
AWAY_AT_RELEASE = ("scontrol", "[[ $1 == release ]] && echo 'Unable to contact' >&2 && exit 1")
CUTS = {"recorded": KILL_AT_RELEASE, "unrecorded": KILL_AT_LINK_2, "away": AWAY_AT_RELEASE}


@pytest.mark.parametrize("signal", ["HUP", "TERM"])
def test_a_signal_while_a_sweep_is_submitted_takes_back_no_trial(project, cluster, signal):
    # The second sbatch waits for the first trial to finish.
    cut = (
        "[[ $* == *--hold*seed_1*slurm_0.log* ]] && { "
        "until ls experiments/*/trials/*/output/ended; do sleep 0.1; done >/dev/null 2>&1; "
        f"kill -{signal} $PPID; }}"
    )
    lines = (*CHAIN, "-m", "training.seed=0,1,2", "job_sequence_length=2")
    with open("/dev/full", "w") as gone:
        launch = project.start(*lines, env=wrap(project, "sbatch", cut), stdout=gone)
    output = project.finish(launch, 0 if signal == "HUP" else 1)
    if signal == "TERM":
        assert "Only 1 of 3 trials" in output
        project.follow(output)
    drain(cluster)
    assert [len(trial.seen) for trial in project.run("sweep").trials] == [1, 1, 1]


def test_a_release_that_works_but_reports_a_failure_takes_nothing_back(project, cluster):
    doubtful = wrap(project, "scontrol", '[[ $1 == release ]] && "$real" "$@" && exit 1')
    advice = project.launch(*CHAIN, env=doubtful, code=1).err
    drain(cluster)
    assert "Already finished" in project.follow(advice).out


@pytest.mark.parametrize("cut", CUTS)
def test_status_tells_of_jobs_that_were_left_held_and_its_advice_ends_them(project, cluster, cut):
    project.launch(*CHAIN, env=wrap(project, *CUTS[cut]), code=1 if cut == "away" else -9)
    run = project.run()
    assert set(cluster.queue().values()) == {"PENDING"}
    assert "snaplaunch launch resume=" in project.call("status", run.name).out
    project.follow(project.call("status").out)
    drain(cluster)
    assert (run.status["state"], len(run.seen)) == ("finished", 1)


@pytest.mark.parametrize("cut", ["recorded", "unrecorded"])
@pytest.mark.parametrize("flags", [(), ("--force",)])
def test_cancel_finds_held_jobs_and_spares_a_users_own(project, cluster, cut, flags):
    project.launch(*CHAIN, env=wrap(project, *CUTS[cut]), code=-9)
    run = project.run()
    own = cluster.call("sbatch", "--parsable", "--hold", f"--chdir={run.path}", "--wrap=true")
    project.call("cancel", *flags, run.name)
    assert list(cluster.queue()) == [own]


def test_a_new_run_removes_the_jobs_of_a_deleted_one_with_its_name(project, cluster):
    project.launch(*CHAIN, "sbatch_args.begin=now+1hour")
    shutil.rmtree(project.run().path)
    assert "Cancelled 4 jobs" in project.launch(PLAIN, "slurm=true").out
    drain(cluster)
    assert project.run().status["state"] == "finished"


def test_cancelling_all_of_a_users_jobs_ends_an_automatic_chain(project, cluster):
    project.set("hold")
    project.launch(PLAIN, "slurm=true", "job_sequence_length=auto")
    run = project.run()
    run.wait_started()
    cluster.call("scancel", f"--user={os.getuid()}")
    run.wait_for(lambda: run.job_ids[0] not in cluster.queue(), "the link has ended")
    assert (cluster.queue(), len(run.job_ids), run.status["state"]) == ({}, 2, "interrupted")


def test_an_automatic_chain_replaces_a_successor_that_alone_was_cancelled(project, cluster):
    project.set("hold")
    project.launch(PLAIN, "slurm=true", "job_sequence_length=auto", "script_signal=TERM")
    run = project.run()
    run.wait_started()
    cluster.call("scancel", run.job_ids[1])
    cluster.call("scancel", "--batch", "--signal=USR1", run.job_ids[0])
    run.wait_started(2)
    assert run.attempts[1]["owner"]["job_id"] == run.job_ids[2]


def test_a_launch_that_fails_late_does_not_take_back_what_another_command_started(project, cluster):
    wait = (
        f"touch {project.control}/there; while [[ -e {project.control}/there ]]; do sleep 0.1; done"
    )
    slow = wrap(project, "sbatch", f"[[ $* == *--hold* ]] && {{ {wait}; exit 1; }}")
    launch = project.start(PLAIN, "slurm=true", env=slow)
    wait_until((project.control / "there").exists, "it is in sbatch")
    project.call("cancel", project.run().name)
    project.launch(PLAIN, "resume=latest", "slurm=false")
    project.unset("there")
    project.finish(launch, 2)
    assert project.run().status["state"] == "finished"
