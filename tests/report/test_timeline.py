from dataclasses import replace

import pytest

from snaplaunch.common.processes import this_process
from snaplaunch.report.timeline import kept_share, spans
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


def test_start_up_and_repeated_steps_are_not_kept_time():
    assert kept_share(STATUS, now=500) == pytest.approx((30 + 70) / (50 + 80))
