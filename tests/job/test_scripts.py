"""What the runner and the agent make of an unchanged script."""

import os

import pytest

from tests.harness import PLAIN
from tests.launcher.test_launching import on_terminal


def script(project, code):
    project.write("job.py", code)
    project.commit()
    return "script=job.py"


@pytest.mark.parametrize(
    "code",
    [
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); time.sleep(600)",
        "signal.pause()",  # it returns when we ask for its stack
    ],
)
def test_a_hung_script_that_exits_cleanly_on_our_signal_has_not_finished(project, code):
    line = script(project, f"import signal, sys, time\nprint('started')\n{code}")
    project.launch(line, "recovery.hang_seconds=1", code=1)
    assert project.run().status["failure"]["kind"] == "hang"
    assert "Already finished" not in project.launch(line, "resume=latest", code=1).out


def test_the_debugger_works_as_its_advice_says_and_is_no_hang(project):
    line = script(project, "x = 4100\nbreakpoint()\nprint('done')")
    advice = project.launch(line, code=1).out.splitlines()[-1]
    assert advice.startswith("A debugger needs the terminal")
    lines = (line, "resume=latest", "recovery.hang_seconds=1")
    code, output = on_terminal(project, "p x + 1\nc\n", *lines, after="(Pdb) ", pause=2.5)
    assert (code, "4101" in output, "done" in output) == (0, True, True)


def test_a_run_keeps_its_number_of_threads_unless_it_is_told_otherwise(project, need):
    cores = sorted(os.sched_getaffinity(0))
    need(len(cores) < 2 and "this test needs two cores")
    project.set("fail_x")
    on_all_cores = project.program
    project.program = ["taskset", "--cpu-list", str(cores[0]), *on_all_cores]
    project.launch(PLAIN, "script_args=x", code=1)
    project.program = on_all_cores
    for environment in ({}, {"OMP_NUM_THREADS": "3"}, {}):
        project.launch("resume=latest", env=environment, code=1)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        assert [rank["env"][name] for rank in project.run().seen] == ["1", "1", "3", "3"]


def test_the_advice_to_continue_says_that_a_script_starts_over(project):
    project.set("hold")
    launch = project.start(PLAIN)
    project.run().wait_started()
    launch.terminate()
    for text in (project.finish(launch, 143), project.call("status", "points").out):
        assert "must find its own checkpoint" in text


SLOW_IMPORT = "import time\nprint('a warning', flush=True)\ntime.sleep(2.5)"
IMPORTS = "import transformers.trainer; print('imported', flush=True)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "keys", "last_line"),
    [
        (IMPORTS, [], "imported"),
        (f"{IMPORTS}; time.sleep(600)", [], "imported"),
        (f"{IMPORTS}; time.sleep(600)", ["script_adapter=null"], "a warning"),
    ],
    ids=["while it imports", "not afterwards", "not without an adapter"],
)
def test_a_script_may_be_silent_while_its_framework_starts(project, code, keys, last_line):
    project.write("transformers/__init__.py", SLOW_IMPORT)
    project.write("transformers/trainer.py", "class Trainer: train = log = evaluate = print")
    line, hangs = script(project, f"import time; {code}"), "600" in code
    project.launch(line, "recovery.hang_seconds=1", *keys, code=int(hangs))
    log = project.run().log
    said = [line for line in log.splitlines() if line in ("a warning", "imported")]
    assert (said[-1], "no progress for" in log) == (last_line, hangs)
