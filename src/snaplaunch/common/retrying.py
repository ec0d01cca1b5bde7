"""Retry on a file system that fails for a while, as shared ones do."""

import errno
import time
from collections.abc import Callable, Collection
from typing import Protocol, TypeVar

T = TypeVar("T")

FAULTS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN)
"""Errors of the file system itself, which say nothing about the file."""

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
SECONDS = 600


class Retrying(Protocol):
    """`with_retries`, with every argument but the action already bound."""

    def __call__(self, action: Callable[[], T], /) -> T: ...


def with_retries(
    action: Callable[[], T],
    seconds: float = SECONDS,
    errors: Collection[int] = FAULTS,
    is_wanted: Callable[[], bool] = lambda: True,
) -> T:
    """Retry an action while it fails with one of `errors`. It must be safe to repeat."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while True:
        try:
            return action()
        except OSError as error:
            is_late = time.monotonic() + pause > deadline or (pause > 1 and not is_wanted())
            if error.errno not in errors or is_late:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 3)
