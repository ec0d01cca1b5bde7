"""Redirect a rank's reads of checkout files to their frozen copies, whatever path it uses.

This runs in the user's interpreter, and must stay valid for Python 3.8.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import sys
import zlib
from collections.abc import Callable
from typing import Any

from snaplaunch.release.seal import overwrites

# Libraries write these without Python's `open`, so we could not tell that the run has done so.
_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


class LiveFiles:
    def __init__(self, frozen_twin: Callable[[str], str | None], written: str) -> None:
        """Wrap `open`. The folder `written` has a mark for each live file that the run wrote."""
        self._frozen_twin, self._written = frozen_twin, written
        self._open = builtins.open
        self._names = functools.lru_cache(maxsize=None)(_names_in)
        functools.update_wrapper(self, self._open)

    def twin(self, path: str) -> str | None:
        """Return the frozen copy of a live file, if there is one."""
        folder, name = os.path.split(os.path.abspath(path))
        twin = self._frozen_twin(folder)
        if twin is None or name not in self._names(twin) or name.endswith(_WEIGHTS):
            return None
        twin = os.path.join(twin, name)
        is_released = os.path.isfile(twin) and not os.lstat(twin).st_mode & 0o222
        return twin if is_released else None

    def restart_if_live(self, clone: list[str] | None) -> None:
        """Exec the clone's interpreter or the frozen script, if this process has the live one."""
        python, script = sys.executable, self.twin(sys.argv[0]) if sys.argv else None
        if clone and os.path.realpath(sys.prefix) == os.path.realpath(clone[0]):
            python = os.path.join(clone[1], "bin", os.path.basename(python))
        if script or python != sys.executable:
            with open("/proc/self/cmdline", "rb") as file:
                words = list(map(os.fsdecode, file.read().split(b"\0")[:-1]))
            if script:
                words[-len(sys.argv)] = script
            os.execv(python, [python, *words[1:]])

    def install(self) -> None:
        builtins.open = io.open = self

    def __call__(self, file: Any, mode: Any = "r", *args: Any, **options: Any) -> Any:
        if isinstance(file, (str, bytes, os.PathLike)) and isinstance(mode, str):
            with contextlib.suppress(OSError):
                file = self._to_open(os.fsdecode(file), mode) or file
        return self._open(file, mode, *args, **options)

    def __reduce__(self) -> str:
        return "open"

    def _to_open(self, path: str, mode: str) -> str | None:
        if "w" in mode:
            overwrites.keep_previous(path)
        writes = bool({*mode} & {*"wax+"})
        if writes and os.path.basename(path) == "metrics.jsonl":
            _free_the_name(path)
        twin = self.twin(path)
        if twin is None:
            return None
        mark = os.path.join(self._written, f"{zlib.crc32(os.fsencode(os.path.realpath(path))):x}")
        if writes:
            os.makedirs(mark, exist_ok=True)
        return None if os.path.exists(mark) else twin


def _names_in(folder: str) -> set[str]:
    return set(os.listdir(folder)) if os.path.isdir(folder) else set()


def _free_the_name(path: str) -> None:
    """Withdraw our copy of the metrics, so that a script can write its own metrics.jsonl."""
    from pathlib import Path

    from snaplaunch.runs.metrics.mirror import OWN_FOLDER, withdraw

    withdraw(Path(path), Path(path).parent / OWN_FOLDER / "metrics.jsonl")
