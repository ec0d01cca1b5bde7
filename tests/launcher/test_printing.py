"""A slow or closed reader of our output does not affect a run."""

import os
import subprocess

import pytest

from tests.cluster import wait_until
from tests.harness import PLAIN

CHATTY = "for line in range({}):\n    print(line, 'x' * 1000)\nimport plain"


def chatty(project, lines):
    project.write("chatty.py", CHATTY.format(lines))
    project.commit()
    return "script=chatty.py"


def test_a_pager_holds_up_neither_training_nor_the_log_and_still_gets_every_line(project):
    launch = project.start(chatty(project, 2000), stdout=subprocess.PIPE)
    run = project.run()
    run.wait_for(lambda: "Finished" in run.log, "it has finished")
    shown = launch.communicate()[0].decode()
    assert (launch.returncode, shown.count("x" * 1000), "Finished" in shown) == (0, 2000, True)


def test_output_that_nobody_reads_is_not_kept_without_bound_and_cancel_works(project):
    project.set("hold")
    launch = project.start(chatty(project, 100_000), stdout=subprocess.PIPE)
    run = project.run()
    run.wait_started()
    with open(f"/proc/{launch.pid}/status") as status:
        (peak,) = (int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert peak < 80_000  # kB
    assert "cancelled" in project.call("cancel", run.name).out
    project.finish(launch, 143)
    assert run.log.count("x" * 1000) == 100_000
    launch.stdout.close()


@pytest.mark.parametrize("redirection", ["| head -1", ">/dev/full 2>&1", ">&- 2>&- <&-"])
@pytest.mark.parametrize("lines", [(), ("-m", "script_args=a,b,c")], ids=["run", "sweep"])
@pytest.mark.sampled("run")
def test_runs_finish_when_their_output_goes_nowhere(project, redirection, lines):
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "bash"]
    command = [*shell, *project.program, "launch", PLAIN, *lines]
    subprocess.run(command, cwd=project.path, env=project.env, check=True)
    assert [status["state"] for status in project.statuses()] == ["finished"] * (3 if lines else 1)
    assert all(log.read_text().count("hello") == 1 for log in project.path.rglob("local_0.log"))


def test_a_closed_pipe_deletes_no_run_that_was_submitted(project, cluster):
    reader, writer = os.pipe()
    os.close(reader)
    project.finish(project.start(PLAIN, "slurm=true", stdout=writer))
    os.close(writer)
    wait_until(lambda: not cluster.queue(), "the queue is empty")
    assert project.run().status["state"] == "finished"
