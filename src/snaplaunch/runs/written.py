"""Tell whether a run wrote an unmarked file, by whether it changed during an attempt."""

import math

from snaplaunch.runs.history import History

_UNSEEN = 30  # seconds that an attempt may have lived on after its runner's last report


def is_in_an_attempt(history: History, time: float, *, live: bool = False) -> bool:
    """Whether `time` falls in an attempt. With `live`, the open attempt is still running."""
    for attempt in history.attempts:
        end = attempt.ended or attempt.last_seen or attempt.started
        if attempt.outcome is None and live:
            end = math.inf
        elif attempt.outcome is None or attempt.ended in (attempt.last_seen, attempt.started):
            end += _UNSEEN
        if attempt.started - 0.02 <= time <= end:  # a file's time lags by a tick of the kernel
            return True
    return False
