"""Notice when a rank imports something that is not frozen, and has changed since the launch.

This runs in the user's interpreter, and must stay valid for Python 3.8.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any

_OURS = ("snaplaunch", "hydra_plugins.snaplaunch")


def digest_of(path: str) -> str:
    with io.FileIO(path) as file:
        return hashlib.sha256(file.readall()).hexdigest()[:16]


def read_digests(record: str) -> dict[str, str]:
    """Of the files outside the release and the installed packages that a run has imported."""
    digests: dict[str, str] = {}
    with contextlib.suppress(FileNotFoundError), open(record, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # a kill has torn it
                digests.setdefault(*json.loads(line))
    return digests


class Libraries:
    """The keys of `rules` are those that `job.mismatches.rules_for_ranks` gives."""

    def __init__(self, rules: dict[str, Any], prefixes: list[str]) -> None:
        self._rules, self._digests = rules, read_digests(rules["record"])
        self._released = tuple(os.path.join(each, "") for each in rules["released"])
        self._frozen = (*self._released, *(os.path.join(each, "") for each in prefixes))
        roots = [*filter(None, sys.path), *rules["editable"]]
        self._roots = tuple(os.path.join(os.path.realpath(each), "") for each in roots)

    def check(self, name: str, spec: ModuleSpec | None) -> None:
        is_ours = name.startswith(_OURS) or "snaplaunch.tracking" in sys.modules
        path = spec.origin if spec and spec.has_location else None
        if is_ours or (path and path.startswith(self._released)):
            return
        change = self._rules["changed"].get(name)
        if path and not change and not path.startswith(self._frozen) and "-packages/" not in path:
            with contextlib.suppress(OSError):  # as for a file in a zip
                change = self._change_of(os.path.realpath(path))
        if change and _is_an_import():
            with contextlib.suppress(OSError):
                _append(self._rules["report"], change)
            if self._rules["stops"]:
                raise SystemExit(f"snaplaunch: this has changed since the launch: {change}")

    def _change_of(self, path: str) -> str | None:
        """What a program adds to the path as it runs may be code that it has generated."""
        is_library = path.startswith(self._roots)
        is_generated = not is_library and ("/.cache/" in path or not path.endswith(".py"))
        if is_generated or path.startswith(self._frozen):
            return None
        if path in self._digests:
            return path if self._digests[path] != digest_of(path) else None
        if os.stat(path).st_mtime > self._rules["launched"]:
            return path if is_library else None
        self._digests[path] = digest_of(path)
        if os.environ.get("RANK", "0") == "0":
            _append(self._rules["record"], [path, self._digests[path]])
        return None


def _is_an_import() -> bool:
    """False if `importlib.util.find_spec` only asks whether there is such a module."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_find_spec":
        frame = frame.f_back
    return bool(frame and frame.f_back and frame.f_back.f_code.co_name != "find_spec")


def _append(path: str, value: object) -> None:
    with io.FileIO(path, "a") as file:
        file.write(f"\n{json.dumps(value)}".encode())
