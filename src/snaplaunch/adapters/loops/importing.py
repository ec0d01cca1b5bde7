"""Have Python run the project's code as `rewriting` gives it, both modules and the script."""

import builtins
import functools
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, TracebackType
from typing import Any

from snaplaunch.adapters.loops import files, following, rewriting
from snaplaunch.adapters.loops.finding import training_names
from snaplaunch.ranks.patching import Call, wrap
from snaplaunch.runs import variables

_NO_CODE = ("output", "trials", "__pycache__", "site-packages")


def install() -> None:
    setattr(builtins, rewriting.RUNTIME, following)
    wrap(SourceFileLoader, "get_code", _get_code)
    sys.path_hooks.insert(0, _Script)
    files.install()


@functools.cache
def _release() -> tuple[str, ...]:
    folders = json.loads(os.environ[variables.IMPORT_GUARD])["frozen"].values()
    return tuple({f"{folder}/" for folder in folders})


def _sources() -> Iterator[str]:
    tops = (top for top in _release() if not top.startswith(tuple({*_release()} - {top})))
    for folder, inner, names in (found for top in tops for found in os.walk(top)):
        inner[:] = [name for name in inner if name[0] != "." and name not in _NO_CODE]
        for name in (name for name in names if name.endswith(".py")):
            with suppress(OSError):
                yield Path(folder, name).read_bytes().decode("utf-8-sig", "replace")


@functools.cache
def _names() -> frozenset[str]:
    return training_names(_sources())


def _is_released(path: str) -> bool:
    return "-packages/" not in path and os.path.realpath(path).startswith(_release())


def _get_code(original: Call, loader: SourceFileLoader, name: str) -> CodeType:
    code: CodeType = original(loader, name)
    if _is_released(loader.path) and rewriting.may_train(code, _names()):
        return rewriting.rewritten(loader.get_data(loader.path), loader.path, _names()) or code
    return code


class _Script:
    """Python asks its path hooks about a script too, and runs the `__main__` that they find."""

    def __init__(self, path: str) -> None:
        if not (os.path.isfile(path) and _is_released(path)):
            raise ImportError
        try:
            code = rewriting.rewritten(Path(path).read_bytes(), path, _names())
        except (SyntaxError, ValueError):  # Python will report it
            code = None
        if code is None:
            raise ImportError
        self._path, self._code = path, code

    def find_spec(self, name: str, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "__main__" else None  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", "<snaplaunch>", "exec")

    def run(self, scope: dict[str, Any]) -> None:
        """Run the script with the globals and the path that it would have had."""
        sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        loader = SourceFileLoader("__main__", self._path)
        scope.update(__file__=self._path, __loader__=loader, __spec__=None, __package__=None)
        try:
            exec(self._code, scope)
        except Exception:
            sys.excepthook = functools.partial(self._report, sys.excepthook)
            raise

    def _report(self, hook: Call, kind: Any, error: BaseException, trace: TracebackType) -> None:
        while trace.tb_frame.f_code is not self._code and trace.tb_next:
            trace = trace.tb_next
        hook(kind, error.with_traceback(trace), trace)
