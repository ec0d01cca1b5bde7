"""`snaplaunch exec`: run a user's command in the environment of a run's ranks."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.processes import callers_own, environment_in
from snaplaunch.config.compose import Config
from snaplaunch.config.files import read_frozen
from snaplaunch.config.schema import Settings, as_list
from snaplaunch.environments import clones
from snaplaunch.job import environment as environments
from snaplaunch.job.runner import mismatches, preflight
from snaplaunch.launcher.command import set_up_script
from snaplaunch.launcher.reuse.code_from import warn_of_broken_links
from snaplaunch.launcher.sources.interpreters import kept_interpreter
from snaplaunch.release import workdir
from snaplaunch.release.manifest import read_release
from snaplaunch.runs import variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import Clone, JobSpec

_INSTALLS = re.compile(
    r"\b(pip[\d.]*|uv|conda|\w*mamba) (\S+ )?(install|uninstall|update|remove|sync)\b"
)


def prepare(
    run: Run, words: Sequence[str], warn: Warn, *, as_is: bool
) -> tuple[list[str], dict[str, str]]:
    """Return the command line and its environment, whose PWD is the folder to start in."""
    settings, spec = Config(read_frozen(run.config, whole=True)).settings, run.spec()
    spec = clones.usable(spec)
    if run.code.is_symlink() and not run.tree_built.exists():
        with suppress(PermissionError):  # another user's trial uses its sweep's tree
            workdir.build_tree(run)
    folder = run.tree_root().path
    if spec.clone:
        settings = _with_usable_packages(spec.clone, settings, words, warn, as_is)
    interpreter = kept_interpreter(spec, settings, folder, warn)
    spec = replace(spec, python=interpreter.for_ranks, clone=interpreter.clone)
    _check_release(run, warn, as_is or spec.allow_changed_release)
    warn_of_broken_links(run.tree_root(), read_release(run).symlinks, warn)
    inherited = _set_up(settings, folder, callers_own(os.environ))
    mismatches.installed(run, spec, inherited, warn, records=False)

    own = {"PWD": str(folder), variables.GUEST: str(run.release_root().path.parent / ".scratch")}
    environment = environments.run_environment(run, spec, inherited, _data_path(spec), own=own)
    environment = environments.with_python_first(spec, environment)
    program, *arguments = words
    command = [spec.python if program in ("python", "python3") else program, *arguments]
    for word in arguments:
        if word.endswith(".py") and os.path.isfile(word) and not (folder / word).exists():
            warn(f"the release has no {word}. For today's, write {os.path.abspath(word)}.")
    files = [
        Path(word).parent for word in arguments if os.path.isabs(word) and os.path.isfile(word)
    ]
    command, environment = environments.contained(
        run, spec, command, environment, inherited, *files
    )
    return command, environment | {"PWD": str(folder)}


def _with_usable_packages(
    clone: Clone, settings: Settings, words: Sequence[str], warn: Warn, as_is: bool
) -> Settings:
    """Rebuild damaged frozen packages if possible. If not, refuse, or with `as_is` go on."""
    if _INSTALLS.search(" ".join(words)):
        raise Refusal("That would change the frozen packages, which other runs may share.")
    if (damage := clones.damage(clone)) is None:
        return settings
    problem, changes = str(damage), damage.files
    if damage.is_repairable:
        warn(f"{problem} They are made again from {clone.prefix}.")
        clones.provide(clone, warn, anew=True)
        return settings
    instead = "them as they are" if changes else f"what {clone.prefix} holds now"
    if not as_is:
        raise Refusal(problem, f"To use {instead}, add --as-is before the --.")
    warn(problem)
    return replace(settings, env=replace(settings.env, freeze_packages=bool(changes)))


def _check_release(run: Run, warn: Warn, may_differ: bool) -> None:
    try:
        preflight.check_release(run)
    except Refusal as refusal:
        problem = str(refusal).partition("\n")[0]
        if not may_differ:
            raise Refusal(problem, "Restore the files, or add --as-is before the --.") from refusal
        warn(problem)


def _data_path(spec: JobSpec) -> str | None:
    """Return the data set's path if it exists here, or else its source's. Nothing is staged."""
    path = spec.dataset_path
    return path if path and os.path.exists(path) else spec.dataset_source or path


def _set_up(settings: Settings, folder: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """Run env.before_train_commands, and return the environment that they leave."""
    if not as_list(settings.env.before_train_commands):
        return dict(inherited)
    with tempfile.TemporaryDirectory() as scratch:
        # From a file, since the script tells its own commands from a sourced file's by their depth.
        script, listing = Path(scratch, "set_up.sh"), Path(scratch, "environment")
        lines = [
            f"exec >&2; snaplaunch_run={shlex.quote(str(folder))}",
            set_up_script(settings),
            f"/usr/bin/env -0 >{shlex.quote(str(listing))}",
        ]
        script.write_bytes(os.fsencode("\n".join(lines)))
        done = subprocess.run(
            ["bash", script], env=inherited, stdin=subprocess.DEVNULL, check=False
        )
        environment = environment_in(listing.read_bytes()) if listing.exists() else {}
    if not environment:
        raise Refusal(
            f"The run's env.before_train_commands exited with {done.returncode} on this machine.",
            "If they need a compute node, put srun --pty before this command.",
        )
    return environment
