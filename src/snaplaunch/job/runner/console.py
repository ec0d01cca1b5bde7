"""The runner's output: to the log, and for a local run to the terminal too."""

import os
import re
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from snaplaunch.common import wording
from snaplaunch.common.terminal import write_all
from snaplaunch.runs.history import Progress

_CLEAR_LINE = b"\r\x1b[K"
_WARNING = re.compile(rb"(?m)^snaplaunch: warning: .*\n")


class Console:
    def __init__(self, log: Path | None, quiet: bool) -> None:
        """`log` is None under Slurm, where stdout is the log and there is no terminal."""
        self._log = 1
        self._has_terminal = log is not None
        if log:
            self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._quiet = quiet
        self._draws = not quiet and os.isatty(1) and os.environ.get("TERM") != "dumb"
        self._bar_shown = self._mid_line = False

    def has_keyboard(self) -> bool:
        """Whether we are in the foreground of a terminal, so that what is typed is for us."""
        with suppress(OSError):
            return self._has_terminal and not self._quiet and os.tcgetpgrp(0) == os.getpgrp()
        return False

    def write(self, data: bytes, *, essential: bool = False) -> None:
        write_all(self._log, data)
        if self._quiet and not essential:
            data = b"".join(_WARNING.findall(data))
        if data:
            if self._has_terminal:
                sys.stdout.buffer.write(_CLEAR_LINE + data if self._bar_shown else data)
            self._bar_shown, self._mid_line = False, not data.endswith(b"\n")

    def say(self, text: str, *, essential: bool = False) -> None:
        start = "\n" if self._mid_line else ""
        self.write(f"{start}{wording.printable(text)}\n".encode(), essential=essential)

    def note(self, text: str) -> None:
        self.say(f"snaplaunch: {text}")

    def show(self, progress: Progress) -> None:
        if self._draws and progress.max_steps and not self._mid_line:
            columns = shutil.get_terminal_size().columns
            sys.stdout.buffer.write(
                _CLEAR_LINE + bar(progress, progress.max_steps, columns).encode()
            )
            self._bar_shown = True


def bar(progress: Progress, total: int, columns: int) -> str:
    text = f" {progress.step}/{total}"
    steps = progress.step - progress.start_step
    if progress.training_since and steps > 0:
        rate = steps / max(time.time() - progress.training_since, 0.1)
        text += f"  {rate:.3g} steps/s  {wording.duration((total - progress.step) / rate)} left"
    width = max(0, min(40, columns - len(text) - 1))
    filled = width * min(progress.step, total) // total
    return ("█" * filled + "░" * (width - filled) + text)[: columns - 1]
