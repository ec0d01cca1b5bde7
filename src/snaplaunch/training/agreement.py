"""How ranks agree, between steps, to stop or to save."""

import time

from snaplaunch.training.group import Group

_SECONDS = 0.25  # between two votes, when steps are faster than that
_MOST_STEPS = 8


class Agreement:
    """A vote costs half a millisecond, so very fast steps share one."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._calls = self._last_call = self._next_call = 0
        self._last_time = time.monotonic()

    def vote(self, stop_signal: int, overdue: bool) -> tuple[int, bool]:
        """The signal that any rank got, and whether the clock calls for a checkpoint on any."""
        if self._group.size == 1:
            return stop_signal, overdue
        self._calls += 1
        if self._calls < self._next_call:
            return 0, False
        now = time.monotonic()
        pace = max(now - self._last_time, 1e-6) / (self._calls - self._last_call)
        # The first steps say little about the pace, so the gap grows slowly.
        gap = min(int(_SECONDS / pace), _MOST_STEPS, self._calls // _MOST_STEPS)
        stop_signal, is_overdue, negative_gap = self._group.highest(stop_signal, overdue, -gap)
        self._last_time, self._last_call = now, self._calls
        self._next_call = self._calls - negative_gap
        return stop_signal, bool(is_overdue)
