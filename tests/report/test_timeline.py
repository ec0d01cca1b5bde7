from dataclasses import replace

import pytest

from snaplaunch.client import Spent
from snaplaunch.common.processes import this_process
from snaplaunch.report.timeline import PARTS, Allocation, allocation, spans
from snaplaunch.runs.history import Attempt, History, Submission
from snaplaunch.runs.state import Status

ME = this_process()
KILLED = Attempt(
    0,
    0,
    ME,
    [],
    1,
    "",
    started=10,
    training_since=20,
    ended=60,
    start_step=0,
    step=40,
    saved_step=30,
    max_steps=100,
    outcome="interrupted",
    reason="time limit",
)
RESUMED = replace(
    KILLED,
    number=1,
    submission=1,
    started=110,
    training_since=120,
    ended=190,
    start_step=30,
    step=100,
    saved_step=100,
    outcome="finished",
    reason="",
)
SUBMISSIONS = [Submission(0, 0, ME, True, 100), Submission(1, 100, ME, True, 100)]
STATUS = Status(None, None, History(SUBMISSIONS, [KILLED, RESUMED]), "finished")


def test_the_timeline_accounts_for_every_second():
    assert [(span.kind, span.start, span.end) for span in spans(STATUS, now=500)] == [
        *[("queued", 0, 10), ("starting", 10, 20), ("training", 20, 60), ("interrupted", 60, 100)],
        *[("queued", 100, 110), ("starting", 110, 120), ("training", 120, 190)],
    ]


def with_attempts(*attempts, state="finished"):
    return replace(STATUS, history=History(SUBMISSIONS, list(attempts)), state=state)


TIMED = replace(RESUMED, spent=Spent(50, 12, 6), gpu_count=8)


@pytest.mark.parametrize(
    ("first", "parts"),
    [
        ({"spent": Spent(32, 5, 3, "training")}, [24 + 50, 17, 9, 22, 8, 0]),
        ({"spent": Spent(32, 5, 3, "training"), "hung_since": 40}, [9 + 50, 17, 9, 22, 3, 20]),
        ({"spent": Spent(8, 29, 3, "validation"), "hung_since": 40}, [6 + 50, 21, 9, 22, 2, 20]),
        ({"spent": Spent(), "step": 0, "hung_since": 15}, [50, 12, 6, 17, 0, 45]),
    ],
    ids=["killed", "hung in a step", "hung in a validation", "hung in start-up"],
)
def test_the_allocated_time_is_split(first, parts):
    status = with_attempts(replace(KILLED, gpu_count=4, **first), TIMED)
    split = allocation(status, now=500)
    assert split.parts == pytest.approx(dict(zip(PARTS, parts, strict=True)))
    assert (split.seconds, split.gpu_hours) == pytest.approx((130, (4 * 50 + 8 * 80) / 3600))
    assert allocation(status, now=500).kept_share == pytest.approx(parts[0] / 130)


def test_time_that_was_not_measured_is_not_split():
    assert allocation(STATUS, now=500) == Allocation(130, None, {})
    assert allocation(STATUS, now=500).kept_share is None
