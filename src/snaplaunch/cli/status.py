"""`snaplaunch status`."""

import json
import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import nullcontext
from datetime import datetime

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import say
from snaplaunch.config.masking import masked
from snaplaunch.report import listing
from snaplaunch.report.live import Screen
from snaplaunch.report.next_steps import next_steps
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.state import State, Status
from snaplaunch.slurm.observer import Observer
from snaplaunch.slurm.watch import steady_polls

_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    ChosenRuns.add_state_argument(parser)
    text = "only runs that were launched or resumed since then, such as 12h, 3d or 2026-12-01"
    parser.add_argument("--since", type=_moment, metavar="WHEN", help=text)
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    until = parser.add_mutually_exclusive_group()
    text = "show a live table, until the runs have ended"
    until.add_argument("--watch", action="store_true", help=text)
    text = "first wait until the runs have ended; exit with 0 if all finished or were pruned"
    until.add_argument("--wait", action="store_true", help=text)


def _moment(text: str) -> float:
    if ago := re.fullmatch(r"(\d+\.?\d*) ?([mhdw])", text):
        return time.time() - float(ago[1]) * _SECONDS[ago[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise ArgumentTypeError("write it as 30m, 12h, 3d, 2w or 2026-12-01") from None


def run(arguments: Namespace) -> int:
    chosen = ChosenRuns(arguments)
    if not (arguments.watch or arguments.wait):
        _print(chosen, arguments)
        return 0
    if arguments.watch and arguments.json:
        raise Refusal("--watch draws a table. For JSON when the runs have ended, use --wait.")
    ended = _follow(chosen, arguments)
    if arguments.wait:
        _print(ChosenRuns(arguments), arguments)
    else:
        say(*next_steps(ended, Observer(), named=bool(chosen.references)))
    is_good = (s.state in (State.FINISHED, State.PRUNED) or s.identity.refusal for s in ended)
    return 0 if all(is_good) else 1


def _follow(chosen: ChosenRuns, arguments: Namespace) -> list[Status]:
    """Return the statuses once all have ended. With no names, that is of those that were live."""
    # Names are looked up once, since one may come to match more runs.
    named = list(map(advice.check_is_here, chosen.entries())) if chosen.references else None
    first = _selected(chosen.some_statuses(), arguments)
    followed = {status.run for status in first if named or status.is_live}
    followed = followed or {status.run for status in first}
    passed_over = {run for entry in chosen.entries() for run in catalog.runs_in(entry)} - followed
    if not followed:
        raise Refusal("No run matches.")

    def runs() -> list[Run]:
        found = (run for entry in named or chosen.entries() for run in catalog.runs_in(entry))
        return [run for run in dict.fromkeys(found) if run not in passed_over]

    with Screen().opened() if arguments.watch else nullcontext() as screen:
        for poll in steady_polls(runs):
            if screen and poll.statuses:
                screen.show(list(map(masked, poll.statuses)), poll.observer)
            if poll.all_ended:
                break
    return poll.statuses


def _selected(found: list[Status], arguments: Namespace) -> list[Status]:
    return [
        status
        for status in found
        if status.state in (arguments.state or list(State))
        and (status.problem or status.history.submission.time >= (arguments.since or 0))
    ]


def _print(chosen: ChosenRuns, arguments: Namespace) -> None:
    found = chosen.statuses()
    statuses = _selected(found, arguments)
    if arguments.json:
        print(
            json.dumps([listing.as_json(status, chosen.observer) for status in statuses], indent=2)
        )
    elif not statuses:
        say("No run matches." if found else chosen.no_runs())
    elif chosen.references and chosen.entries() == [statuses[0].run]:
        say(*listing.detail(statuses[0], chosen.observer))
    else:
        say(*listing.overview(statuses, found, chosen.observer))
        say(*next_steps(statuses, chosen.observer, named=bool(chosen.references)))
