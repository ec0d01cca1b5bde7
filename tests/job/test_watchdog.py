"""When silence is a hang. Time is only a number here."""

from dataclasses import replace

import pytest

from snaplaunch.client import Heartbeat, Role
from snaplaunch.job.runner.watchdog import Watchdog
from snaplaunch.runs.attempts import NodeRecord, RankView
from snaplaunch.runs.spec import JobSpec, Recovery

STARTING = RankView(0, 1)
SPOKE = replace(STARTING, output_bytes=5)
TRAINING = replace(STARTING, post=Heartbeat(Role.SESSION, ticks=3, training=True))
BUSY = replace(STARTING, post=Heartbeat(Role.SESSION, ticks=3, training=True, busy=True))
IN_FRAMEWORK = replace(SPOKE, post=Heartbeat(Role.FRAMEWORK, ticks=1))
IN_ITS_LOOP = replace(SPOKE, post=Heartbeat(Role.WATCHED_LOOP, ticks=3, training=True))
POLLS = 1000


def watchdog(built_in=False, hang_seconds=10):
    recovery = Recovery(hang_seconds=hang_seconds, busy_seconds=100)
    return Watchdog(JobSpec("python", [], built_in, 1, 1, 0, "cpu", 9, 1, None, recovery=recovery))


def first_hang(dog, views_at, elapsed=1):
    """Return the number of polls after the first at which a hang is noticed, and the hang."""
    for poll in range(POLLS):
        if hang := dog.check([NodeRecord(0, "host", 1, views_at(poll))], elapsed):
            return poll, hang
    return None, None


LIMITS = {
    "training": ({}, [TRAINING, TRAINING], 10),
    "training, by default": ({"hang_seconds": None}, [TRAINING], 600),
    "one rank is busy": ({}, [TRAINING, BUSY], 100),
    "busy is never the stricter": ({"hang_seconds": 200}, [BUSY], 200),
    "one rank has no session yet": ({}, [TRAINING, SPOKE], 100),
    "the built-in loop starts": ({"built_in": True}, [SPOKE], 100),
    "no rank has started": ({"built_in": True}, [], 100),
    "a busy rank has exited": ({}, [TRAINING, replace(BUSY, exit_code=0)], 10),
    "a script has spoken": ({}, [STARTING, SPOKE], 10),
    "a script has not spoken yet": ({}, [STARTING], 100),
    "a script has spoken as its framework starts": ({}, [SPOKE, IN_FRAMEWORK], 100),
    "a framework starts, by default": ({"hang_seconds": None}, [IN_FRAMEWORK], None),
    "a framework's loop, by default": ({"hang_seconds": None}, [IN_ITS_LOOP], 600),
    "a script, by default": ({"hang_seconds": None}, [SPOKE], None),
    "a suspended script": ({"hang_seconds": None}, [replace(SPOKE, suspended=True)], 600),
    "suspended while busy": ({}, [replace(BUSY, suspended=True)], 10),
    "in a debugger": ({}, [replace(TRAINING, in_debugger=True)], None),
}


@pytest.mark.parametrize("case", LIMITS)
def test_how_long_a_silence_may_last(case):
    rules, views, seconds = LIMITS[case]
    assert first_hang(watchdog(**rules), lambda poll: views)[0] == seconds


def test_agents_that_never_start_are_a_hang_whatever_the_script():
    dog = watchdog(hang_seconds=None)
    assert next(poll for poll in range(POLLS) if dog.check([], 1)) == 600


@pytest.mark.parametrize(
    ("view_at", "seconds"),
    [
        (lambda poll: replace(TRAINING, post=Heartbeat(Role.SESSION, ticks=1 + poll // 10)), None),
        (lambda poll: replace(TRAINING, post=Heartbeat(Role.SESSION, ticks=1 + min(poll, 30))), 40),
        (lambda poll: replace(SPOKE, output_bytes=1 + poll // 10), None),
        (lambda poll: replace(TRAINING, output_bytes=poll), 10),
    ],
    ids=["slow steps", "steps that cease", "a script prints", "a session only prints"],
)
def test_what_is_a_sign_of_life(view_at, seconds):
    assert first_hang(watchdog(), lambda poll: [view_at(poll)])[0] == seconds


def test_an_agent_that_waits_for_a_tracker_is_not_hung():
    dog, ended = watchdog(), [replace(SPOKE, exit_code=0)]
    reports = ([NodeRecord(0, "host", 1, ended, ticks=poll)] for poll in range(POLLS))
    assert not any(dog.check(nodes, 1) for nodes in reports)


def test_the_time_in_which_the_whole_job_was_suspended_hardly_counts():
    assert first_hang(watchdog(), lambda poll: [TRAINING], elapsed=3600)[0] == 5


@pytest.mark.parametrize("is_suspended", [False, True])
def test_a_suspended_rank_is_named(is_suspended):
    views = [TRAINING, replace(TRAINING, rank=1, suspended=is_suspended)]
    _, hang = first_hang(watchdog(), lambda poll: views)
    assert (hang.kind, "suspended" in hang.message) == ("hang", is_suspended)
    assert (hang.rank, hang.host) == ((1, "host") if is_suspended else (None, None))
