"""`snaplaunch delete`."""

from argparse import ArgumentParser, Namespace

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.errors import Refusal
from snaplaunch.common.terminal import agrees, is_interactive
from snaplaunch.common.wording import count, say
from snaplaunch.manage import deleting
from snaplaunch.report.tables import table


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    ChosenRuns.add_state_argument(parser)
    parser.add_argument("--yes", action="store_true", help="move them without asking")


def run(arguments: Namespace) -> int:
    chosen = ChosenRuns(arguments)
    if not arguments.state:
        chosen.named("delete")
    statuses = [s for s in chosen.statuses() if s.state in (arguments.state or [s.state])]
    if not statuses:
        say("No run matches.")
        return 0
    entries = deleting.as_entries([status.run for status in statuses])
    deleting.check(entries, chosen.experiments_dir)
    say(*table([{"RUN": status.identity.name, "STATE": status.state} for status in statuses]))
    runs = count(len(statuses), "run")
    if not arguments.yes:
        if not (is_interactive() and agrees(f"Move {runs} to the trash?")):
            raise Refusal(f"Nothing was moved. To move {runs} to the trash, add --yes.")
        deleting.check(entries, chosen.experiments_dir)  # the question may have taken long
    places = {path.parent for path in deleting.delete(entries)}
    say(f"Moved {runs} to {', '.join(sorted(map(str, places)))}.")
    say("To free the space: snaplaunch gc")
    return 0
