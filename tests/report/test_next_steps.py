"""Whether `status` offers a resume after a failure."""

import pytest

from snaplaunch.report.next_steps import _can_go_on
from snaplaunch.runs import failures
from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.state import State, Status


def is_offered(kind, message=""):
    return _can_go_on(Status(None, None, None, State.FAILED, false_start=Failure(kind, message)))


@pytest.mark.parametrize(
    ("kind", "message", "offered"),
    [
        (FailureKind.OOM, "", True),
        (FailureKind.MODEL, "", False),
        (FailureKind.ERROR, "", False),
        (FailureKind.ERROR, "No space left on device", True),
        (FailureKind.SETUP, failures.NO_LOG, False),
    ],
)
def test_a_resume_is_offered_where_it_can_help(kind, message, offered):
    assert is_offered(kind, message) == offered


def test_the_wording_of_the_advice_does_not_decide_it(monkeypatch):
    monkeypatch.setitem(failures.ADVICE, FailureKind.OOM, "Resume. It needs no new run.")
    assert is_offered(FailureKind.OOM)
