"""The user's script as what the ranks start: where it is in the release, and its arguments."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.common.wording import show, some
from snaplaunch.config import schema
from snaplaunch.config.compose import Composer
from snaplaunch.config.groups import Groups
from snaplaunch.config.overrides import Override, quoted, value_of
from snaplaunch.config.resolve import absolute, references
from snaplaunch.config.schema import as_list
from snaplaunch.config.tree import under
from snaplaunch.launcher.source import EntryPoint, Source, Warn
from snaplaunch.release.packages import Interpreter


@dataclass(frozen=True)
class Script(EntryPoint):
    def check(self) -> None:
        settings = self.config.settings
        _words(settings.script_args)
        for pattern in as_list(settings.script_metrics):
            _check_pattern(pattern)

    def check_interpreter(self, interpreter: Interpreter) -> None:
        """What a script imports is its own affair."""

    def check_origin(self, origin: Path, warn: Warn) -> None:
        """A script gets any file or checkpoint as it is."""

    def arguments(self, source: Source, interpreter: Interpreter, warn: Warn) -> list[str]:
        script = str(self.config.settings.script)
        is_module = re.fullmatch(r"[\w.]+", script) and not script.endswith((".py", ".sh"))
        if is_module and not source.on_disk(script).is_file():
            start = ["-m", _module(script, source, interpreter)]
        else:
            start = [_file(script, source)]
        placed = [_placed(word, source) for word in _words(self.config.settings.script_args)]
        for warning in filter(None, (text for _, text in placed)):
            warn(warning)
        if (folder := source.in_project(".")) not in (".", None):
            warn(f"the script starts at the top of the release, not in {folder}/.")
        return [*start, *(word for word, _ in placed)]


def _words(arguments: object) -> list[str]:
    if isinstance(arguments, list):
        return [show(each) for each in arguments]
    try:
        return shlex.split(str(arguments))
    except ValueError as error:
        raise Refusal(f"Cannot split script_args into words: {error}.") from error


def _check_pattern(pattern: str) -> None:
    try:
        names = re.compile(pattern).groupindex
    except re.error as error:
        raise Refusal(
            f"script_metrics has {pattern}, which is no regular expression: {error}."
        ) from error
    if not names:
        raise Refusal(
            f"script_metrics has {pattern}, which names no group.",
            r"Name each number, as in: iter (?P<step>\d+): loss (?P<loss>\S+)",
        )


def _file(script: str, source: Source) -> str:
    path = absolute(script, source.cwd)
    from_top = source.project / script
    if not source.on_disk(script).exists() and source.on_disk(str(from_top)).is_file():
        path = from_top
    if not source.on_disk(str(path)).is_file():
        neighbours = (str(Path(script).with_name(each.name)) for each in path.parent.glob("*.py"))
        hint = "Its arguments go in script_args." if " " in script else ""
        raise Refusal(f"There is no script {path}.", hint or did_you_mean(script, neighbours))
    if path.suffix == ".sh":
        raise Refusal(
            f"script={script} must be Python. Shell lines go in env.before_train_commands."
        )
    name = source.in_project(str(path))
    if name is None or not source.holds(name):
        raise Refusal(
            f"The script {path} is not in the release of {source.project}.",
            "Check .gitignore and env.objects_to_copy, or launch from the script's own project.",
        )
    return f"./{name}" if name.startswith("-") else name


def _module(module: str, source: Source, interpreter: Interpreter) -> str:
    path, top = module.replace(".", "/"), module.partition(".")[0]
    roots = ("", "src/")
    if any(source.holds(root + path + end) for root in roots for end in (".py", "/__main__.py")):
        return module
    is_ours = any(source.holds(root + top) for root in roots)
    if is_ours or not top or interpreter.lacks(top):
        raise Refusal(f"There is no module {module} to run, in the release or the environment.")
    return module


def _placed(word: str, source: Source) -> tuple[str, str]:
    """An argument as the ranks need it, and a warning if it names a path that they will miss."""
    option, equals, value = word.rpartition("=")
    if re.match(r"~/|\$\{?SNAPLAUNCH_", value):
        return word, f"no shell expands {value} in script_args. Use an interpolation or a path."
    path = source.on_disk(value)
    if value in ("", ".") or not os.path.exists(path):
        return word, ""
    name = source.in_project(value)
    if name and source.holds(name):
        if os.path.isfile(path) and (os.path.isabs(value) or "." in value or "/" in value):
            note = f"{value} in script_args now means its frozen copy."
            return option + equals + name, note if os.path.isabs(value) else ""
        if source.cwd == source.project or os.path.isabs(value):
            return word, ""
        way_out = f"In the release it is {name}."
    elif os.path.isabs(value):
        return word, ""
    elif name:
        way_out = f"To link it, add 'env.symlinks_to_create=[{name}]'."
    else:
        way_out = f"Write it as {path}."
    return word, f"script_args names {value}, which the run will not find there. {way_out}"


def check_reach(script: str, typed: Sequence[Override], composer: Composer, groups: Groups) -> None:
    """Refuse keys that are meant for a script's own Hydra config, since it would never see them."""
    if composer.theirs and not groups.foreign_config:  # the project's configs may hand them on
        return
    context, module = composer.context, f"{script.replace('.', '/')}.py"
    files = [
        context.cwd / script,
        *(root / x for root in context.import_roots for x in (script, module)),
    ]
    text = b"".join(file.read_bytes() for file in files if os.path.isfile(file)).lower()
    if b"snaplaunch" in text or b"experiment_config" in text:  # it reads the run's config
        return
    passed_on = [each.value for each in typed]

    def is_lost(each: Override) -> bool:
        if each.key.partition("@")[0] in ("model", "dataset", "training", "experiment"):
            if each.key == "experiment" and b"hydra" not in text:
                return False
            if groups.file(f"{each.key}/{str(each.value).partition(',')[0]}"):
                return not references(passed_on, [each.key])
        is_ours = each.key in schema.KEYS or under(each.key, (*schema.OPEN, "env"))
        is_used = (
            is_ours and not under(each.key, ["training"]) and each.key not in ("model", "dataset")
        )
        is_used = is_used or each.is_for_hydra or references(passed_on, [each.key])
        return b"hydra.main" in text and not is_used

    if lost := [each for each in typed if is_lost(each)]:
        words = [*_words(value_of("script_args", typed) or []), *map(str, lost)]
        form = shlex.quote(quoted(f"script_args={shlex.join(words)}"))
        raise Refusal(
            f"{some([each.key for each in lost])} cannot reach {script}, which has its own config.",
            "To sweep such a key, add it with a + and pass it on, as in 'script_args=lr=${lr}'.",
            f"Pass {'it' if len(lost) == 1 else 'them'} on like this: {form}",
        )
