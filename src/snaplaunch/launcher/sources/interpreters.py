"""Choose the Python that starts a run's ranks: a live one, its clone, or one in an image."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.paths import with_paths_moved
from snaplaunch.common.wording import some
from snaplaunch.config.resolve import absolute
from snaplaunch.config.schema import Env, Settings
from snaplaunch.environments import clones, containers
from snaplaunch.environments.packages import Interpreter, Packages, installed
from snaplaunch.runs.spec import Clone, Container, JobSpec

KEYS = ("env.python_bin", "env.container", "env.container_args")
"""The keys that choose the interpreter.

So does env.before_train_commands, unless env.python_bin is a path.
"""

_SEARCH_PATH = ("PYTHONPATH", "PYTHONUSERBASE", "PYTHONNOUSERSITE")


def interpreter_of(settings: Settings, cwd: Path) -> Interpreter:
    """Return the interpreter that a new launch would choose now."""
    env = settings.env
    if env.container:
        return _in_container(env)
    return cloned(live_interpreter(env, cwd), settings)


def live_interpreter(env: Env, cwd: Path) -> Interpreter:
    chosen, has_setup = env.python_bin, bool(env.before_train_commands)
    if has_setup and os.sep not in (chosen or ""):
        return Interpreter(chosen or "python", None)
    if chosen is None:
        return _with_packages(sys.executable, env)
    # A virtual environment's python is a symlink, and must not be followed.
    found = shutil.which(absolute(chosen, cwd) if os.sep in chosen else chosen)
    if found is None:
        raise Refusal(f"env.python_bin={chosen} is not a program that can be run.")
    command = os.path.abspath(found)
    return Interpreter(command, None) if has_setup else _with_packages(command, env)


def _with_packages(command: str, env: Env) -> Interpreter:
    """Probe an interpreter's packages, under the `env.variables` that affect its search path."""
    given = env.variables_as_text
    return Interpreter.probed(
        command, *((name, given[name]) for name in _SEARCH_PATH if name in given)
    )


def cloned(live: Interpreter, settings: Settings) -> Interpreter:
    """Add a planned clone to the interpreter, if `env.freeze_packages` asks for one."""
    if not settings.env.freeze_packages or why_not_frozen(live.command, settings):
        return live
    clone = clones.plan(live.command, *_places(settings))
    is_whole, is_auto = not _outside(live, clone.prefix), settings.env.freeze_packages == "auto"
    return replace(live, clone=replace(clone, is_whole=is_whole, is_optional=is_auto))


def why_not_frozen(python: str, settings: Settings) -> str | None:
    """Return the reason why `env.freeze_packages=auto` makes no clone, or None."""
    is_auto = settings.env.freeze_packages == "auto" and not settings.env.container
    return clones.obstacle(python, *_places(settings)) if is_auto else None


def _places(settings: Settings) -> tuple[Path, Path]:
    return Path(settings.env.project_path).resolve(), Path(settings.experiments_dir)


def _outside(interpreter: Interpreter, prefix: str) -> list[str]:
    """Return the packages that an interpreter finds outside its environment."""
    if interpreter.packages is None:
        return []
    known = clones.distributions_in(Path(prefix)) | {"snaplaunch", *interpreter.packages.editable}
    return sorted(interpreter.packages.versions.keys() - known)


def warn_about(interpreter: Interpreter, warn: Warn) -> None:
    clone = interpreter.clone
    is_asked_for = clone and not clone.is_optional  # otherwise a change is a mismatch
    if (
        clone
        and is_asked_for
        and not clone.is_whole
        and (names := _outside(interpreter, clone.prefix))
    ):
        warn(f"env.freeze_packages cannot freeze what lies outside {clone.prefix}: {some(names)}.")


def _in_container(env: Env) -> Interpreter:
    assert env.container
    if env.freeze_packages is True:
        raise Refusal(
            "An image brings its own packages, so env.container takes no env.freeze_packages.",
            "Set env.freeze_packages=false, and leave the image as it is while the run lasts.",
        )
    words = env.container_args
    try:
        arguments = shlex.split(words) if isinstance(words, str) else words
    except ValueError as error:
        raise Refusal(f"Cannot split env.container_args into words: {error}.") from error
    container = Container(env.container, arguments)
    return Interpreter(env.python_bin or "python3", None, container=container)


def packages_of(interpreter: Interpreter) -> Packages | None:
    """Return the packages to record for a launch, or for a container the state of its image."""
    container = interpreter.container
    return containers.state_of(container.image) if container else interpreter.packages


def today_of(recorded: Packages) -> Packages:
    """Return the current packages of the interpreter or image that a record describes."""
    return (containers.state_of if recorded.is_image else installed)(recorded.python)


def kept_interpreter(
    spec: JobSpec, settings: Settings, cwd: Path, note: Warn, *, anew: bool = False
) -> Interpreter:
    """Return a run's existing interpreter, cloned or not as the settings now say.

    With `anew`, its environment is frozen again as it is today.
    """
    if spec.container:
        return _in_container(settings.env)
    is_lost = spec.clone and not clones.usable(spec).clone
    if spec.clone and settings.env.freeze_packages and not (anew or is_lost):
        return Interpreter(spec.python, None, spec.clone)
    python = with_paths_moved(
        spec.python, {spec.clone.path: spec.clone.prefix} if spec.clone else {}
    )
    live = Interpreter(python, None)
    if os.path.isabs(python) and not os.path.exists(python):
        if settings.env.python_bin:
            raise Refusal(
                f"The run's interpreter {python} is gone.",
                "Restore it, or resume with another: env.python_bin=PATH",
            )
        note(f"{python} is gone, so {sys.executable} takes its place.")
        live = live_interpreter(settings.env, cwd)
    is_wanted = settings.env.freeze_packages is True or spec.clone
    return cloned(probed(live, settings.env), settings) if is_wanted else live


def probed(interpreter: Interpreter, env: Env) -> Interpreter:
    """Add the interpreter's packages, if they can be known before the job starts."""
    is_known = not (env.before_train_commands or env.container) and os.path.exists(
        interpreter.command
    )
    return (
        replace(interpreter, packages=_with_packages(interpreter.command, env).packages)
        if is_known
        else interpreter
    )


def clones_to_repair(specs: Iterable[JobSpec]) -> list[Clone]:
    """Return the runs' damaged clones that can be rebuilt. Refuse if a needed one cannot be."""
    repairable = []
    for spec in {(spec.clone, spec.allow_changed_release): spec for spec in specs}.values():
        if not (damage := spec.clone and clones.damage(spec.clone)):
            continue
        if damage.is_repairable:
            repairable.append(damage.clone)
        elif damage.stops(spec):
            as_they_are = "To go on with them as they are, add allow_changed_release=true."
            raise Refusal(
                str(damage),
                f"{damage.clone.prefix} has changed since, so they cannot be frozen again. "
                "To go on with what that holds now, add env.freeze_packages=false.",
                as_they_are if damage.files else "",
            )
    return repairable
