"""The arguments that name runs."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from snaplaunch.report.lookup import Lookup
from snaplaunch.runs.state import State


class ChosenRuns(Lookup):
    def __init__(self, arguments: Namespace) -> None:
        super().__init__(arguments.runs, arguments.experiments_dir)

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        text = "a name or its start, a glob, a path or a job id; env=NAME says where to look"
        parser.add_argument("runs", nargs="*", metavar="RUN", help=text)
        parser.add_argument("--experiments-dir", metavar="DIR", help="where the runs are")

    @staticmethod
    def add_state_argument(parser: ArgumentParser) -> None:
        text = "only runs in these states, such as failed,interrupted"
        parser.add_argument("--state", type=_states, action="extend", default=[], help=text)


def _states(text: str) -> list[State]:
    try:
        return [State(word.strip().lower()) for word in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"the states are {', '.join(State)}") from None
