"""The commands that messages advise, spelt so that they work where they are read."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from snaplaunch.runs.folder import Run


def resume(run: Run) -> str:
    reference = _reference(run)
    if not re.fullmatch(r"[\w./-]+", reference, re.ASCII):  # Hydra needs quotes of its own
        reference = '"{}"'.format(reference.replace('"', '\\"'))
    return shlex.join(["snaplaunch", "launch", f"resume={reference}"])


def command(name: str, run: Run) -> str:
    """`name` is a command with its flags, such as `cancel --force`."""
    return f"snaplaunch {name} {shlex.quote(_reference(run))}"


def _reference(run: Run) -> str:
    """Its name if it is in the usual place as seen from here, else its path."""
    with suppress(OSError):
        usual = Path(os.path.realpath("experiments"))
        if run.path.parent == usual and not run.path.name.startswith("-"):
            return run.path.name
        if run.path.parent.name == "trials" and run.path.parents[2] == usual:
            return f"{run.path.parents[1].name}/{run.path.name}"
    return str(run.path)
