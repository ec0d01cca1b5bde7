"""`snaplaunch init`."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import say
from snaplaunch.release.own_code import PACKAGE, opened, own_files

_STARTER = PACKAGE / "tasks" / "starter"
_CHOICES = " model=starter dataset=starter training=starter"


def add_arguments(parser: ArgumentParser) -> None:
    """Add nothing: `init` takes no arguments."""


def run(arguments: Namespace) -> int:
    choices = ""
    for name, source in sorted(own_files(_STARTER, ".")):
        target = Path(name)
        if os.path.lexists(target):
            say(f"kept   {target}")
            choices = _CHOICES if target.name == "config.yaml" else choices
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as file:
                file.write(opened(source).read_bytes())
        except OSError as error:
            raise Refusal(f"Cannot write {target}: {error.strerror}.") from error
        say(f"wrote  {target}")
    say(f"Commit these files, then train with: snaplaunch launch{choices}")
    return 0
