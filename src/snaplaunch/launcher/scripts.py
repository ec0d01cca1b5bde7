"""The arguments that start a rank: the built-in loop, or the user's script in the release."""

import functools
import os
import re
import shlex
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.common.wording import show
from snaplaunch.config.resolve import absolute
from snaplaunch.config.schema import Settings
from snaplaunch.launcher.interpreter import Interpreter
from snaplaunch.release.freeze import Contents


@dataclass(frozen=True)
class Program:
    arguments: list[str]
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Places:
    """Paths are typed in `cwd`, but the ranks start at the top of the release of `project`."""

    cwd: Path
    project: Path
    released: Callable[[str], bool]
    frozen: Path | None = None  # the release, once it is written; the checkout may be gone by now
    added: Sequence[Path] = ()  # the folders of the release's other packages

    @classmethod
    def of(cls, cwd: Path, release: Contents) -> "Places":
        added = [tree.root for tree in release.added.values()]
        return cls(cwd, release.project.root, functools.cache(release.project.holds), added=added)

    def on_disk(self, typed: str) -> Path:
        """Where to look at what a typed path names."""
        name = self.in_project(typed)
        if self.frozen and name and self.released(name):
            return self.frozen / name
        return absolute(typed, self.cwd)

    def in_project(self, typed: str) -> str | None:
        path = absolute(typed, self.cwd)
        for candidate in (path, path.parent.resolve() / path.name):
            if candidate.is_relative_to(self.project):
                return str(candidate.relative_to(self.project))
        return None


def entry_of(settings: Settings, places: Places, interpreter: Interpreter) -> Program:
    script = settings.script
    if script is None:
        return Program(["-m", "snaplaunch.training"])
    is_module = re.fullmatch(r"[\w.]+", script) and not script.endswith((".py", ".sh"))
    if is_module and not places.on_disk(script).is_file():
        start = ["-m", _module(script, places, interpreter)]
    else:
        start = [_file(script, places)]
    placed = [_placed(word, places) for word in _words(settings)]
    warnings = [text for _, text in placed if text]
    if (folder := places.in_project(".")) not in (".", None):
        warnings.append(f"the script starts at the top of the release, not in {folder}/.")
    return Program([*start, *(word for word, _ in placed)], warnings)


def signal_name(typed: str | None) -> str | None:
    name = typed and "SIG" + typed.upper().removeprefix("SIG")
    if name and (name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP")):
        raise Refusal(f"script_signal={typed} is not a signal that a script can catch, as USR1 is.")
    return name


def _words(settings: Settings) -> list[str]:
    if isinstance(settings.script_args, list):
        return [show(each) for each in settings.script_args]
    try:
        return shlex.split(settings.script_args)
    except ValueError as error:
        raise Refusal(f"Cannot split script_args into words: {error}.") from error


def _file(script: str, places: Places) -> str:
    path = absolute(script, places.cwd)
    from_top = places.project / script
    if not places.on_disk(script).exists() and places.on_disk(str(from_top)).is_file():
        path = from_top
    if not places.on_disk(str(path)).is_file():
        neighbours = (str(Path(script).with_name(each.name)) for each in path.parent.glob("*.py"))
        hint = "Its arguments go in script_args." if " " in script else ""
        raise Refusal(f"There is no script {path}.", hint or did_you_mean(script, neighbours))
    if path.suffix == ".sh":
        raise Refusal(
            f"script={script} must be Python. Shell lines go in env.before_train_commands."
        )
    name = places.in_project(str(path))
    if name is None or not places.released(name):
        raise Refusal(
            f"The script {path} is not in the release of {places.project}.",
            "Check .gitignore and env.objects_to_copy, or launch from the script's own project.",
        )
    return f"./{name}" if name.startswith("-") else name


def _module(module: str, places: Places, interpreter: Interpreter) -> str:
    path, top = module.replace(".", "/"), module.partition(".")[0]
    roots = ("", "src/")
    if any(places.released(root + path + end) for root in roots for end in (".py", "/__main__.py")):
        return module
    is_ours = any(places.released(root + top) for root in roots)
    if is_ours or not top or interpreter.lacks(top):
        raise Refusal(f"There is no module {module} to run, in the release or the environment.")
    return module


def _placed(word: str, places: Places) -> tuple[str, str]:
    """An argument as the ranks need it, and a warning if it names a path that they will miss."""
    option, equals, value = word.rpartition("=")
    if re.match(r"~/|\$\{?SNAPLAUNCH_", value):
        return word, f"no shell expands {value} in script_args. Use an interpolation or a path."
    path = places.on_disk(value)
    if value in ("", ".") or not os.path.exists(path):
        return word, ""
    name = places.in_project(value)
    if name and places.released(name):
        if os.path.isfile(path) and (os.path.isabs(value) or "." in value or "/" in value):
            note = f"{value} in script_args now means its frozen copy."
            return option + equals + name, note if os.path.isabs(value) else ""
        if places.cwd == places.project or os.path.isabs(value):
            return word, ""
        way_out = f"In the release it is {name}."
    elif os.path.isabs(value):
        return word, ""
    elif name:
        way_out = f"To link it, add 'env.symlinks_to_create=[{name}]'."
    else:
        way_out = f"Write it as {path}."
    return word, f"script_args names {value}, which the run will not find there. {way_out}"
