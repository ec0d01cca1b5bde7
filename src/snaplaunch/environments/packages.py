"""The interpreter that starts the ranks, and the packages that a run relies on there."""

import csv
import functools
import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.paths import with_paths_moved
from snaplaunch.environments import probe
from snaplaunch.runs.spec import Clone, Container


@dataclass(frozen=True)
class Packages:
    python: str
    versions: dict[str, str]
    editable: dict[str, str]  # source folders, by name
    is_image: bool = False  # then `python` is the image's path
    folders: list[str] = field(default_factory=list, compare=False)  # the interpreter's sys.path

    def unfrozen(self, frozen_folders: Collection[str]) -> list[str]:
        """Return the editable packages outside these folders. snaplaunch is always frozen."""
        return sorted(
            name
            for name, folder in self.editable.items()
            if name != "snaplaunch" and not any(map(Path(folder).is_relative_to, frozen_folders))
        )


@dataclass(frozen=True)
class Interpreter:
    command: str
    packages: Packages | None  # None if it depends on env.before_train_commands
    clone: Clone | None = None
    container: Container | None = None

    @staticmethod
    @functools.cache
    def probed(command: str, *variables: tuple[str, str]) -> "Interpreter":
        environment = {**os.environ, **dict(variables)} if variables else None
        return Interpreter(command, installed(command, environment))

    @property
    def for_ranks(self) -> str:
        """The command, in the clone if there is one."""
        moves = {self.clone.prefix: self.clone.path} if self.clone else {}
        return with_paths_moved(self.command, moves)

    def or_launchers(self) -> "Interpreter":
        """Return this interpreter or, if its packages are unknown, the launcher's as a guess."""
        return self if self.packages else Interpreter.probed(sys.executable)

    def lacks(self, module: str, distribution: str | None = None) -> bool:
        """Whether a top-level module is surely missing."""
        if self.packages is None or (distribution or module) in self.packages.versions:
            return False
        return not _has_module(self.command, module)


@functools.cache
def _has_module(python: str, module: str) -> bool:
    test = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
    return subprocess.run([python, "-B", "-c", test, module], cwd="/", check=False).returncode == 0


def installed(python: str, environment: Mapping[str, str] | None = None) -> Packages:
    if python == sys.executable and not sys.flags.no_site and environment is None:
        return Packages(python, **probe.scan())
    source = pkgutil.get_data(__package__, "probe.py")  # `inspect` would hide a storage fault
    assert source
    try:
        command = [python, "-B", "-c", source.decode()]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    except OSError as error:
        raise Refusal(f"Cannot run the interpreter {python}: {error.strerror}.") from error
    try:
        return Packages(python, **json.loads(done.stdout.splitlines()[-1]))
    except (ValueError, IndexError, TypeError) as error:
        raise Refusal(
            f"{python} is not a working Python 3.8 or later.", done.stderr[-500:]
        ) from error


def differences(before: Packages, after: Packages, *, with_ours: bool = False) -> list[str]:
    """List the changed versions.

    snaplaunch counts only `with_ours`, since a run has its own copy.
    """
    old, new = before.versions, after.versions
    if before.is_image != after.is_image:
        return [f"{before.python} -> {after.python}"]
    return [
        f"{name} {old.get(name, '(absent)')} -> {new.get(name, '(absent)')}"
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name) and (with_ours or name != "snaplaunch")
    ]


def modules_of(name: str, packages: Packages) -> set[str]:
    """Return the modules through which a program would use a package, even an uninstalled one."""
    if name.startswith("nvidia-"):  # CUDA's libraries, which torch loads without an import
        return {"torch"}
    files = [
        row[0]
        for folder in packages.folders
        for record in Path(folder).glob("*.dist-info/RECORD")
        if probe.canonical(record.parent.name.partition("-")[0]) == name
        for row in csv.reader(record.read_text("utf-8").splitlines())
        if row and row[0].endswith((".py", ".so"))
    ]
    found = (file.partition(".")[0].removesuffix("/__init__").replace("/", ".") for file in files)
    modules = {*found, name.replace("-", "_")}
    return {module for module in modules if module and module.rpartition(".")[0] not in modules}


def editable_warning(names: Sequence[str]) -> str:
    return (
        f"These editable packages are not frozen, so an edit to one in use would stop the run: "
        f"{', '.join(names)}. "
        f"To freeze them too, add 'env.packages_to_copy=[{','.join(names)}]'."
    )
