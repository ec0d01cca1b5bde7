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


def read_imports(record: str) -> dict[str, tuple[str, str]]:
    """Return the module name and digest of each unfrozen file that a run has imported, by path."""
    imports: dict[str, tuple[str, str]] = {}
    with contextlib.suppress(FileNotFoundError), open(record, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):  # a line cut short by a kill
                path, name, digest = json.loads(line)
                imports.setdefault(path, (name, digest))
    return imports


class Libraries:
    """Checks imports against the launch. `rules` come from `job.mismatches.rules_for_ranks`."""

    def __init__(self, rules: dict[str, Any]) -> None:
        self._rules, self._imports = rules, read_imports(rules["record"])
        self._seen = {*self._imports.values()}
        self._names = {name for name, _ in self._seen}
        self._released = _folders(rules["released"])
        self._roots = _folders([*filter(None, sys.path), *rules["editable"]])
        self._standard = _folders([os.path.dirname(os.__file__)])
        # Packages in these folders are checked by version, and an image is checked as a whole.
        listed = sys.path if rules["listed"] is None else rules["listed"]
        self._listed = _folders([folder for folder in listed if folder.endswith("-packages")])

    def check(self, name: str, spec: ModuleSpec | None) -> None:
        is_ours = name.startswith(_OURS) or "snaplaunch.tracking" in sys.modules
        path = spec.origin if spec and spec.has_location else None
        if is_ours or (path and path.startswith(self._released)):
            return
        change = self._rules["changed"].get(name)
        if path and not change and not self._is_known(path):
            with contextlib.suppress(OSError):  # as for a file in a zip
                change = self._change_of(name, os.path.realpath(path))
        if change and _is_an_import():
            with contextlib.suppress(OSError):
                _append(self._rules["report"], change)
            if self._rules["stops"]:
                raise SystemExit(f"snaplaunch: this has changed since the launch: {change}")

    def _is_known(self, path: str) -> bool:
        is_standard = path.startswith(self._standard) and "-packages/" not in path
        return is_standard or path.startswith(self._listed)

    def _change_of(self, name: str, path: str) -> str | None:
        """Return the path if the module has changed, else None, and record a first import.

        A file outside the initial sys.path is treated leniently: the program may have generated it.
        """
        is_library = path.startswith(self._roots)
        is_generated = not is_library and ("/.cache/" in path or not path.endswith(".py"))
        if is_generated or path.startswith(self._released) or self._is_known(path):
            return None
        found = name, digest_of(path)
        if path in self._imports:
            return path if self._imports[path][1] != found[1] else None
        if is_library and name in self._names:  # it came from another folder before
            return None if found in self._seen else path
        is_installed = "-packages/" in path  # in an environment that the job may have just made
        if os.stat(path).st_mtime > self._rules["launched"] and not is_installed:
            return path if is_library else None
        self._imports[path] = found
        if os.environ.get("RANK", "0") == "0":
            _append(self._rules["record"], [path, *found])
        return None


def _folders(paths: list[str]) -> tuple[str, ...]:
    return tuple(
        {os.path.join(form, "") for path in paths for form in (path, os.path.realpath(path))}
    )


def _is_an_import() -> bool:
    """Whether this is a real import, and not a query by `importlib.util.find_spec`."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_find_spec":
        frame = frame.f_back
    return bool(frame and frame.f_back and frame.f_back.f_code.co_name != "find_spec")


def _append(path: str, value: object) -> None:
    with io.FileIO(path, "a") as file:
        file.write(f"\n{json.dumps(value)}".encode())
