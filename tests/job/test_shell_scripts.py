"""A shell script as `script=`."""

import os
import signal

import pytest

SLOW_SAVER = """
import signal, sys, time, snaplaunch
if sys.argv[1] == "asks":
    snaplaunch.stop_requested()
    print("ready")
    while not snaplaunch.stop_requested():
        time.sleep(0.02)
else:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.Signals[sys.argv[1]]])
    print("ready")
    signal.sigwait([signal.Signals[sys.argv[1]]])
time.sleep(1)
print("has saved")
sys.exit(1)
"""


def shell(project, text, name="train.sh"):
    project.write(name, text)
    project.commit()
    return f"script={name}"


@pytest.mark.parametrize(("name", "start"), [("train.sh", ""), ("train", "#!/bin/sh -e\n")])
def test_it_gets_its_arguments_and_the_runs_python(project, name, start):
    line = shell(project, f'{start}python plain.py "$@"\n', name)
    project.launch(line, "script_args=[a,'b c']", "procs_per_node=2")
    run = project.run()
    assert run.name.startswith("points_net_")
    assert [rank["argv"] for rank in run.seen] == [["a", "b c"]] * 2
    assert (
        os.path.dirname(run.seen[0]["python"]) == run.record("job.json")["clone"]["path"] + "/bin"
    )


@pytest.mark.parametrize(
    ("how", "keys", "end"),
    [("SIGTERM", [], ""), ("asks", [], ""), ("SIGUSR1", ["script_signal=USR1"], " || exit")],
)
def test_a_stop_reaches_its_program_which_has_time_to_save(project, how, keys, end):
    project.write("saver.py", SLOW_SAVER)
    launch = project.start(shell(project, f"python saver.py {how}{end}\necho went on"), *keys)
    run = project.run()
    run.wait_for(lambda: "ready" in run.log, "it runs")
    launch.send_signal(signal.SIGTERM)
    output = project.finish(launch, 143)
    assert ("has saved" in output, "went on" in output, "died of" in output) == (True, False, False)
    assert not project.processes()


def test_what_cannot_work_in_it_is_named(project):
    assert "Windows line ends" in project.refused(shell(project, "echo a\r\necho b\r\n"))
