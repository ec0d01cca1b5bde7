"""`snaplaunch verify`."""

from argparse import ArgumentParser, Namespace

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.wording import say
from snaplaunch.manage import verification


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)


def run(arguments: Namespace) -> int:
    findings = {
        entry: verification.verify(entry) for entry in ChosenRuns(arguments).named("verify")
    }
    for entry, found in findings.items():
        say(f"{entry.path.name}:", *(f"  {line}" for line in found.lines))
    return 0 if all(found.intact for found in findings.values()) else 1
