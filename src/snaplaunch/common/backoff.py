"""How often to poll something shared, such as a network file system or Slurm."""

import os
import time

SCALE_VARIABLE = "_SNAPLAUNCH_TIME_SCALE"


def scaled(seconds: float) -> float:
    """Let a test shorten a wait, in every process of a run. This is no user option."""
    return seconds * float(os.environ.get(SCALE_VARIABLE, "1"))


class Backoff:
    """Poll with back-off, and start again after a change."""

    def __init__(self, shortest: float, longest: float, share: float = 0.2) -> None:
        """Each pause is `share` of the time since the last `reset`, within the two bounds."""
        self._share = share
        self._shortest, self._longest = scaled(min(shortest, longest)), scaled(longest)
        self._news = time.monotonic()
        self._last = self._news - self._longest
        self._pause = self._shortest

    def reset(self) -> None:
        self._news, self._pause = time.monotonic(), self._shortest

    def is_due(self) -> bool:
        """Return whether to poll now. True counts as a poll, and starts the next pause."""
        now = time.monotonic()
        if now < self._last + self._pause:
            return False
        self._last = now
        self._pause = min(max(self._shortest, self._share * (now - self._news)), self._longest)
        return True
