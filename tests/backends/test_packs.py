"""`sweep.per_job` and `sweep.per_gpu`: a free slot takes the next trial."""

import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from snaplaunch.slurm.options import for_slots
from tests.backends.test_arrays import most_at_once
from tests.backends.test_chain import drain, wrap
from tests.cluster import wait_until
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE

SWEEP = (PLAIN, NO_CLONE, "-m")
ON_SLURM = (*SWEEP, "slurm=true")
GPU = ("num_gpus=1", "device=cpu")


def by_letter(project):
    return {trial.name.split("args_")[1][0]: trial for trial in project.run("sweep").trials}


def states(project):
    found = project.statuses(project.run("sweep").name)
    return {status["name"].split("args_")[1][0]: status["state"] for status in found}


def hold(project, letters):
    for letter in letters:
        project.set(f"hold_{letter}")


def let_go(project, letters):
    for letter in letters:
        project.unset(f"hold_{letter}")


def wait_started(trials, letters, count=1):
    for letter in letters:
        trials[letter].wait_started(count)


def reasons(trial):
    return [attempt["reason"] or attempt["outcome"] for attempt in trial.attempts]


@pytest.mark.parametrize(
    ("own", "packed"),
    [
        ({"cpus-per-task": "3", "mem": "10G"}, {"cpus-per-task": "24", "mem": "80G"}),
        ({"mem": "0", "exclusive": ""}, {"mem": "0", "exclusive": ""}),
        ({"mem-per-cpu": "2G", "tmp": "500"}, {"mem-per-cpu": "2G", "tmp": "4000"}),
        ({"cpus-per-gpu": "2", "mem-per-gpu": "5G"}, {"cpus-per-gpu": "8", "mem-per-gpu": "20G"}),
        ({"gres": "gpu:1"}, {"gres": "gpu:2"}),
        ({"gres": "nvme:1,gpu:2080ti:1,xgpu:1"}, {"gres": "nvme:1,gpu:2080ti:2,xgpu:1"}),
        ({"gpus-per-node": "a100:1"}, {"gpus-per-node": "a100:2"}),
    ],
)
def test_a_job_asks_for_its_trials_resources_together(own, packed):
    assert for_slots(own, slots=8, gpus=2, per_gpu=4) == packed


def test_a_slot_is_refilled_and_each_trial_has_its_own_share(project, cluster):
    hold(project, "abcdef")
    project.set("fail_c")
    packing = ("sweep.per_job=4", "sweep.per_gpu=2", "sweep.max_parallel=4", "sbatch_args.mem=1G")
    output = project.launch(*ON_SLURM, "script_args=a,b,c,d,e,f", *GPU, *packing).out
    assert "6 trials will be taken in turn by 1 job of 4 slots" in output
    trials = by_letter(project)
    wait_started(trials, "abcd")
    assert "".join(state[0] for state in states(project).values()) == "rrrrqq"
    (job,) = {job for letter in "abcd" for job in trials[letter].job_ids}
    assert cluster.call("squeue", "-h", "-j", job, "-o", "%c %m") == "16 4G"
    seen = [trials[letter].seen[0]["env"] for letter in "abcd"]
    assert sorted(Counter(env["CUDA_VISIBLE_DEVICES"] for env in seen).values()) == [2, 2]
    assert {env["SLURM_GPUS_ON_NODE"] for env in seen} == {"1"}
    assert len({env["MASTER_PORT"] for env in seen}) == 4

    let_go(project, "c")
    wait_started(trials, "e")
    assert trials["e"].seen[0]["env"]["CUDA_VISIBLE_DEVICES"] == seen[2]["CUDA_VISIBLE_DEVICES"]
    assert "cancelled" in project.call("cancel", trials["a"].path).out
    wait_started(trials, "f")
    let_go(project, "bdef")
    drain(cluster)
    assert states(project) == {**dict.fromkeys("bdef", "finished"), "a": "cancelled", "c": "failed"}
    assert {(*trial.job_ids, len(trial.seen)) for trial in trials.values()} == {(job, 1)}
    assert "told to fail" in trials["c"].log
    assert "told to fail" not in trials["b"].log
    assert cluster.job(job)["JobState"] == "COMPLETED"


def test_jobs_share_the_trials_and_the_spare_ones_are_cancelled(project, new_site):
    cluster = new_site(cpus=2)  # room for three of the five jobs
    project.launch(*ON_SLURM, "training.seed=range(10)", "sweep.per_job=2")
    drain(cluster)
    trials = project.run("sweep").trials
    assert [(reasons(trial), len(trial.seen)) for trial in trials] == [(["finished"], 1)] * 10
    assert most_at_once(trials) <= 6
    ended = cluster.call("squeue", "-h", "-t", "all", "-o", "%T").split()
    assert set(ended) == {"COMPLETED", "CANCELLED"}


def test_a_time_limit_a_preemption_and_a_killed_runner_lose_no_trial(project, cluster):
    hold(project, "abc")
    lines = ("script_args=a,b,c", "sweep.per_job=2", "sweep.max_parallel=2")
    project.launch(*ON_SLURM, *lines, "job_sequence_length=auto", "script_signal=TERM")
    trials = by_letter(project)
    wait_started(trials, "ab")
    (first,) = trials["a"].job_ids
    cluster.call("scancel", "--batch", "--signal=USR1", first)
    wait_started(trials, "ab", 2)
    second = trials["a"].job_ids[-1]
    cluster.preempt(second)
    trials["a"].wait_for(lambda: cluster.hasten() or len(trials["a"].seen) == 3, "it is back")
    wait_started(trials, "b", 3)
    trials["a"].wait_for(lambda: trials["a"].ranks(2), "it is reported")
    (rank,) = trials["a"].ranks(2).values()
    os.kill(trials["a"].attempts[-1]["owner"]["pid"], signal.SIGKILL)
    wait_started(trials, "a", 4)
    assert rank not in [process.pid for process in project.processes()]
    let_go(project, "abc")
    drain(cluster)
    stops = ["time limit", "preempted or requeued"]
    assert reasons(trials["a"]) == [*stops, "its runner vanished", "finished"]
    assert reasons(trials["b"]) == [*stops, "finished"]
    assert reasons(trials["c"]) == ["finished"]
    assert trials["a"].job_ids == [first, second]


def test_a_script_that_may_start_over_gets_one_whole_job_and_no_more(project, cluster):
    hold(project, "ab")
    project.launch(*ON_SLURM, "script_args=a,b", "sweep.per_job=2", "script_signal=TERM")
    trials = by_letter(project)
    for count in (1, 2):
        wait_started(trials, "ab", count)
        cluster.call("scancel", "--batch", "--signal=USR1", trials["a"].job_ids[-1])
    drain(cluster)
    assert states(project) == dict.fromkeys("ab", "failed")
    assert "starts over" in trials["a"].status["failure"]["message"]


def test_a_job_leaves_a_broken_node_before_it_fails_every_trial(project, cluster):
    project.set("broken_node1")
    lines = ("training.seed=range(4)", "sweep.per_job=2", "sweep.max_parallel=2", *GPU)
    project.launch(*ON_SLURM, *lines, "recovery.restart_scripts=true")
    drain(cluster)
    assert {status["state"] for status in project.statuses()} == {"finished"}
    hosts = [seen["host"] for trial in project.run("sweep").trials for seen in trial.seen]
    assert 1 <= hosts.count("node1") <= 2


def test_a_queued_sweep_is_cancelled_as_a_whole_and_resumed_in_other_packs(project, cluster):
    lines = ("script_args=a,b,c", "sweep.per_job=2", "sbatch_args.begin=now+1hour")
    project.launch(*ON_SLURM, *lines)
    sweep, trials = project.run("sweep"), by_letter(project)
    assert f"job {min(cluster.queue(), key=int)} waits" in project.call("status", sweep.name).out
    project.call("cancel", trials["a"].path)
    assert len(cluster.queue()) == 2
    assert "left behind" not in project.call("cancel", sweep.name).out
    assert not cluster.queue()
    project.launch(f"resume={sweep.name}", "sweep.per_job=3", "sbatch_args.begin=null")
    drain(cluster)
    assert states(project) == dict.fromkeys("abc", "finished")
    assert len({job for trial in trials.values() for job in trial.job_ids}) == 1


def test_at_the_submit_limit_fewer_jobs_take_all_the_trials(project, cluster):
    limit = (
        "[[ $* =~ --hold ]] && (( $(squeue -h | wc -l) >= 2 )) && "
        '{ echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }'
    )
    lines = ("training.seed=range(8)", "sweep.per_job=2")
    project.launch(*ON_SLURM, *lines, env=wrap(project, "sbatch", limit))
    drain(cluster)
    assert [status["state"] for status in project.statuses()] == ["finished"] * 8


def test_a_follow_up_of_a_packed_sweep_waits_for_it(project, cluster):
    hold(project, "ab")
    project.launch(*ON_SLURM, "script_args=a,b", "sweep.per_job=2")
    sweep = project.run("sweep")
    project.launch(PLAIN, NO_CLONE, "slurm=true", f"after_run={sweep.name}", "exp_suffix=next")
    let_go(project, "ab")
    drain(cluster)
    ended = max(trial.attempts[0]["ended"] for trial in sweep.trials)
    later = project.run("next").trials
    assert [trial.attempts[0]["started"] > ended for trial in later] == [True, True]


def test_locally_trials_are_spread_over_the_gpus_up_to_per_gpu(project):
    project.set("hold")
    lines = (*SWEEP, "script_args=a,b,c,d,e", *GPU, "sweep.per_gpu=2")
    launch = project.start(*lines, env={"CUDA_VISIBLE_DEVICES": "5,7"})
    trials = by_letter(project)
    wait_started(trials, "abcd")
    assert [trials[x].seen[0]["env"]["CUDA_VISIBLE_DEVICES"] for x in "abcd"] == [*"5757"]
    assert states(project)["e"] == "queued"
    project.unset("hold")
    project.finish(launch)


CROWDED = """\
import os, pathlib, sys, time
control = pathlib.Path(os.environ["TOY_CONTROL"])
(mine := control / f"on_gpu_{sys.argv[1]}").touch()
try:
    while not (control / "on_gpu_b").exists() and (control / "meet").exists():
        time.sleep(0.05)
    if sys.argv[1] == "b" and (control / "on_gpu_a").exists():
        raise RuntimeError((control / "meet").read_text())
    while sys.argv[1] == "a" and (control / "meet").exists():
        time.sleep(0.05)
finally:
    if sys.argv[1] == "a":
        mine.unlink()
"""


@pytest.mark.parametrize(
    ("error", "said"),
    [
        ("CUDA out of memory. Tried to allocate 2 GiB", "out of memory beside other trials"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "exclusive-process"),
    ],
)
def test_a_trial_that_has_no_room_beside_others_says_so(project, error, said):
    project.write("crowded.py", CROWDED)
    project.commit()
    project.set("meet", error)
    project.set("on_gpu_a")
    lines = ("script=crowded.py", NO_CLONE, "-m", "script_args=a,b", *GPU, "sweep.per_gpu=2")
    env = {"CUDA_VISIBLE_DEVICES": "0"}
    launch = project.start(*lines, env=env)
    wait_until(lambda: project.run("sweep") and states(project)["b"] == "failed", "b has failed")
    project.unset("meet")
    project.finish(launch, 1)
    told = project.call("status", by_letter(project)["b"].path).out
    assert said in told
    assert "sweep.per_gpu" in told
    project.launch(f"resume={project.run('sweep').name}", "sweep.per_gpu=1", env=env)
    assert states(project) == dict.fromkeys("ab", "finished")


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["sweep.per_gpu=2"], "but num_gpus=0"),
        (["sweep.per_job=0"], "at least 1"),
        (["sweep.per_job=2", "slurm=true", "num_nodes=2"], "Only trials of one node"),
        (["sweep.per_job=2", "slurm=true", "executor=submitit"], "Use executor=sbatch"),
    ],
)
def test_what_cannot_be_packed_is_refused(project, lines, said):
    assert said in project.refused(*SWEEP, "script_args=a,b", *lines)


def test_a_job_that_no_node_could_hold_is_refused(project, cluster):
    text = project.refused(*ON_SLURM, "training.seed=range(5)", *GPU, "sweep.per_job=5")
    assert "--gres=gpu:5" in text


def test_a_job_that_is_preempted_with_grace_starts_no_more_trials(project, cluster):
    hold(project, "abc")
    lines = ("script_args=a,b,c", "sweep.per_job=2", "sweep.max_parallel=2")
    project.launch(*ON_SLURM, *lines, "sbatch_args.partition=graceful")
    trials = by_letter(project)
    wait_started(trials, "ab")
    cluster.preempt(trials["a"].job_ids[0])
    let_go(project, "abc")
    wait_until(lambda: cluster.hasten() or not cluster.queue(), "the sweep has ended")
    assert [reasons(trials[letter]) for letter in "abc"] == [
        *[["preempted or requeued", "finished"]] * 2,
        ["finished"],
    ]


@pytest.mark.slow
def test_a_trial_that_hangs_is_restarted_beside_a_neighbour_that_goes_on(project, cluster):
    project.fault("model", "time.sleep(600)", step=3, once=True)
    lines = ("slurm=true", "sweep.per_job=2", "recovery.hang_seconds=10", "training.seed=1,2")
    project.launch("-m", *lines, "env.variables.OMP_NUM_THREADS=1")
    drain(cluster)
    trials = project.run("sweep").trials
    assert sorted(map(reasons, trials)) == [["failed", "finished"], ["finished"]]
    assert len({job for trial in trials for job in trial.job_ids}) == 1


def test_where_a_job_is_confined_to_its_cores_each_slot_keeps_to_its_own(need):
    need(len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2 and "this test needs two cores")
    script = (
        f"import os; os.sched_setaffinity(0, {cores})\n"
        "from snaplaunch.job.environment import Slot, keep_to\n"
        "keep_to(Slot(1, 2, False)); print(*os.sched_getaffinity(0))"
    )
    shown = subprocess.check_output([sys.executable, "-c", script], env={"_SNAPLAUNCH_CORES": "1"})
    assert shown.split() == [b"%d" % cores[1]]


def test_a_successor_that_is_about_to_be_cancelled_is_no_leftover(project, cluster):
    wait = 'touch "$TOY_CONTROL/ending"; while [ -e "$TOY_CONTROL/slow" ]; do sleep 0.1; done'
    project.set("slow")
    lines = (*ON_SLURM, "script_args=a,b", "sweep.per_job=2")
    project.launch(*lines, env=wrap(project, "scancel", wait))
    wait_until((project.control / "ending").exists, "the job cancels its successor")
    assert (set(states(project).values()), len(cluster.queue())) == ({"finished"}, 2)
    assert "cut short" not in project.call("status", project.run("sweep").name).out
    project.unset("slow")
    drain(cluster)
