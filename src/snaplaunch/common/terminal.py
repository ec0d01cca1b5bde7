"""Standard output and error for the commands that act on a run.

A reader that stalls or has gone must not decide what happens to the run, so a thread does the
writing, and what cannot be delivered is dropped.
"""

import io
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TypeVar

from snaplaunch.common.wording import printable

_MOST_BYTES = 16_000_000  # that wait for the reader
_GAP = b"\nsnaplaunch: output that was not read in time is left out here. The log has it.\n"
_BRIEF = 1  # seconds that an exiting process waits for its reader
T = TypeVar("T")

_WIDTH = 24
_PAUSE = 0.25  # seconds before the first drawing, so that quick work shows none, and between two


def write_all(descriptor: int, data: bytes) -> None:
    """Write as much as can be written. No reader, or no room, is no reason to stop training."""
    with suppress(OSError):
        while data:
            data = data[os.write(descriptor, data) :]


def is_interactive() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stdout.isatty()


def agrees(question: str) -> bool:
    try:
        return input(printable(f"{question} [y/N] ")).strip().lower() in ("y", "yes")
    except EOFError:
        return False


class Terminal:
    def __init__(self) -> None:
        self._waiting: deque[tuple[int, bytes]] = deque()  # the first is being written
        self._size = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._deliver, daemon=True).start()

    def write(self, descriptor: int, data: bytes) -> None:
        with self._changed:
            if self._size > _MOST_BYTES:
                self._waiting = deque([self._waiting[0], (descriptor, _GAP)])
                self._size = len(self._waiting[0][1]) + len(_GAP)
            self._waiting.append((descriptor, data))
            self._size += len(data)
            self._changed.notify_all()

    def drain(self, seconds: float | None = _BRIEF) -> bool:
        """Wait for the reader to take everything, and return whether it has."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._waiting, seconds)

    def _deliver(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                descriptor, data = self._waiting[0]
            write_all(descriptor, data)
            with self._changed:
                self._waiting.popleft()
                self._size -= len(data)
                self._changed.notify_all()


class _Stream(io.RawIOBase):
    def __init__(self, terminal: Terminal, descriptor: int) -> None:
        self._terminal, self.name = terminal, descriptor

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return os.isatty(self.name)

    def write(self, data: Any) -> int:
        self._terminal.write(self.name, bytes(data))
        return len(data)


@contextmanager
def decoupled() -> Iterator[Terminal]:
    """In this block, writing to `sys.stdout` and `sys.stderr` neither blocks nor fails."""
    # After `>&-`, the next file that we opened would become our output.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)

    terminal, encoding = Terminal(), getattr(sys.stdout, "encoding", None)
    out, err = (
        io.TextIOWrapper(
            _Stream(terminal, number), encoding, "backslashreplace", write_through=True
        )
        for number in (1, 2)
    )
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield terminal
    finally:
        terminal.drain()


class Bar:
    """A bar on standard error, if that is a terminal. It is erased when the `with` block ends."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._line = title, total, ""
        self._due = time.monotonic() + _PAUSE if sys.stderr and sys.stderr.isatty() else math.inf

    def show(self, done: int) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + _PAUSE
            filled = "#" * (_WIDTH * done // self._total)
            self._line = f"{self._title} [{filled:{_WIDTH}}] {done:,}/{self._total:,}"
            sys.stderr.write(f"\r{self._line}")

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._line:
            sys.stderr.write(f"\r{' ' * len(self._line)}\r")


def with_progress(items: Collection[T], title: str) -> Iterator[T]:
    with Bar(title, len(items)) as bar:
        for done, item in enumerate(items):
            bar.show(done)
            yield item
