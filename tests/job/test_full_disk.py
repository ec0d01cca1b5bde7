"""The run folder's disk fills up while the run trains, and its output is elsewhere."""

import re
import signal
import subprocess
import time

import pytest

from snaplaunch.runs.output import Output
from tests.job.test_scripts import script

SAVER = """\
import os, signal, sys, time
def note(name):
    open(f"output/{name}_{os.environ['RANK']}", "w").close()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(note("saved")))
note("started")
while True:
    print("working")
    time.sleep(0.1)
"""


def fill(disk, inodes=False):
    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True, check=False)
    if inodes:
        subprocess.run(["mount", "-o", "remount,nr_inodes=2000", disk], check=True)
        command = "for n in $(seq 2000); do : >$n || break; done"
        subprocess.run(command, shell=True, cwd=disk, capture_output=True, check=False)


@pytest.fixture
def lines(project, small_disk, tmp_path):
    project.write("saver.py", SAVER)
    project.write(".gitignore", "experiments\n")
    project.commit()
    (project.path / "experiments").symlink_to(small_disk)
    return [f"env.symlink_output={tmp_path}/scratch"]


def assert_healthy_until_it_is_stopped(run, disk, ranks, stop, inodes=False):
    run.wait_for(lambda: len(list(run.output.glob("started_*"))) == ranks, "it has started")
    fill(disk, inodes)
    time.sleep(5)  # longer than recovery.hang_seconds
    assert "is full" in run.project.call("status", run.name).out
    stop()
    run.wait_for(lambda: not run.project.processes(), "it has ended")
    assert len(list(run.output.glob("saved_*"))) == ranks
    assert [attempt["outcome"] for attempt in run.attempts] == ["interrupted"]
    assert "No space left on device" in run.project.call("status", run.name).out


@pytest.mark.parametrize("how", ["signal", "cancel", "cancel with no inode left"])
@pytest.mark.sampled("signal")
def test_a_script_is_not_taken_for_hung_and_still_saves(project, small_disk, lines, how):
    launch = project.start("script=saver.py", "procs_per_node=2", "recovery.hang_seconds=2", *lines)
    run = project.run()
    stop = launch.terminate if how == "signal" else lambda: project.call("cancel", run.name)
    assert_healthy_until_it_is_stopped(run, small_disk, 2, stop, "inode" in how)
    assert f"Cannot write to {run.path.resolve()}: No space" in project.finish(launch, 143)


def test_so_it_is_on_two_nodes(project, small_disk, lines, new_site):
    new_site()  # its nodes see only the disks that are mounted when it starts
    layout = ("slurm=true", "num_nodes=2", "procs_per_node=4")
    project.launch("script=saver.py", "recovery.hang_seconds=3", *layout, *lines)
    run = project.run()
    assert_healthy_until_it_is_stopped(run, small_disk, 8, lambda: project.call("cancel", run.name))


LOGS_LATE = """
import os, pathlib, time, snaplaunch
control = pathlib.Path(os.environ["TOY_CONTROL"])
def wait_for(name):
    while not (control / name).exists():
        time.sleep(0.05)
snaplaunch.log({"val/loss": 1}, 1)
wait_for("full")
for step in range(2, 401):
    snaplaunch.log({"val/loss": 1 / step}, step)
wait_for("end")
"""


@pytest.mark.parametrize("room_returns", [True, False])
def test_metrics_are_written_once_there_is_room_or_the_run_is_marked(
    project, small_disk, room_returns
):
    project.keep_runs_on(small_disk)
    launch = project.start(script(project, LOGS_LATE))
    run = project.run()
    run.wait_for(lambda: run.metrics, "it has logged")
    fill(small_disk)
    project.set("full")
    run.wait_for(lambda: "kept in memory" in launch.log.read_text(), "the disk has refused")
    if room_returns:
        (small_disk / "filler").unlink()
        run.wait_for(lambda: len(run.metrics) == 400, "they are written, with no more logging")
    project.set("end")
    project.finish(launch)
    (small_disk / "filler").unlink(missing_ok=True)
    project.call("report", "-o", page := project.control / "report.html")
    for text in (project.call("compare").out, project.call("status").out, page.read_text()):
        assert ("finished (metrics lost)" in text) != room_returns
    over = ["--over", "training.seed"]
    for options in (["--json"], ["--csv"], over, [*over, "--json"]):
        text = project.call("compare", *options).out
        assert bool(re.search(r"metrics_lost|\(metrics lost", text)) != room_returns
    lost_from = None if room_returns else len(list(Output(run.output).rows())) + 1
    assert (run.status["step"], run.status["metrics_lost_from"]) == (400, lost_from)


@pytest.mark.slow
def test_the_built_in_loop_saves_at_a_stop_and_can_finish(project, small_disk, lines, unbroken):
    project.pause_in(3)
    launch = project.start(*lines)
    run = project.run()
    project.wait_paused()
    fill(small_disk)
    launch.send_signal(signal.SIGTERM)
    project.set("pace", 1)  # no record can tell when the request has reached the rank
    project.go_on()
    assert "is saved" in project.finish(launch, 143)
    assert run.checkpoints[-1] == run.status["step"] < 20

    (small_disk / "filler").unlink()
    project.unset("pace")
    project.pause_in(run.checkpoints[-1] + 1)
    launch = project.start("resume=latest")
    project.wait_paused()
    fill(small_disk)
    project.go_on()
    project.finish(launch)
    assert (run.status["state"], run.weights) == ("finished", unbroken().weights)
