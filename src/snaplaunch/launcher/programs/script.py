"""A script as an entry point: find it in the release, and adapt the paths in its arguments.

The launcher never guesses from a script's source what it will do. An attempt records that.
"""

import glob
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn, did_you_mean
from snaplaunch.common.wording import count, some
from snaplaunch.config.compose import Config
from snaplaunch.config.flags import check_none_is_swept, words_of
from snaplaunch.config.job_files import SHELL_ENDINGS, JobFile
from snaplaunch.config.overrides import Override, as_word
from snaplaunch.config.resolve import absolute
from snaplaunch.config.schema import Settings, as_list
from snaplaunch.environments.packages import Interpreter
from snaplaunch.job.script_checkpoints import PLACEHOLDER, has_wildcard
from snaplaunch.launcher.programs.entry_point import EntryPoint, Start
from snaplaunch.launcher.sources.code import CodeSource, FrozenRelease
from snaplaunch.runs import advice, catalog, variables
from snaplaunch.runs.spec import AFTER_DIR, AS_COMMAND, AdapterSpec, JobSpec, ScriptSpec
from snaplaunch.slurm.command_lines import OF_THE_STEP


@dataclass(frozen=True)
class Script(EntryPoint):
    def check(self) -> None:
        settings = self.config.settings
        check_none_is_swept(words_of(settings.script_args))
        if words_of(settings.script_resume_args) and not settings.script_checkpoint:
            raise Refusal(
                "script_resume_args are added once the script has saved, which we cannot tell.",
                "Name the files that it saves, as in 'script_checkpoint=out/*.pt'.",
            )
        if settings.script_adapter == "loop" and settings.script_checkpoint:
            raise Refusal(
                "script_adapter=loop resumes the script from the run's checkpoints, and "
                "script_checkpoint from its own.",
                "Leave out script_checkpoint and script_resume_args, or else script_adapter.",
            )
        for word in words_of(settings.script_resume_args):
            if re.search(r"\{(?!checkpoint\})\w+\}", word):
                raise Refusal(f"script_resume_args has {word}. Only {{checkpoint}} is filled in.")
        for pattern in as_list(settings.script_metrics):
            _check_pattern(pattern)
        if not settings.script_rank_variables and settings.ranks > 1:
            raise Refusal(
                f"script_rank_variables=false is for a single rank, not for {settings.ranks}.",
                "Add procs_per_node=1 and num_nodes=1, or leave it out.",
            )

    def check_interpreter(self, interpreter: Interpreter) -> None:
        """Check nothing, since the packages that a script needs are unknown."""

    def check_origin(self, origin: Path, warn: Warn) -> None:
        check_script_origin(self.config.settings, origin)

    def start(self, source: CodeSource, interpreter: Interpreter, warn: Warn) -> Start:
        return self.with_arguments(self.program(source, interpreter, warn), source, warn)

    def with_arguments(self, program: Start, source: CodeSource, warn: Warn) -> Start:
        words = words_of(self.config.settings.script_args)
        placed = [_for_release(word, source, program.folder) for word in words]
        # A Hydra application may name its runs after its overrides.
        if not self.config.settings.hydra_app:
            placed = [
                (_resolve_links(word, source, program.folder), warning) for word, warning in placed
            ]
        for warning in filter(None, (text for _, text in placed)):
            warn(warning)
        return replace(program, arguments=[*program.arguments, *(word for word, _ in placed)])

    def program(self, source: CodeSource, interpreter: Interpreter, warn: Warn) -> Start:
        """Return how to start the script, without its arguments."""
        script, folder = str(self.config.settings.program), self._folder(source, warn)
        is_name = re.fullmatch(r"[\w.-]+", script) and not script.endswith((".py", *SHELL_ENDINGS))
        if is_name and not source.on_disk(script).is_file():
            if not _is_released_module(script, source, folder) and _is_command(script, interpreter):
                return Start([script], folder, AS_COMMAND)
            return Start(["-m", _module(script, source, folder, interpreter)], folder)
        name = _file(script, source)
        file, name = (
            source.composer.job_file(str(source.project / name)),
            os.path.relpath(name, folder),
        )
        assert file
        self._check_job_file(file)
        notes = list(file.notes(self.config.settings.procs_per_node))
        word = f"./{name}" if name.startswith("-") else name
        return Start([word], folder, file.shell, None, file.tasks, bool(file.header), notes)

    def _check_job_file(self, file: JobFile) -> None:
        settings = self.config.settings
        has_arguments = words_of(settings.script_args) or words_of(settings.script_resume_args)
        if file.shell and has_arguments and not file.takes_arguments:
            raise Refusal(
                f"{file.name} does not pass its arguments on, so they would do nothing.",
                'Add "$@" to the end of its line that starts the training.',
            )
        if option := re.search(rf"\bsrun\b.*\s--({OF_THE_STEP})[=\s]", file.commands):
            raise Refusal(
                f"{file.name} gives srun --{option[1]}, which the run's one step must have.",
                "Move it to srun_args, or name an image of Apptainer's in env.container.",
            )
        launched = file.launched_on_a_node(settings.num_nodes)
        if launched and launched != settings.procs_per_node:
            raise Refusal(
                f"{file.name} starts {count(launched, 'rank')} on a node, but procs_per_node is "
                f"{settings.procs_per_node}.",
                f"Change the count in the script, or add procs_per_node={launched}.",
            )

    def default_folder(self, source: CodeSource, warn: Warn) -> str:
        if (here := source.in_project(".")) not in (".", None):
            file = source.composer.job_file(self.config.settings.script)
            if here and file and file.header and source.holds(here):  # as under sbatch
                return here
            warn(
                f"the script starts at the top of the release, not in {here}/. "
                f"To start it there, add {shlex.quote(f'script_dir={here}')}."
            )
        return "."

    def _folder(self, source: CodeSource, warn: Warn) -> str:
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
            checkpoint=_pattern(settings.script_checkpoint, settings, start.folder),
            resume_arguments=words_of(settings.script_resume_args),
            metrics=as_list(settings.script_metrics),
            loggers=as_list(settings.logger),
            adapter=_adapter_spec(self.config) if settings.script_adapter else None,
            metrics_file=_pattern(settings.script_metrics_file, settings, start.folder),
            has_rank_variables=settings.script_rank_variables,
            tasks=start.tasks,
            has_header=start.has_header,
        )


def _adapter_spec(config: Config) -> AdapterSpec:
    settings, training = config.settings, config.settings.training
    # The built-in loop's default counts its own steps, and a script's may be of any length.
    is_chosen = "training.checkpoint_every" in config.given
    return AdapterSpec(
        is_fast=settings.script_adapter == "fast",
        checkpoint_minutes=training.checkpoint_minutes,
        checkpoint_every=training.checkpoint_every if is_chosen else None,
        milestone_every=training.milestone_every,
        keep_checkpoints=training.keep_checkpoints,
        init_weights_only=settings.init_weights_only,
        deterministic=training.deterministic,
        follows_loops=settings.script_adapter == "loop",
    )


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


def _file(script: str, source: CodeSource) -> str:
    path = absolute(script, source.cwd)
    from_top = source.project / script
    if not source.on_disk(script).exists() and source.on_disk(str(from_top)).is_file():
        path = from_top
    name = source.in_project(str(path))
    if isinstance(source, FrozenRelease) and not (name and source.holds(name)):
        exec_command = advice.command("exec", catalog.first_configured(source.run))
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


def _roots(folder: str) -> tuple[str, ...]:
    return "", "src/", *([] if folder == "." else [f"{folder}/"])


def _is_released_module(module: str, source: CodeSource, folder: str) -> bool:
    paths = (module.replace(".", "/") + end for end in (".py", "/__main__.py"))
    return any(source.holds(root + path) for path in paths for root in _roots(folder))


def _is_command(name: str, interpreter: Interpreter) -> bool:
    """Whether it is a console command. Without the environment at hand, the launcher's tells."""
    python = interpreter.command if os.path.isabs(interpreter.command) else sys.executable
    if shutil.which(name, path=os.path.dirname(python)):
        return True
    is_unknown = interpreter.packages is None and "." not in name
    return is_unknown and interpreter.or_launchers().lacks(name)


def _module(module: str, source: CodeSource, folder: str, interpreter: Interpreter) -> str:
    top = module.partition(".")[0]
    if _is_released_module(module, source, folder):
        return module
    if (
        any(source.holds(root + top) for root in _roots(folder))
        or not top
        or interpreter.lacks(top)
    ):
        raise Refusal(
            f"There is no module {module} to run, in the release or the environment, "
            "and no file or command of that name."
        )
    return module


def _split(word: str, source: CodeSource) -> tuple[str, str]:
    """Split an argument into its `option=`, if any, and its value. A file's name may hold `=`."""
    starts = [0, *(match.end() for match in re.finditer("=", word))]
    start = next(
        (index for index in starts if os.path.exists(source.on_disk(word[index:]))), starts[-1]
    )
    return word[:start], word[start:]


def _resolve_links(word: str, source: CodeSource, folder: str) -> str:
    """Replace a path through a link with its target, so that caches keyed by path are shared."""
    option, value = _split(word, source)
    name = os.path.normpath(os.path.join(folder, value))
    if os.path.isabs(value) or not re.search("[./]", value):  # a bare word may be no path at all
        return word
    target = source.link_target(name)
    if target and os.path.exists(target):
        return option + target + ("/" if value.endswith("/") else "")
    return word


def _for_release(word: str, source: CodeSource, folder: str) -> tuple[str, str]:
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


def _pattern(typed: str | None, settings: Settings, folder: str) -> str | None:
    """Return a glob, made relative if it is inside the run, which may be moved."""
    run = settings.project_release_dir
    if typed and Path(typed).is_relative_to(run):
        return os.path.relpath(typed, os.path.join(run, folder))
    return os.path.expanduser(typed) if typed else None


def check_script_origin(settings: Settings, origin: Path) -> None:
    """Refuse an `init_from` that could not be put where the script looks."""
    wanted = settings.script_checkpoint
    if not wanted or PLACEHOLDER in str(as_list(settings.script_resume_args)):
        return
    folder, name = os.path.split(wanted)
    if has_wildcard(folder) or (has_wildcard(name) and not origin.match(name)):
        raise Refusal(
            f"init_from: script_checkpoint={wanted} does not tell where to put {origin.name}.",
            f"Pass it to the script with {PLACEHOLDER} in script_resume_args.",
        )


def check_after_dir(spec: JobSpec, follows_a_run: bool, source: CodeSource) -> None:
    if any(AFTER_DIR in word for word in spec.arguments):
        if not follows_a_run:
            raise Refusal(f"{AFTER_DIR} is the folder of the run in after_run, which is not set.")
        source.code.check_settings({AFTER_DIR: ""}, source.top.name)


def check_no_checkpoint_yet(script: ScriptSpec, source: CodeSource) -> None:
    """Refuse a new run whose `script_checkpoint` matches a file already."""
    if not script.checkpoint:
        return
    start = source.top / script.folder
    for match in glob.iglob(script.checkpoint, root_dir=start, recursive=True):
        path = start / match
        if os.path.isabs(script.checkpoint) or source.holds(os.path.relpath(path, source.top)):
            raise Refusal(
                f"script_checkpoint already matches {path}, from which a new run would go on.",
                "Have the script save somewhere else, and give script_checkpoint that place. "
                "To start from that file, fork its run or name it in init_from.",
            )


def notes_on_script(spec: JobSpec, has_init_from: bool) -> Iterator[str]:
    """Yield what a new run leaves to its script, and the launcher cannot check."""
    if spec.script.shell and not spec.script.tasks and spec.ranks > 1:
        yield f"Each rank runs all of {spec.arguments[0]}."
    if spec.script.has_header and not spec.slurm:
        yield f"{spec.arguments[0]} runs on this machine. To submit it, add slurm=true."
    adapter = spec.script.adapter
    if spec.built_in or spec.script.checkpoint or (adapter and adapter.follows_loops):
        return
    if spec.slurm and (spec.slurm.max_links > 1 or spec.slurm.executor == "submitit"):
        yield (
            "Each link runs the script from its top. A Session or an adapted Trainer resumes by "
            "itself. For a loop that was written by hand, add script_adapter=loop. For a script "
            "with its own checkpoints, you can also set script_checkpoint and script_resume_args."
        )
    if has_init_from:
        yield (
            "A Session loads init_from, and an adapted Trainer does if it names a run or its "
            f"checkpoint. Any other script must read ${variables.INIT_FROM}, or be given it "
            "through script_checkpoint and script_resume_args."
        )


def passing_advice(script: str, keys: Sequence[Override]) -> str:
    """Say how to pass on typed keys that reach no argument. After `--`, a swept one stays swept."""
    return (
        f"{some([override.key for override in keys])} will not reach {script} unless it reads "
        "the run's config, as a Session does.\n"
        f"If it is a Hydra application, use hydra_app={script} and put its keys after --.\n"
        f"A script's own arguments go there too, as it spells them, like this: "
        f"-- {shlex.join(map(str, keys))}"
    )
