"""The import guard: a project's modules come from its release, or fail with a clear error.

Python imports this file as it starts, because the agent puts its folder on PYTHONPATH. So it
applies in ranks, spawned workers and any other child, whether or not snaplaunch is installed there.
It must stay valid for Python 3.8.
"""

from __future__ import annotations

import faulthandler
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


class ImportGuard:
    """A meta path finder that asks the others, and redirects modules found in a live checkout."""

    def __init__(self, frozen: dict[str, str], exempt: list[str]) -> None:
        self._frozen = frozen
        self._exempt = exempt
        self._folders: dict[str, str | None] = {}
        self.check: Callable[[str, ModuleSpec | None], None] = lambda name, spec: None

    def frozen_twin(self, folder: str) -> str | None:
        """Return the release's copy of a live folder, or None for any other folder."""
        if folder not in self._folders:
            real = os.path.realpath(folder)
            holders = [root for root in (*self._frozen, *self._exempt) if _within(real, root)]
            closest = max(holders, key=len, default="")
            twin = None
            if closest in self._frozen and "/site-packages" not in real[len(closest) :]:
                twin = os.path.normpath(self._frozen[closest] + "/" + real[len(closest) :])
            self._folders[folder] = twin
        return self._folders[folder]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                spec = self._redirected(spec)
                break
        self.check(name, spec)
        return spec

    def _redirected(self, spec: ModuleSpec) -> ModuleSpec | None:
        if not (spec.has_location and spec.origin):
            return spec
        folder, file = os.path.split(spec.origin)
        twin = self.frozen_twin(folder)
        if twin is None:
            return spec
        if not os.path.exists(os.path.join(twin, file)):
            raise ModuleNotFoundError(
                f"No module named {spec.name!r} in the release. The checkout has {spec.origin}, "
                "but a run imports only the code that was frozen at its launch.",
                name=spec.name,
            )
        return importlib.util.spec_from_file_location(spec.name, os.path.join(twin, file))


def _install(rules: dict[str, Any]) -> None:
    prefixes = [os.path.realpath(prefix) for prefix in (sys.prefix, sys.base_prefix)]
    guard = ImportGuard(rules["frozen"], [*rules["exempt"], *prefixes])
    sys.path[:] = [entry and (guard.frozen_twin(entry) or entry) for entry in sys.path]
    libraries = (i for i, entry in enumerate(sys.path) if entry.endswith("-packages"))
    position = next(libraries, len(sys.path))
    sys.path[position:position] = rules["first"]
    sys.path.extend(rules["last"])
    sys.meta_path.insert(0, guard)
    if "_SNAPLAUNCH_ATTEMPT" in os.environ and "_SNAPLAUNCH_WATCH" in os.environ:
        _guard_rank(guard, json.loads(os.environ["_SNAPLAUNCH_WATCH"]))
    # The agent asks for stack traces with SIGURG, which other processes ignore by default.
    faulthandler.register(signal.SIGURG, file=2, all_threads=True)


def _guard_rank(guard: ImportGuard, rules: dict[str, Any]) -> None:
    from snaplaunch.release.seal import overwrites
    from snaplaunch.release.seal.libraries import Libraries
    from snaplaunch.release.seal.live_files import LiveFiles

    files = LiveFiles(guard.frozen_twin, rules["written"])
    files.restart_if_live(rules["clone"])
    files.install()
    overwrites.rule[:] = rules["checkpoint"]
    guard.check = Libraries(rules).check


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if "_SNAPLAUNCH_SEAL" in os.environ:
        _install(json.loads(os.environ["_SNAPLAUNCH_SEAL"]))
    if "_SNAPLAUNCH_SCRIPT" in os.environ:
        importlib.import_module("snaplaunch.adapters").install()
    _run_hidden_sitecustomize()
