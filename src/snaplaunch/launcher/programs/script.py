"""A script as an entry point: find it in the release, and adapt the paths in its arguments."""

import json
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.common.wording import show, some
from snaplaunch.config import schema
from snaplaunch.config.compose import Composer, Config
from snaplaunch.config.groups import Groups
from snaplaunch.config.overrides import Override, as_word, quoted, value_of
from snaplaunch.config.resolve import absolute, references
from snaplaunch.config.schema import as_list
from snaplaunch.config.tree import under
from snaplaunch.environments.packages import Interpreter
from snaplaunch.job.agent import shells
from snaplaunch.launcher import Warn
from snaplaunch.launcher.programs import continuing
from snaplaunch.launcher.programs.entry_point import EntryPoint, Start
from snaplaunch.launcher.source import FrozenRelease, Source
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.spec import AdapterSpec, ScriptSpec

_SHELL_ENDINGS = (".sh", ".bash")


@dataclass(frozen=True)
class Script(EntryPoint):
    def check(self) -> None:
        settings = self.config.settings
        _words(settings.script_args)
        if _words(settings.script_resume_args) and not settings.script_checkpoint:
            raise Refusal(
                "script_resume_args are added once the script has saved, which we cannot tell.",
                "Name the files that it saves, as in 'script_checkpoint=out/*.pt'.",
            )
        for word in _words(settings.script_resume_args):
            if re.search(r"\{(?!checkpoint\})\w+\}", word):
                raise Refusal(f"script_resume_args has {word}. Only {{checkpoint}} is filled in.")
        for pattern in as_list(settings.script_metrics):
            _check_pattern(pattern)

    def check_interpreter(self, interpreter: Interpreter) -> None:
        """Check nothing, since the packages that a script needs are unknown."""

    def check_origin(self, origin: Path, warn: Warn) -> None:
        continuing.check_origin(self.config.settings, origin)

    def start(self, source: Source, interpreter: Interpreter, warn: Warn) -> Start:
        return self.with_arguments(self.program(source, interpreter, warn), source, warn)

    def with_arguments(self, program: Start, source: Source, warn: Warn) -> Start:
        words = _words(self.config.settings.script_args)
        has_arguments = words or self.config.settings.script_resume_args
        if program.shell and has_arguments:
            text = (source.top / program.folder / program.arguments[0]).read_bytes()
            if not re.search(rb"\$\{?[@*#1-9]|getopts", text):
                warn(f'{program.arguments[0]} ignores its arguments. Pass them on with "$@".')
        placed = [_for_release(word, source, program.folder) for word in words]
        # A Hydra application may name its runs after its overrides.
        if not self.config.settings.hydra_app:
            placed = [
                (_resolve_links(word, source, program.folder), warning) for word, warning in placed
            ]
        for warning in filter(None, (text for _, text in placed)):
            warn(warning)
        return replace(program, arguments=[*program.arguments, *(word for word, _ in placed)])

    def program(self, source: Source, interpreter: Interpreter, warn: Warn) -> Start:
        """Return how to start the script, without its arguments."""
        script, folder = str(self.config.settings.program), self._folder(source, warn)
        is_module = re.fullmatch(r"[\w.]+", script) and not script.endswith(
            (".py", *_SHELL_ENDINGS)
        )
        if is_module and not source.on_disk(script).is_file():
            return Start(["-m", _module(script, source, folder, interpreter)], folder)
        name = _file(script, source)
        shell, name = _shell_of(source.top / name, warn), os.path.relpath(name, folder)
        return Start([f"./{name}" if name.startswith("-") else name], folder, shell)

    def default_folder(self, source: Source, warn: Warn) -> str:
        if (here := source.in_project(".")) not in (".", None):
            warn(
                f"the script starts at the top of the release, not in {here}/. "
                f"To start it there, add {shlex.quote(f'script_dir={here}')}."
            )
        return "."

    def _folder(self, source: Source, warn: Warn) -> str:
        if (typed := self.config.settings.script_dir) is None:
            return self.default_folder(source, warn)
        name = source.in_project(str(source.project / typed))
        if name is None or not (source.top / name).is_dir() or not source.holds(name):
            raise Refusal(
                f"script_dir={typed} is not a folder of the release.",
                f"Give its path from {source.project}. It needs a file that git does not ignore.",
            )
        return name

    def script_spec(self, start: Start) -> ScriptSpec:
        settings = self.config.settings
        return ScriptSpec(
            folder=start.folder,
            shell=start.shell,
            checkpoint=continuing.pattern(settings, start.folder),
            resume_arguments=_words(settings.script_resume_args),
            metrics=as_list(settings.script_metrics),
            loggers=as_list(settings.logger),
            adapter=_adapter_spec(self.config) if settings.script_adapter else None,
        )


def _adapter_spec(config: Config) -> AdapterSpec:
    settings, training = config.settings, config.settings.training
    # An adapter's save blocks training, so the built-in loop's default would save too often.
    is_chosen = "training.checkpoint_every" in config.given
    return AdapterSpec(
        is_fast=settings.script_adapter == "fast",
        checkpoint_minutes=training.checkpoint_minutes,
        checkpoint_every=training.checkpoint_every if is_chosen else None,
        milestone_every=training.milestone_every,
        keep_checkpoints=training.keep_checkpoints,
        init_weights_only=settings.init_weights_only,
    )


def _words(arguments: object) -> list[str]:
    if isinstance(arguments, list):
        return [show(argument) for argument in arguments]
    try:
        return shlex.split(str(arguments))
    except ValueError as error:
        raise Refusal(f"Cannot split {arguments} into words: {error}.") from error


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
    name = source.in_project(str(path))
    if isinstance(source, FrozenRelease) and not (name and source.holds(name)):
        exec_command = advice.command("exec", catalog.runs_in(source.run)[0])
        today = shlex.quote(os.path.abspath(script))
        raise Refusal(
            f"The release of {source.top.name} has no {script}.",
            f"To run a newer file on that code: {exec_command} -- python {today}",
        )
    if not source.on_disk(str(path)).is_file():
        neighbours = (str(Path(script).with_name(file.name)) for file in path.parent.glob("*.py"))
        hint = "Its arguments go in script_args." if " " in script else ""
        raise Refusal(f"There is no script {path}.", hint or did_you_mean(script, neighbours))
    if name is None or not source.holds(name):
        raise Refusal(
            f"The script {path} is not in the release of {source.project}.",
            "Check .gitignore and env.objects_to_copy, or launch from the script's own project.",
        )
    return name


def _shell_of(path: Path, warn: Warn) -> list[str]:
    """Return the command that runs a shell script, or [] for any other file."""
    text = path.read_bytes()
    first_line = re.match(rb"#!(.*)", text)
    command = os.fsdecode(first_line[1]).split() if first_line else []
    if not any(os.path.basename(word) in shells.NAMES for word in command):
        command = ["bash"] if path.suffix in _SHELL_ENDINGS else []
    if command and (b"\r\n" in text or json.detect_encoding(text) != "utf-8"):
        raise Refusal(
            f"{path} has Windows line ends or a byte order mark, which a shell cannot read.",
            "Save it as plain UTF-8 with Unix line ends.",
        )
    if command and re.search(rb"(?m)^#SBATCH", text):
        warn(f"the #SBATCH lines of {path.name} do nothing here. Give them as sbatch_args.")
    if command and (starter := re.search(rb"(?m)^[^#]*?\b(srun|torchrun|mpirun)\b", text)):
        warn(
            f"each rank runs all of {path.name}, so it needs no {starter[1].decode()}. Let it call "
            "python itself, and set num_gpus or procs_per_node."
        )
    return command


def _module(module: str, source: Source, folder: str, interpreter: Interpreter) -> str:
    path, top = module.replace(".", "/"), module.partition(".")[0]
    roots = ("", "src/", *([] if folder == "." else [f"{folder}/"]))
    if any(source.holds(root + path + end) for root in roots for end in (".py", "/__main__.py")):
        return module
    is_ours = any(source.holds(root + top) for root in roots)
    if is_ours or not top or interpreter.lacks(top):
        raise Refusal(f"There is no module {module} to run, in the release or the environment.")
    return module


def _split(word: str, source: Source) -> tuple[str, str]:
    """Split an argument into its `option=`, if any, and its value. A file's name may hold `=`."""
    starts = [0, *(match.end() for match in re.finditer("=", word))]
    start = next(
        (index for index in starts if os.path.exists(source.on_disk(word[index:]))), starts[-1]
    )
    return word[:start], word[start:]


def _resolve_links(word: str, source: Source, folder: str) -> str:
    """Replace a path through a link with its target, so that caches keyed by path are shared."""
    option, value = _split(word, source)
    name = os.path.normpath(os.path.join(folder, value))
    if os.path.isabs(value) or not re.search("[./]", value):  # a bare word may be no path at all
        return word
    target = source.link_target(name)
    if target and os.path.exists(target):
        return option + target + ("/" if value.endswith("/") else "")
    return word


def _for_release(word: str, source: Source, folder: str) -> tuple[str, str]:
    """Rewrite an argument's path for the release. Return it with a warning, which may be empty."""
    option, value = _split(word, source)
    if re.match(r"~/|\$\{?SNAPLAUNCH_", value):
        return word, f"no shell expands {value} in script_args. Use an interpolation or a path."
    path = source.on_disk(value)
    if value in ("", ".") or not os.path.exists(path):
        return word, ""
    name = source.in_project(value)
    if name and source.holds(name):
        if os.path.isabs(value) and source.link_target(name):
            return word, ""
        placed = os.path.relpath(name, folder)
        if placed == os.path.normpath(value):
            return word, ""
        if os.path.isfile(path) and (os.path.isabs(value) or "." in value or "/" in value):
            return option + placed, _now_frozen(value)
        if os.path.isabs(value):
            frozen = option + placed + ("/" if value.endswith("/") else "")
            is_frozen = source.replaces_folder(name, word, frozen)
            return (frozen, _now_frozen(value)) if is_frozen else (word, "")
        way_out = f"In the release it is {placed}."
    elif os.path.isabs(value):
        return word, ""
    elif name:
        way_out = f"To link it, add {shlex.quote(as_word('env.symlinks_to_create', [name]))}."
    else:
        way_out = f"Write it as {path}."
    return word, f"script_args names {value}, which the run will not find there. {way_out}"


def _now_frozen(path: str) -> str:
    return f"{path} in script_args now means its frozen copy." if os.path.isabs(path) else ""


def lost_keys_advice(
    script: str, typed: Sequence[Override], composer: Composer, groups: Groups
) -> str:
    """Say how to pass keys that seem meant for a script's own Hydra config. This is a guess."""
    if composer.theirs and not groups.foreign_config:  # the project's configs may pass them on
        return ""
    context, module = composer.context, f"{script.replace('.', '/')}.py"
    files = [
        context.cwd / script,
        *(root / name for root in context.import_roots for name in (script, module)),
    ]
    text = b"".join(file.read_bytes() for file in files if os.path.isfile(file)).lower()
    if b"snaplaunch" in text or b"experiment_config" in text:  # it reads the run's config
        return ""
    passed_on = [override.value for override in typed]

    def is_lost(override: Override) -> bool:
        if override.key.partition("@")[0] in ("model", "dataset", "training", "experiment"):
            if override.key == "experiment" and b"hydra" not in text:
                return False
            if groups.file(f"{override.key}/{str(override.value).partition(',')[0]}"):
                return not references(passed_on, [override.key])
        is_ours = override.key in schema.KEYS or under(override.key, (*schema.OPEN, "env"))
        is_used = (
            is_ours
            and not under(override.key, ["training"])
            and override.key not in ("model", "dataset")
        )
        is_used = is_used or override.is_for_hydra or references(passed_on, [override.key])
        return b"hydra.main" in text and not is_used

    if not (lost := [override for override in typed if is_lost(override)]):
        return ""
    words = [*_words(value_of("script_args", typed) or []), *map(str, lost)]
    form = shlex.quote(quoted(f"script_args={shlex.join(words)}"))
    return (
        f"{some([override.key for override in lost])} will not reach {script} "
        "if it has its own config.\n"
        f"To sweep and compare its keys, use hydra_app={script} and put them after --.\n"
        f"Pass {'it' if len(lost) == 1 else 'them'} on like this: {form}"
    )
