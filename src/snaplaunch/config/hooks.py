"""Run a project's own Python in the launcher: its hooks, and the targets of launch values."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from omegaconf import OmegaConf

from snaplaunch.common.errors import Refusal


@dataclass
class _Imported:
    """The project modules that are loaded.

    One command may import from the checkout and then from a release, whose modules have the same
    names.
    """

    roots: Sequence[Path] = ()
    modules: set[str] = field(default_factory=set)
    hooks: Path | None = None


_imported = _Imported()


@contextmanager
def importing(roots: Sequence[Path]) -> Iterator[None]:
    """Import a project's modules from `roots` within this block."""
    if roots != _imported.roots:
        while _imported.modules:
            sys.modules.pop(_imported.modules.pop(), None)
        _imported.roots = roots
    path, write_bytecode, known = sys.path[:], sys.dont_write_bytecode, set(sys.modules)
    sys.path[:0] = map(str, roots)
    sys.dont_write_bytecode = True  # a refusal or print_only must write nothing
    try:
        yield
    finally:
        sys.path[:], sys.dont_write_bytecode = path, write_bytecode
        own = {entry.stem for root in roots for entry in root.iterdir()} - known
        _imported.modules |= {
            name
            for name in sys.modules.keys() - known
            if name.partition(".")[0] in own and "-packages/" not in repr(sys.modules[name])
        }


def run_hooks(path: Path, roots: Sequence[Path]) -> None:
    """Import a snaplaunch_hooks.py, unless it is the last one that was imported."""
    if _imported.hooks == path:
        return
    if _imported.hooks:  # OmegaConf refuses to register a name twice
        OmegaConf.clear_resolvers()
    _imported.hooks = path
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec
    assert spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    try:
        with importing(roots):
            spec.loader.exec_module(module)
    except Exception as error:
        _imported.hooks = path.parent  # so that it is tried again
        frames = traceback.extract_tb(error.__traceback__)
        lines = "".join(f", line {frame.lineno}" for frame in frames if frame.filename == str(path))
        raise Refusal(f"{path}{lines}: {type(error).__name__}: {error}") from error
