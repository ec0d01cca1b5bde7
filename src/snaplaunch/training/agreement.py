"""How ranks agree, between steps, to stop or to save."""

import time
from collections.abc import Callable

from snaplaunch.training.group import Peers

_SECONDS = 0.25  # between two votes, when steps are faster than that
_MOST_STEPS = 8


class Agreement:
    """A vote costs half a millisecond, so very fast steps share one, and overlap it."""

    def __init__(self, group: Peers) -> None:
        self._group = group
        self._calls = self._last_call = self._next_call = 0
        self._last_time = time.monotonic()
        self._under_way: Callable[[], list[list[float]]] | None = None

    def vote(self, stop_signal: int, overdue: bool) -> tuple[int, bool]:
        """The signal that any rank got, and whether the clock calls for a checkpoint on any."""
        if self._group.size == 1:
            return stop_signal, overdue
        self._calls += 1
        if self._under_way:
            ballots, self._under_way = self._under_way, None
            return self._count(ballots())
        if self._calls < self._next_call:
            return 0, False
        now, steps = time.monotonic(), self._calls - self._last_call
        pace = max(now - self._last_time, 1e-6) / steps
        # The first steps say little about the pace, so the gap grows slowly.
        gap = min(int(_SECONDS / pace), _MOST_STEPS, self._calls // _MOST_STEPS)
        are_fast = self._next_call - self._last_call > 1
        self._last_time, self._last_call = now, self._calls
        ballots = self._group.start_exchange(stop_signal, overdue, gap)
        if are_fast:
            self._under_way = ballots
            return 0, False
        return self._count(ballots())

    def _count(self, ballots: list[list[float]]) -> tuple[int, bool]:
        signals, overdue, gaps = zip(*ballots, strict=True)
        self._next_call = self._last_call + int(min(gaps))
        return int(max(signals)), any(overdue)
