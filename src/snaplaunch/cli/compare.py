"""`snaplaunch compare`."""

import json
import sys
from argparse import ArgumentParser, Namespace

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.wording import say
from snaplaunch.report import ranking


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    add_ranking_arguments(parser)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print a JSON list")
    formats.add_argument("--csv", action="store_true", help="print CSV")


def run(arguments: Namespace) -> int:
    ranked = ranking.rank(ChosenRuns(arguments).some_statuses(), arguments.metric, arguments.mode)
    if arguments.json:
        print(json.dumps(ranking.as_json(ranked), indent=2))
    elif arguments.csv:
        sys.stdout.write(ranking.as_csv(ranked))
    else:
        say(*ranking.as_table(ranked))
    return 0


def add_ranking_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--metric", help="what to rank by (default: training.monitor)")
    parser.add_argument("--mode", choices=["min", "max"], help="which end is best")
