"""`snaplaunch cancel`."""

from argparse import ArgumentParser, Namespace

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.wording import count, say, say_warning
from snaplaunch.manage.cancel import cancel_runs
from snaplaunch.runs import catalog
from snaplaunch.runs.state import LIVE, State


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    text = "do not wait for a save, and free a run whose state is unknown"
    parser.add_argument("--force", action="store_true", help=text)


def run(arguments: Namespace) -> int:
    runs = [
        member
        for entry in ChosenRuns(arguments).named("cancel")
        for member in catalog.runs_in(entry)
    ]
    result = cancel_runs(runs, arguments.force)
    for warning in result.warnings[:5]:
        say_warning(warning)
    for status in result.stopped:
        saved = (
            f"; step {status.last.saved_step} is saved"
            if status.last and status.last.saved_step
            else ""
        )
        if status.last and status.history.current_attempts and status.last.unsaved:
            saved = f". {status.last.unsaved}"
        say(f"{status.identity.name}: {status.state}{saved}")
    if result.follow_ups:
        say(f"Cancelled {count(result.follow_ups, 'follow-up')} too.")
    if result.strays:
        say(f"Cancelled {count(result.strays, 'job')} that an earlier command had left behind.")
    elif not result.stopped:
        say("It was neither running nor queued.")
    states = {status.state for status in result.stopped}
    if State.QUEUED in states:
        say("It is still queued. Fix the cause above, and cancel again.")
    elif states & set(LIVE):
        say(
            "It was asked to stop, but has not been seen to. To end it without a save, add --force."
        )
    return 1 if states & set(LIVE) else 0
