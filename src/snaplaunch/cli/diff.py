"""`snaplaunch diff`."""

from argparse import ArgumentParser, Namespace

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.wording import say
from snaplaunch.manage.diff import Side, diff
from snaplaunch.runs import advice


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)


def run(arguments: Namespace) -> int:
    first, *others = ChosenRuns(arguments).single_runs("diff", most=2)
    for status in (first, *others):
        advice.check_is_here(status.run)
    side = Side.of_run(first)
    say(*diff(side, Side.of_run(others[0]) if others else side.checkout(first.run)))
    return 0
