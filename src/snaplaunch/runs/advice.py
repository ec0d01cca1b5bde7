"""The commands that messages advise, spelt so that they work where they are read."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole
from snaplaunch.runs import variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Identity
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec

_SCRIPT_STARTS_OVER = (
    "The script will run again from its top, and must find its own checkpoint. "
    "With script_adapter=loop, its training loop is saved and resumed for it."
)


def script_starts_over(spec: JobSpec | None) -> str:
    """Return the warning for a script that has saved nothing of ours, unless its loop will be."""
    adapter = spec and spec.script.adapter
    return "" if adapter and adapter.follows_loops else _SCRIPT_STARTS_OVER


def resume(run: Run) -> str:
    reference = _reference(run)
    if not re.fullmatch(r"[\w./-]+", reference, re.ASCII):  # Hydra needs quotes of its own
        reference = '"{}"'.format(reference.replace('"', '\\"'))
    return shlex.join(["snaplaunch", "launch", f"resume={reference}"])


def command(name: str, run: Run) -> str:
    """Return the command line for a run. `name` may have flags, as in `cancel --force`."""
    return f"snaplaunch {name} {shlex.quote(_reference(run))}"


def fork(run: Run) -> str:
    return f"To go on from its checkpoint with other code or settings: {command('fork', run)}"


def if_not_ours(run: Run) -> str:
    """Return advice for a copy, or a run that this user may not write to, else an empty string."""
    if remote := _fetched_from(run):
        return f"It is a copy. See how the run stands with: {_on(remote, 'status', run)}"
    if os.access(run.meta, os.W_OK | os.X_OK):
        return ""
    return f"You may not write to it. Go on from its checkpoint with: {command('fork', run)}"


def check_is_here(run: Run) -> Run:
    """Return the run. Refuse a fetched copy, which has no code, and another cluster's job ids."""
    if remote := _fetched_from(run):
        raise Refusal(
            f"{run.path.name} is only a copy of the records of a run on {remote}.",
            f"Put `--on {remote}` before the command, as in: {_on(remote, 'status', run)}",
        )
    return run


def _fetched_from(run: Run) -> str | None:
    identity = read_if_whole(run.identity_file, Identity)
    return identity.fetched.remote if identity and identity.fetched else None


def _on(remote: str, name: str, copy: Run) -> str:
    root = copy.release_root()
    there = [root.path.name.removesuffix(f"@{remote}"), *([copy.path.name] if copy != root else [])]
    return f"snaplaunch --on {remote} {name} {shlex.quote('/'.join(there))}"


def after_damage(run: Run) -> str:
    """Return advice for a run that has lost a record which nothing can rebuild."""
    if run.code.is_symlink():
        return (
            "Move this trial out of its sweep, and repeat the sweep's command with resume=latest."
        )
    has_saved = Output(run.output).checkpoint_steps()
    keep = f" Add init_from={_reference(run)} to go on from its checkpoint." if has_saved else ""
    return (
        "Restore the file, or repeat the launch with overwrite=true and no resume, "
        f"which keeps this folder in .trash/.{keep}"
    )


def _reference(run: Run) -> str:
    """Return the run's name if it is in ./experiments, else its path."""
    if os.environ.get(variables.PROFILE):  # names are then looked for somewhere else
        return str(run.path)
    with suppress(OSError):
        usual = Path(os.path.realpath("experiments"))
        if run.path.parent == usual and not run.path.name.startswith("-"):
            return run.path.name
        if run.path.parent.name == "trials" and run.path.parents[2] == usual:
            return f"{run.path.parents[1].name}/{run.path.name}"
    return str(run.path)
