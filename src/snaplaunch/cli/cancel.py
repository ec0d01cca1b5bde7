"""`snaplaunch cancel`."""

from argparse import ArgumentParser, Namespace

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.wording import count, say
from snaplaunch.manage.cancel import cancel_runs
from snaplaunch.runs import catalog
from snaplaunch.runs.state import LIVE, State


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    text = "do not wait for a save, and free a run whose state is unknown"
    parser.add_argument("--force", action="store_true", help=text)


def run(arguments: Namespace) -> int:
    runs = [
        each for entry in ChosenRuns(arguments).named("cancel") for each in catalog.runs_in(entry)
    ]
    result = cancel_runs(runs, arguments.force)
    say(*(f"warning: {each}" for each in result.warnings[:5]), to_stderr=True)
    for each in result.stopped:
        saved = (
            f"; step {each.last.saved_step} is saved" if each.last and each.last.saved_step else ""
        )
        if each.last and each.history.current_attempts and each.last.unsaved:
            saved = f". {each.last.unsaved}"
        say(f"{each.identity.name}: {each.state}{saved}")
    if result.follow_ups:
        say(f"Cancelled {count(result.follow_ups, 'follow-up')} too.")
    if result.strays:
        say(f"Cancelled {count(result.strays, 'job')} that an earlier command had left behind.")
    elif not result.stopped:
        say("It was neither running nor queued.")
    states = {each.state for each in result.stopped}
    if State.QUEUED in states:
        say("It is still queued. Mend the cause above, and cancel again.")
    elif states & set(LIVE):
        say(
            "It was asked to stop, but has not been seen to. To end it without a save, add --force."
        )
    return 1 if states & set(LIVE) else 0
