"""What a session records beside its checkpoints: where the time went, and scores after training."""

import json
import re

import pytest

from snaplaunch.client import Client
from tests.job.test_scripts import script

TRAINS = """
import os, time, torch, snaplaunch
is_first = os.environ["SNAPLAUNCH_ATTEMPT"] == "0"
class SlowToSave:
    def state_dict(self):
        time.sleep(0.3)
        return {}
    def load_state_dict(self, state): pass
with snaplaunch.Session(checkpoint_every=2) as session:
    session.register(slow=SlowToSave())
    for step in session.steps(4):
        time.sleep(600 if step == 4 and is_first else 0.2)
        with session.busy():
            time.sleep(0.5)
            session.log({"val/loss": 1 / step})
    session.log({"val/loss": 0.01, "test/loss": 0.02})
"""


def test_busy_ends_with_an_exception_too():
    client = Client()
    with pytest.raises(KeyError), client.busy():
        raise KeyError
    assert not client.status_block.read().busy


@pytest.mark.slow
def test_a_session_splits_its_time_and_keeps_a_later_score_apart(project):
    project.launch(script(project, TRAINS), "recovery.hang_seconds=3")
    run = project.run()
    seconds = run.status["seconds"]
    assert sum(seconds.values()) == pytest.approx(
        sum(each["ended"] - each["started"] for each in run.attempts)
    )
    assert seconds["validation"] >= 5 * 0.5
    assert seconds["saving"] >= 2 * 0.3
    assert seconds["hangs"] >= 3
    assert 4 * 0.2 <= seconds["training"] + seconds["repeated_steps"] < 2.5
    assert seconds["repeated_steps"] > 0
    assert re.search(r"Time: .*training .*%.*hangs ", project.call("status", run.name).out)

    last = {"step": 4, "val/loss": 0.25, "after_training/val/loss": 0.01, "test/loss": 0.02}
    assert run.metrics[-1] == last
    assert json.loads(project.call("compare", "--json").out)[0]["best"] == 0.25
