"""Track this process's descendants, so that none outlives it and no other process is killed."""

import ctypes
import os
import signal
import stat
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from snaplaunch.common.processes import process_info
from snaplaunch.common.records import names_in

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def _prctl(option: int, value: int) -> None:
    if _LIBC:
        _LIBC.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def signal_at_parents_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Make a descendant whose parent dies our own child, so that it can still be found."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for name in names_in(Path("/proc")):
        if name.isdigit() and (info := process_info(int(name))):
            children[info.parent].append(int(name))
    return children


def of(root: int, spare: Collection[int] = ()) -> list[int]:
    children = children_by_parent()
    found = [root]
    for pid in found:
        found.extend(child for child in children[pid] if child not in spare)
    return found[1:]


def kill_all(spare: Collection[int] = ()) -> None:
    deadline = time.monotonic() + 10  # a process stuck in a driver may never go
    while (pids := of(os.getpid(), spare)) and time.monotonic() < deadline:
        for pid in pids:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


def files_being_written() -> Iterator[Path]:
    """The files that our descendants have open for writing."""
    for link in (link for pid in of(os.getpid()) for link in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            if link.lstat().st_mode & stat.S_IWUSR:
                yield link.readlink()


def oom_kills() -> int:
    """How many processes the kernel has killed in our memory cgroup."""
    total = 0
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                total += _count(Path(f"/sys/fs/cgroup{group}/memory.events"))
            elif "memory" in controllers.split(","):
                total += _count(Path(f"/sys/fs/cgroup/memory{group}/memory.oom_control"))
    return total


def _count(events: Path) -> int:
    try:
        return int(dict(line.split() for line in events.read_text().splitlines())["oom_kill"])
    except (OSError, KeyError, ValueError):
        return 0
