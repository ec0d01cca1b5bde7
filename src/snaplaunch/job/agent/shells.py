"""Signals for a rank that is a shell script, which passes none on to the programs that it runs."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

from snaplaunch.common.descendants import children_by_parent

NAMES = ("bash", "sh", "dash", "ksh", "zsh")


def pass_through(rank: int, number: int) -> None:
    """Signal the programs. The shells get a signal only if it is to end them, or they trap it."""
    shells, programs = _family(rank)
    ends = number in (signal.SIGTERM, signal.SIGKILL)
    _send([*(pid for pid in shells if ends or _traps(pid, number)), *programs], number)


def end(rank: int) -> None:
    """End the shells, and leave their programs running."""
    _send(_family(rank)[0], signal.SIGTERM)


def _family(rank: int) -> tuple[list[int], list[int]]:
    """Return the PIDs of the shells from the rank down, and of their other children."""
    children = children_by_parent()
    shells, programs, pending = [], [], [rank]
    for pid in pending:
        with suppress(OSError):
            if Path(f"/proc/{pid}/exe").readlink().name in NAMES:
                shells.append(pid)
                pending += children[pid]
            else:
                programs.append(pid)
    return shells, programs


def _traps(pid: int, number: int) -> bool:
    with suppress(OSError):
        caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
        return bool(caught and int(caught[1], 16) >> (number - 1) & 1)
    return False


def _send(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
