"""`snaplaunch report`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.cli.compare import add_ranking_arguments, ranked_as_asked
from snaplaunch.common.wording import say
from snaplaunch.report.page import html


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    add_ranking_arguments(parser)
    text = "default: report.html in experiments_dir"
    parser.add_argument("-o", "--output", metavar="FILE", help=text)


def run(arguments: Namespace) -> int:
    chosen = ChosenRuns(arguments)
    ranking, groups = ranked_as_asked(chosen, arguments)
    entries = chosen.entries()
    home = entries[0].release_root().path.parent
    title = entries[0].path.name if len(entries) == 1 else f"Runs in {home.parent.name}/{home.name}"
    path = Path(arguments.output).expanduser() if arguments.output else html.default_path(home)
    html.write_page(ranking, groups, title, path)
    say(str(path))
    return 0
