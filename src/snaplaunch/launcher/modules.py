"""Refuse a `_target_` whose module the job will not find. Nothing is imported to tell."""

import inspect
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.common.records import names_in
from snaplaunch.config.compose import Config
from snaplaunch.config.tree import lookup
from snaplaunch.launcher.interpreter import Interpreter
from snaplaunch.launcher.scripts import Places
from snaplaunch.release.freeze import PACKAGE, import_roots

_BUILT_IN_THE_JOB = (
    "model",
    "dataset",
    "training.optimizer",
    "training.schedule",
    "training.loss",
    "training.metrics",
)


def check_targets(config: Config, places: Places, interpreter: Interpreter) -> list[str]:
    """Give warnings instead where set-up commands may bring an interpreter that has more."""
    settings = config.settings
    if settings.script is not None:  # it may put anything on its path
        return []
    project = places.frozen or places.project
    given = str(settings.env.variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH", ""))
    roots = [root for folder in (project, *places.added) for root in import_roots(folder)]
    roots += [project / entry for entry in given.split(os.pathsep) if entry]
    warnings = []
    for section in _BUILT_IN_THE_JOB:
        for key, target in _targets(lookup(config.tree, section), section):
            problem = _problem(target.split("."), roots, interpreter.or_launchers())
            if problem and interpreter.packages:
                raise Refusal(f"{key}={target}: {problem}")
            if problem:
                warnings.append(f"{key}={target} may fail in the job: {problem}")
    return warnings


def _targets(node: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, list):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        if isinstance(node.get("_target_"), str):
            yield f"{key}._target_", node["_target_"]
        for name, child in node.items() if node.get("_recursive_", True) else ():
            yield from _targets(child, f"{key}.{name}")


def _problem(parts: list[str], roots: list[Path], interpreter: Interpreter) -> str | None:
    top = parts[0]
    if not all(parts):
        return "this is not a dotted name."
    folders = _find(top, [PACKAGE.parent] if top == "snaplaunch" else roots)
    # A folder with no `__init__` loses to an installed package of its name.
    is_settled = folders is not None and all((each / "__init__.py").exists() for each in folders)
    if not is_settled and not interpreter.lacks(top):
        return None
    if folders is None:
        where = f"in the project or for {interpreter.command}"
        return f"there is no module {top}, {where}. {did_you_mean(top, _modules(roots))}".strip()
    for depth, name in enumerate(parts[1:-1], start=2):  # the last part is an attribute
        if not folders:  # and so is whatever follows a plain module
            break
        package, folders = folders, _find(name, folders)
        if folders is None and not _may_define(package, name):
            suggestion = did_you_mean(name, _modules(package))
            return f"there is no module {'.'.join(parts[:depth])}. {suggestion}".strip()
    return None


def _find(name: str, folders: list[Path]) -> list[Path] | None:
    """The folders of the package with this name: none for a plain module, None for neither."""
    files = (each for folder in folders for each in names_in(folder) if each.startswith(name))
    if name in map(inspect.getmodulename, files):
        return []
    return [folder / name for folder in folders if (folder / name).is_dir()] or None


def _may_define(package: list[Path], name: str) -> bool:
    """Whether the package's `__init__` could make `name` an attribute."""
    files = [folder / "__init__.py" for folder in package]
    text = b"".join(file.read_bytes() for file in files if file.exists())
    signs = rb"import \*|__getattr__|__path__|sys\.modules|globals\(\)|setattr"
    return name.encode() in text or bool(re.search(signs, text))


def _modules(folders: list[Path]) -> list[str]:
    return [name.removesuffix(".py") for folder in folders for name in names_in(folder)]
