"""Let a command start in a terminal, and then go on without it."""

import os
import signal
import sys
from pathlib import Path


class Detachment:
    """Forks at once, and returns only in the child, so that the command keeps one process id.

    The parent stands in for it in the shell, until the child detaches or ends.
    """

    def __init__(self) -> None:
        waiting, self._telling = os.pipe()
        if child := os.fork():
            os.close(self._telling)
            for number in (signal.SIGINT, signal.SIGQUIT):  # the terminal sends the child these too
                signal.signal(number, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda got, frame: os.kill(child, got))
            status = 0 if os.read(waiting, 1) else os.waitstatus_to_exitcode(os.wait()[1])
            sys.exit(status if status >= 0 else 128 - status)
        os.close(waiting)

    def leave(self, errors: Path) -> None:
        """Leave the terminal. From now on errors go to this file, and other output nowhere."""
        os.setsid()
        with open(os.devnull, "r+") as nothing, errors.open("a") as log:
            for source, descriptor in ((nothing, 0), (nothing, 1), (log, 2)):
                os.dup2(source.fileno(), descriptor)
        os.write(self._telling, b".")
        os.close(self._telling)
