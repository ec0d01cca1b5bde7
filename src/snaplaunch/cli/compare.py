"""`snaplaunch compare`."""

import json
import sys
from argparse import ArgumentParser, Namespace

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.wording import say, say_warning
from snaplaunch.report import comparison
from snaplaunch.report.groups import Group, grouped
from snaplaunch.report.loaded import load
from snaplaunch.report.ranking import Ranking, rank


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    add_ranking_arguments(parser)
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print a JSON list")
    formats.add_argument("--csv", action="store_true", help="print CSV")


def run(arguments: Namespace) -> int:
    ranking, groups = ranked_as_asked(ChosenRuns(arguments), arguments)
    records = (
        comparison.group_records(ranking, groups) if groups else comparison.run_records(ranking)
    )
    if arguments.json or arguments.csv:
        say(*ranking.notes, to_stderr=True)
    if arguments.json:
        print(json.dumps(records, indent=2))
    elif arguments.csv:
        sys.stdout.write(comparison.as_csv(records))
    else:
        say(*comparison.groups_table(ranking, groups) if groups else comparison.runs_table(ranking))
    return 0


def add_ranking_arguments(parser: ArgumentParser) -> None:
    text = "what to rank by (default: a validation metric); repeat it to show more"
    parser.add_argument("--metric", action="append", default=[], help=text)
    parser.add_argument("--mode", choices=["min", "max"], help="which end of the first is best")
    text = "take together the runs that differ only in this key, such as a seed; repeatable"
    parser.add_argument("--over", action="append", default=[], metavar="KEY", help=text)
    text = "with the metrics from before each run's init_from"
    parser.add_argument("--whole-history", action="store_true", help=text)


def ranked_as_asked(chosen: ChosenRuns, arguments: Namespace) -> tuple[Ranking, list[Group]]:
    """Rank the chosen runs as the options ask. The list of groups is empty without `--over`."""
    runs, over = load(chosen.some_statuses()), arguments.over
    thins = not (over and arguments.command == "report")  # a band needs every run's steps
    ranking = rank(
        runs, arguments.metric, arguments.mode, whole_history=arguments.whole_history, thins=thins
    )
    return ranking, grouped(ranking, over, say_warning) if over else []
