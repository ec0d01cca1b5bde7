"""A Hydra application as an entry point. It keeps its own config, which the launch records."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.paths import with_paths_moved
from snaplaunch.common.processes import callers_own
from snaplaunch.common.wording import show, some
from snaplaunch.config.compose import Composer, Composition
from snaplaunch.config.overrides import as_word, key_of
from snaplaunch.config.resolve import literal, masked_keys
from snaplaunch.config.tree import Tree, assign, flatten, lookup, map_text, under
from snaplaunch.environments import containers
from snaplaunch.environments.packages import Interpreter
from snaplaunch.job.environment import import_guard_variables
from snaplaunch.launcher.programs import app_composer, app_values
from snaplaunch.launcher.programs.entry_point import Start
from snaplaunch.launcher.programs.script import Script
from snaplaunch.launcher.sources.code import Checkout, CodeSource, FrozenRelease
from snaplaunch.release.freeze import import_roots
from snaplaunch.release.own_code import shipped
from snaplaunch.runs.folder import Run

FLAGS = ("--config-name", "-cn", "--config-path", "-cp", "--config-dir", "-cd")
_NOW = re.compile(r"(?<!\\)\$\{now:\s*['\"]?([^}'\"]*)['\"]?\}")


class Application:
    """A process that composes configs on request.

    It is slow to start, since it imports torch and much else, so it serves all the trials of a
    launch.
    """

    _running: ClassVar[dict[str, "Application"]] = {}

    @classmethod
    def of(
        cls,
        python: list[str],
        folder: Path,
        environment: Mapping[str, str],
        settings: dict[str, Any],
    ) -> "Application":
        key = repr((python, folder, environment, settings))
        if key not in cls._running:
            cls.end_all()
            cls._running[key] = cls(python, folder, environment, settings)
        return cls._running[key]

    @classmethod
    def end_all(cls) -> None:
        while cls._running:
            cls._running.popitem()[1]._end()

    def __init__(
        self,
        python: list[str],
        folder: Path,
        environment: Mapping[str, str],
        settings: dict[str, Any],
    ) -> None:
        self._name, self._python = settings["program"][-1], python[-1]
        (requests, to_it), (from_it, replies) = os.pipe(), os.pipe()
        self._requests, self._replies = to_it, os.fdopen(from_it)
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`_end` closes it)
        settings = {**settings, "requests": requests, "replies": replies}
        self._process = subprocess.Popen(
            [*python, "-B", "-c", inspect.getsource(app_composer), json.dumps(settings)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            pass_fds=(requests, replies),
        )
        os.close(requests)
        os.close(replies)

    def compose(self, words: Sequence[str]) -> dict[str, Any]:
        return self._ask(words=words)

    def options(self, group: str) -> list[str]:
        return list(self._ask(group=group)["options"])

    def _ask(self, **request: object) -> dict[str, Any]:
        try:
            os.write(self._requests, json.dumps(request).encode() + b"\n")
            reply: dict[str, Any] = json.loads(self._replies.readline())
        except (BrokenPipeError, ValueError):
            raise self._failure() from None
        if "error" in reply:
            raise Refusal(f"{self._name} refuses these overrides: {reply['error']}")
        return reply

    def _failure(self) -> Refusal:
        status = self._process.wait()
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        if not status or not lines or "--cfg" in lines[-1]:
            return Refusal(
                f"{self._name} ran without calling a function that has @hydra.main.",
                "If it is no Hydra application, launch it with script= in place of hydra_app=.",
            )
        places = [line.strip() for line in lines if line.startswith('  File "')][-1:]
        return Refusal(
            f"{self._name} fails as it starts, so it cannot compose its config: {lines[-1]}",
            *places,
            f"It was run here by {self._python}. To use another, add env.python_bin=PATH.",
        )

    def _end(self) -> None:
        self._process.kill()
        self._process.wait()
        os.close(self._requests)
        self._replies.close()
        self._output.close()


@dataclass(frozen=True)
class HydraApp(Script):
    def check(self) -> None:
        super().check()
        if self.config.settings.script:
            raise Refusal("script and hydra_app both name the program. Set one of them to null.")

    def default_folder(self, source: CodeSource, warn: Warn) -> str:
        here = source.in_project(".")
        return here if here and source.holds(here) else "."

    def start(self, source: CodeSource, interpreter: Interpreter, warn: Warn) -> Start:
        program = self.program(source, interpreter, warn)
        whole = self.with_arguments(program, source, warn)
        flags, words = split_flags(whole.arguments[len(program.arguments) :])
        reply = self.application(source, program, flags).compose(words)
        _check_files(reply["files"], source, warn)
        _check_values(reply["problems"], words, warn)
        run = Run(Path(self.config.settings.project_release_dir))
        if isinstance(source, Checkout) and source.holds(run.app_config.name):
            raise Refusal(f"The run needs the name {run.app_config.name}. Rename the project's.")
        if str(reply["mode"]).endswith("MULTIRUN"):
            if missed := params_of(reply).keys() - set(map(key_of, words)):
                raise Refusal(f"The application's config sweeps {some(sorted(missed))}. Add -m.")
            words.append("hydra.mode=RUN")
        if "hydra.run.dir" not in map(key_of, words):
            words.append(as_word("hydra.run.dir", literal(str(run.output))))
        time = source.composer.context.time
        if not source.code.replays_resolvers:
            words = _with_time_written_out(words, reply["raw"], time)

        def frozen(word: str) -> str:
            return with_paths_moved(word, {str(source.project): str(run.path)})

        words = [frozen(word) if key_of(word) == "hydra.searchpath" else word for word in words]
        arguments = [*program.arguments, *map(frozen, flags), *words]
        kept = app_values.to_keep(reply, self._environment(source, warn), time)
        app_config = _without_secrets(reply) | {app_values.KEY: kept}
        return replace(whole, arguments=arguments, app_config=app_config)

    def _environment(self, source: CodeSource, warn: Warn) -> dict[str, str]:
        """Return the caller's environment, with the variables that an existing release recorded."""
        environment = callers_own(os.environ)
        old = app_values.variables_of(source.run) if isinstance(source, FrozenRelease) else {}
        for name, value in old.items():
            today = environment.pop(name, None)
            if value is not None:
                environment[name] = value
            if today not in (None, value) and name not in self.config.settings.env.variables:
                warn(
                    f"the application keeps the old value of ${name}, which is now set to another. "
                    f"For today's, add: 'env.variables.{name}=${{oc.env:{name}}}'"
                )
        return environment

    def application(self, source: CodeSource, program: Start, flags: list[str]) -> Application:
        settings = self.config.settings
        if program.shell:
            raise Refusal(
                f"{settings.hydra_app} is not a Hydra application.",
                f"Launch it with script={settings.hydra_app}.",
            )
        interpreter = source.interpreter(settings, lambda _: None)
        python = [interpreter.command]
        if not os.path.isabs(interpreter.command) and not interpreter.container:
            # The environment that env.before_train_commands activate exists only in the job.
            python = [(settings.env.python_bin and shutil.which(python[0])) or sys.executable]
        given = settings.env.variables_as_text
        environment, folder = self._environment(source, lambda _: None), source.top / program.folder
        if isinstance(source, FrozenRelease):
            seen = given if interpreter.container else environment | given
            given |= import_guard_variables(Run(source.top), seen)
        if container := interpreter.container:
            containers.check_installed(environment, at_launch=True)
            shown = [source.top, *source.added, Path(settings.dataset.path or source.top)]
            python = [*containers.entering(container, shown, folder), *python]
            environment = containers.outer_environment(environment, given)
        else:
            environment |= given
        options = {
            "program": program.arguments,
            "flags": flags,
            "roots": list(map(str, import_roots(source.top))),
            "time": source.composer.context.time,
        }
        return Application.of(python, folder, environment, options)


def split_flags(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split arguments into Hydra's flags that locate the configs, and the overrides."""
    flags, overrides, rest = [], [], iter(words)
    for word in rest:
        if word.partition("=")[0] in FLAGS:
            flags += [word] if "=" in word else [word, next(rest, "")]
        elif word.startswith("-"):
            hint = "Put it before --." if word in ("-m", "--multirun") else ""
            raise Refusal(f"A Hydra application cannot be given {word} here.", hint)
        else:
            overrides.append(word)
    return flags, overrides


def app_config_today(composition: Composition) -> Tree:
    """Return the config that the checkout's application composes from a run's arguments."""
    app, source, interpreter = checked_out(composition)
    try:
        config = app.start(source, interpreter, lambda _: None).app_config or {}
        return {key: value for key, value in config.items() if key != app_values.KEY}
    finally:
        Application.end_all()


def checked_out(composition: Composition) -> tuple[HydraApp, CodeSource, Interpreter]:
    config = composition.config()
    source = Checkout.of(config.settings, Composer(shipped("configs"), None, composition.context))
    return HydraApp(config), source, source.interpreter(config.settings, lambda _: None)


def params_of(reply: dict[str, Any]) -> dict[str, str]:
    params = flatten(reply["sweeper"].get("params") or {})
    return {key_of(key): f"{key}={show(value)}" for key, value in params.items()}


def _with_time_written_out(words: list[str], raw: Tree, time: float) -> list[str]:
    """Return overrides that give every attempt the launch's `${now:}`, with no replay."""

    def pinned(text: str) -> str:
        return _NOW.sub(lambda match: datetime.fromtimestamp(time).strftime(match[1]), text)

    return list(map(pinned, words)) + [
        as_word(f"++{key}", map_text(value, pinned))
        for key, value in flatten(raw).items()
        if _NOW.search(str(value)) and re.fullmatch(r"[\w.-]+", key, re.ASCII)
    ]


def _check_files(files: list[str], source: CodeSource, warn: Warn) -> None:
    """Check that the config files are released: the job would skip a missing optional one."""
    for path in map(Path, files):
        if path.is_relative_to(source.top):
            if not source.holds(name := str(path.relative_to(source.top))):
                raise Refusal(
                    f"The application reads {name}, which is not in the release.",
                    f"Have git track it, or link it: 'env.symlinks_to_create=[{name}]'.",
                )
        elif not any(map(path.is_relative_to, source.added)):
            warn(f"{path} is outside the release, so a later edit of it would reach the run.")


def _check_values(problems: dict[str, str], words: list[str], warn: Warn) -> None:
    for key, problem in problems.items():
        if under(key, map(key_of, words)):
            raise Refusal(f"The application cannot resolve {key}: {problem}")
        warn(f"the application will fail if it reads {key}: {problem}")


def _without_secrets(reply: dict[str, Any]) -> Tree:
    """Return the resolved config, with values from the environment left as interpolations."""
    config: Tree = reply["resolved"]
    secrets = app_values.secrets_in(reply)
    leaks = [
        key
        for key in flatten(reply["raw"])
        if any(secret in str(lookup(config, key)) for secret in secrets)
    ]
    for key in (*masked_keys(reply["raw"]), *leaks):
        if "${" in str(written := lookup(reply["raw"], key)):
            assign(config, key, written)
    return config
