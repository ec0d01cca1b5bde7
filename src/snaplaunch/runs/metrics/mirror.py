"""output/metrics.jsonl: a copy of the run's history, for as long as no script wants that name.

The copy is ours if it is the start of the history, byte for byte. So the history is written first
and cut last. The import guard uses this too, and it must stay valid for Python 3.8.
"""

from __future__ import annotations

import io
import os
from contextlib import suppress
from pathlib import Path

OWN_FOLDER = ".snaplaunch-output"


def is_copy(public: Path, history: Path) -> bool:
    if public.is_symlink() or not (public.is_file() and history.exists()):
        return False
    with public.open("rb") as copy, history.open("rb") as original:
        while block := copy.read(1 << 20):
            if block != original.read(len(block)):
                return False
        return copy.tell() > 0  # a script may have opened an empty one


def withdraw(public: Path, history: Path) -> None:
    """Delete the public file, if it is our copy."""
    if is_copy(public, history):
        with suppress(FileNotFoundError):
            public.unlink()


class Mirror:
    def __init__(self, public: Path, history: Path) -> None:
        self._public, self._history = public, history
        self._left: tuple[int, ...] | None = None  # the copy's size and inode after our last write
        self._is_ours = is_copy(public, history) or not os.path.lexists(public)
        if self._is_ours and public.exists():
            self._left = _state(public)

    def cut(self, size: int) -> None:
        if self._is_as_left() and self._left:
            if size:
                os.truncate(self._public, min(size, self._left[0]))
            else:
                self._public.unlink()
            self._left = _state(self._public)

    def catch_up(self) -> None:
        """Append the history's new lines to the copy. After an error, the next call retries."""
        with suppress(OSError):
            if self._is_as_left():
                with self._history.open("rb") as original:
                    original.seek(self._left[0] if self._left else 0)
                    if news := original.read():
                        self._append(news)

    def _append(self, news: bytes) -> None:
        with io.FileIO(self._public, "a" if self._left else "x") as copy:  # bypass the guard
            size = self._left[0] if self._left else 0
            try:
                size += copy.write(news)
            finally:
                self._left = size, os.fstat(copy.fileno()).st_ino
                if not size:  # an empty one could not be told from a script's
                    self.cut(0)

    def _is_as_left(self) -> bool:
        self._is_ours = self._is_ours and _state(self._public) == self._left
        return self._is_ours


def _state(path: Path) -> tuple[int, ...] | None:
    try:
        info = path.lstat()
    except FileNotFoundError:
        return None
    return info.st_size, info.st_ino
