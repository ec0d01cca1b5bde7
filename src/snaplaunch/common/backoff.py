"""How often to look at something that others use too, such as a shared file system or Slurm."""

import time


class Backoff:
    """Looks come often after news, and ever more rarely while there is none."""

    def __init__(self, shortest: float, longest: float, share: float = 0.2) -> None:
        """A pause is this `share` of the time since the last news."""
        self._share = share
        self._shortest, self._longest = min(shortest, longest), longest
        self._news = time.monotonic()
        self._last = self._news - longest
        self._pause = self._shortest

    def quicken(self) -> None:
        self._news, self._pause = time.monotonic(), self._shortest

    def is_due(self) -> bool:
        """Whether to look now. A yes counts as a look."""
        now = time.monotonic()
        if now < self._last + self._pause:
            return False
        self._last = now
        self._pause = min(max(self._shortest, self._share * (now - self._news)), self._longest)
        return True
