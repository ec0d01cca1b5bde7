"""`snaplaunch status`."""

import json
import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import datetime

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.wording import say
from snaplaunch.report import listing
from snaplaunch.report.next_steps import next_steps
from snaplaunch.runs.state import State

_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    ChosenRuns.add_state_argument(parser)
    text = "only runs that were launched or resumed since then, such as 12h, 3d or 2026-12-01"
    parser.add_argument("--since", type=_moment, metavar="WHEN", help=text)
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def _moment(text: str) -> float:
    if ago := re.fullmatch(r"(\d+\.?\d*) ?([mhdw])", text):
        return time.time() - float(ago[1]) * _SECONDS[ago[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise ArgumentTypeError("write it as 30m, 12h, 3d, 2w or 2026-12-01") from None


def run(arguments: Namespace) -> int:
    chosen = ChosenRuns(arguments)
    found = chosen.statuses()
    statuses = [
        status
        for status in found
        if status.state in (arguments.state or list(State))
        and (status.problem or status.history.submission.time >= (arguments.since or 0))
    ]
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
    return 0
