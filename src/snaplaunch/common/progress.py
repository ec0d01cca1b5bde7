"""A progress bar for work that may keep the user waiting."""

import math
import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

_WIDTH = 24
_PAUSE = 0.25  # seconds before the first drawing, so that quick work shows none, and between two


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
