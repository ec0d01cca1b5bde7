"""`snaplaunch --on NAME fetch`."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import say, size
from snaplaunch.remote import fetching
from snaplaunch.remote.channel import Channel
from snaplaunch.remote.connection import Connection
from snaplaunch.report.lookup import Lookup


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "snaplaunch --on NAME fetch [--weights] [--experiments-dir DIR] RUN ..."
    ChosenRuns.add_arguments(parser)
    text = "also its weights, or its newest checkpoint"
    parser.add_argument("--weights", action="store_true", help=text)
    parser.add_argument("--serve", action="store_true", help=SUPPRESS)  # the cluster's end


def run(arguments: Namespace) -> int:
    if not arguments.serve:
        raise Refusal("Say where to fetch from, as in: snaplaunch --on NAME fetch RUN")
    with suppress(EOFError):  # the other end has said why
        fetching.serve(ChosenRuns(arguments), arguments.weights, Channel.to_caller())
        return 0
    return 1


def from_remote(connection: Connection, words: Sequence[str]) -> int:
    add_arguments(parser := ArgumentParser("snaplaunch fetch"))
    parser.parse_intermixed_args(words)  # so that --help and mistakes need no connection
    home = Lookup([], None).experiments_dir
    with connection.channel(["fetch", "--serve", *words]) as channel:
        copies, total = fetching.fetch(connection.remote.name, home, channel)
    say(*(str(copy.path) for copy in copies), f"Fetched {size(total)} that had changed.")
    return 0
