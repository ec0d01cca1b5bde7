"""How ranks agree, between steps, to stop or to save."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from snaplaunch.ranks.group import Peers

_LONG_SECONDS = 1  # a stop must not wait for one more step of this length
_SHARED_SECONDS = 0.25  # between two votes, when steps are faster than that
_MOST_STEPS = 8  # that share a vote
_RECENT_STEPS = 16


class _Ballot(NamedTuple):
    stop_signal: float
    overdue: float
    longest_step: float  # of the recent ones, in seconds
    waits: float  # whether its rank waits for the result before the next step


class Vote:
    """The ranks' vote on a stop or a save. It is sent during the next step; fast steps share one.

    A rank that has lately seen a long step waits for the result instead. If all did, which their
    ballots tell, they act on it at once. So even the first long step is not followed by another.
    """

    def __init__(self, group: Peers) -> None:
        self._group = group
        self._calls = self._last_call = self._next_call = 0
        self._last_time = time.monotonic()
        self._lengths = deque([math.inf], _RECENT_STEPS)  # the first steps count as long
        self._longest_of_all = math.inf
        self._under_way: Callable[[], list[list[float]]] | None = None

    def vote(self, stop_signal: int, overdue: bool) -> tuple[int, bool]:
        """Return the stop signal that any rank got, and whether a timed save is due on any."""
        if self._group.size == 1:
            return stop_signal, overdue
        now = time.monotonic()
        self._lengths.append(now - self._last_time)
        self._calls, self._last_time = self._calls + 1, now
        # A ballot cast just before a save would call for that save again.
        if self._under_way and any(result := self._count()):
            return result
        if self._calls < self._next_call:
            return 0, False
        longest = max(self._lengths)
        waits = max(longest, self._longest_of_all) >= _LONG_SECONDS
        self._under_way = self._group.start_exchange(*_Ballot(stop_signal, overdue, longest, waits))
        self._last_call = self._calls
        if waits and all(ballot.waits for ballot in self._ballots()):
            return self._count()
        return 0, False

    def _ballots(self) -> list[_Ballot]:
        assert self._under_way
        return [_Ballot(*values) for values in self._under_way()]

    def _count(self) -> tuple[int, bool]:
        highest = _Ballot(*map(max, zip(*self._ballots(), strict=True)))
        self._under_way, self._longest_of_all = None, highest.longest_step
        gap = int(_SHARED_SECONDS / max(highest.longest_step, 1e-6))
        self._next_call = self._last_call + min(gap, _MOST_STEPS)
        return int(highest.stop_signal), bool(highest.overdue)
