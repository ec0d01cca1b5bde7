import itertools
import os
import signal
import subprocess

import pytest

from tests.cluster import wait_until
from tests.harness import PLAIN, RunFolder
from tests.launcher.stored import NO_CLONE, queue, store

ONE_AT_A_TIME = "sweep.max_parallel=1"


def states(project, sweep):
    return {
        status["name"].split("args_")[1][0]: status["state"]
        for status in project.statuses(sweep.name)
    }


def test_trials_share_two_devices_and_one_failure_stops_no_other(project):
    project.set("fail_c")
    project.set("hold")
    lines = ["-m", PLAIN, "script_args=a,b,c,d,e", "num_gpus=1", "device=cpu"]
    launch = project.start(*lines, env={"CUDA_VISIBLE_DEVICES": "5,7"})
    sweep = project.run("sweep")
    for trial in sweep.trials[:2]:
        trial.wait_started()
    assert list(states(project, sweep).values()) == ["running"] * 2 + ["queued"] * 3
    assert [trial.seen[0]["env"]["CUDA_VISIBLE_DEVICES"] for trial in sweep.trials[:2]] == [
        "5",
        "7",
    ]
    project.unset("hold")
    assert "told to fail" in project.finish(launch, 1)
    assert states(project, sweep) == {**dict.fromkeys("abde", "finished"), "c": "failed"}

    for device in "57":
        spans = sorted(
            (trial.attempts[0]["started"], trial.attempts[0]["ended"])
            for trial in sweep.trials
            if trial.seen[0]["env"]["CUDA_VISIBLE_DEVICES"] == device
        )
        assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(spans))


def test_resuming_starts_only_the_failed_and_the_new_on_the_frozen_code(project):
    project.set("fail_d")
    project.set("hold_e")
    first = project.start("-m", PLAIN, "script_args=a,b,c,d,e", ONE_AT_A_TIME, NO_CLONE)
    sweep = project.run("sweep")
    sweep.trials[-1].wait_started()
    project.unset("fail_d")
    project.write("plain.py", "raise SystemExit('new code')")
    project.write("configs/model/net.yaml", "name: net\nwidth: 1")
    project.commit()
    output = project.launch(PLAIN, "script_args=f,e,d,c,b,a", "resume=latest", "-m").out
    assert "3 finished, 1 running" in output
    assert [len(trial.seen) for trial in sweep.trials] == [1, 1, 1, 2, 1, 1]
    assert sweep.trials[-1].config["model"]["width"] == 600
    assert "training.lr: 0.01 -> 0.5" in project.refused(f"resume={sweep.name}", "training.lr=0.5")
    project.unset("hold_e")
    project.finish(first, 1)
    assert set(states(project, sweep).values()) == {"finished"}


def test_raising_sweep_trials_adds_to_a_random_search(project, plan):
    sweep = queue(project, plan(PLAIN, NO_CLONE, "sweep.trials=2", "training.lr=interval(0.0,1.0)"))
    store(project, more := plan(f"resume={sweep.name}", "sweep.trials=3"))
    assert (len(more.runs), len(sweep.trials)) == (1, 3)


def test_ctrl_c_stops_every_trial_and_a_moved_sweep_resumes(project, tmp_path):
    project.set("hold")
    launch = project.start("-m", PLAIN, "script_args=a,b,c", "sweep.max_parallel=2", NO_CLONE)
    sweep = project.run("sweep")
    for trial in sweep.trials[:2]:
        trial.wait_started()
    os.killpg(launch.pid, signal.SIGINT)
    assert "2 interrupted, 1 not started" in project.finish(launch, 130)
    assert project.processes() == []
    project.unset("hold")
    moved = RunFolder(project, sweep.path.rename(tmp_path / "moved"))
    project.launch(f"resume={moved.path}")
    assert [len(trial.seen) for trial in moved.trials] == [2, 2, 1]


def test_cancel_stops_a_whole_sweep_and_status_shows_only_what_differs(project):
    project.set("hold")
    launch = project.start("-m", PLAIN, "script_args=a,b", "training.seed=choice(3)", ONE_AT_A_TIME)
    sweep = project.run("sweep")
    sweep.trials[0].wait_started()
    project.call("cancel", sweep.name)
    project.finish(launch, 143)
    header, *rows = project.call("status", sweep.name).out.splitlines()[1:]
    assert header.split() == ["TRIAL", "script_args", "STARTED", "STATE"]
    assert [(cells[1], cells[-1]) for cells in map(str.split, rows)] == [
        ("a", "cancelled"),
        ("b", "cancelled"),
    ]
    assert sweep.trials[1].seen == []


def test_killing_the_queue_leaves_no_trial_running(project):
    project.set("hold")
    launch = project.start("-m", PLAIN, "script_args=a,b", ONE_AT_A_TIME)
    project.run("sweep").trials[0].wait_started()
    launch.kill()
    wait_until(lambda: not project.processes(), "all have ended", 30)
    assert set(states(project, project.run("sweep")).values()) == {"interrupted"}


@pytest.mark.unforked
def test_a_run_freezes_now_and_starts_when_the_awaited_have_ended(project):
    project.set("hold_first")
    first = project.start(PLAIN, "script_args=first")
    project.run().wait_started()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        second = project.start(
            PLAIN, "exp_suffix=next", f"wait_for=[{process.pid},{project.run().name}]"
        )
        waiting = project.run("next")
        project.write("plain.py", "raise SystemExit('new code')")
        project.unset("hold_first")
        project.finish(first)
        assert (waiting.status["state"], waiting.seen) == ("queued", [])
        with open(f"/proc/{second.pid}/maps") as maps:
            assert "torch" not in maps.read()
        process.stdin.close()  # it stays a zombie until this block ends
        project.finish(second)
    assert len(waiting.seen) == 1


def test_a_waiting_run_can_be_cancelled(project):
    launch = project.start(PLAIN, f"wait_for={os.getpid()}")
    project.call("cancel", project.run().name)
    project.finish(launch, 143)
    assert (project.run().status["state"], project.run().seen) == ("cancelled", [])


def test_a_resumed_series_may_gain_experiments_but_not_change_them(project, plan):
    def write(experiments):
        project.write("study.yaml", f"common_args: {PLAIN}\nexperiments: {experiments}")
        project.commit()

    write("{a: script_args=a}")
    queue(project, plan("series=study.yaml", NO_CLONE))
    write("{a: script_args=changed, b: script_args=b}")
    assert "but a has changed" in project.refused("series=study.yaml", "resume=latest")
    write("{a: script_args=a, b: script_args=b}")
    (added,) = plan("series=study.yaml", "resume=latest").runs
    assert added.spec.arguments == ["plain.py", "b"]


def test_init_from_cannot_wait_for_its_source(project, plan):
    run = queue(project, plan(PLAIN))
    (run.output / "seen.jsonl").touch()
    lines = [f"init_from={run.output}/seen.jsonl", f"wait_for={run.name}"]
    assert "copied at launch" in project.refused(PLAIN, "exp_suffix=next", *lines)
