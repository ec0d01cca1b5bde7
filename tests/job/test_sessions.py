"""What the runner makes of a script with a `Session` that is not in `steps()`."""

import pytest

from snaplaunch.common.backoff import SCALE_VARIABLE
from tests.job.test_scripts import script

pytestmark = pytest.mark.slow

A_FIFTH = {SCALE_VARIABLE: "0.2"}
OWN_LOOP = """\
import time, snaplaunch
with snaplaunch.Session() as session:
    open("output/seen.jsonl", "w").write("{}\\n")
    while not session.stop_requested:
        time.sleep(0.05)
    with session.busy():
        time.sleep(4.5)  # longer than the grace of a session that is still starting
        open("output/saved", "w").close()
"""
ON_A_RESUME = """\
import torch, snaplaunch
with snaplaunch.Session() as session:
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    session.register(model=model, optimizer=optimizer)
    if session.resumed:
        optimizer.param_groups[0]["lr"] = 0.5
    for step in session.steps():
        session.log({"before": optimizer.param_groups[0]["lr"]})
        if session.resumed:
            optimizer.param_groups[0]["lr"] = 0.25
"""
HANGS_AT_ITS_EXIT = """\
import threading, time, torch, snaplaunch
threading.Thread(target=threading.Event().wait).start()
torch.save = lambda *arguments, save=torch.save: time.sleep(5) or save(*arguments)
with snaplaunch.Session(checkpoint_every=1) as session:
    session.register(model=torch.nn.Linear(1, 1))
    for step in session.steps():
        assert step < 2, "the real cause"
"""


def test_a_save_after_a_request_to_stop_is_not_cut_short(project):
    launch = project.start(script(project, OWN_LOOP), env=A_FIFTH)
    run = project.run()
    run.wait_started()
    launch.terminate()
    project.finish(launch, 143)
    assert ((run.output / "saved").exists(), run.status["state"]) == (True, "interrupted")


def test_a_change_for_a_resume_alone_is_not_undone_in_silence(project):
    project.launch(script(project, ON_A_RESUME), "training.max_steps=1")
    output = project.launch("resume=latest", "training.max_steps=3").out
    assert "to optimizer since `register` is undone" in output
    assert [row["before"] for row in project.run().metrics] == [0.1, 0.1, 0.25]


@pytest.mark.unforked
def test_a_script_that_hangs_after_its_failure_is_ended_once_its_checkpoint_is_safe(project):
    output = project.launch(script(project, HANGS_AT_ITS_EXIT), env=A_FIFTH, code=1).out
    run = project.run()
    (attempt,) = run.attempts
    assert ("the real cause" in output, run.checkpoints) == (True, [1])
    assert 8 < attempt["ended"] - attempt["failure"]["time"] < 18
