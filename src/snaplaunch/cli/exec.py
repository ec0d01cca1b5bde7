"""`snaplaunch exec`."""

import os
import signal
from argparse import ArgumentParser, Namespace

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import say, say_warning
from snaplaunch.manage import executing
from snaplaunch.runs import advice


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "snaplaunch exec [--experiments-dir DIR] [--as-is] RUN -- COMMAND [ARGS ...]"
    ChosenRuns.add_arguments(parser)
    text = "although its code or frozen packages are not as they were launched"
    parser.add_argument("--as-is", action="store_true", help=text)


def run(arguments: Namespace) -> int:
    if not arguments.words:
        raise Refusal("Give the command after --, as in: snaplaunch exec RUN -- python sample.py")
    (status,) = ChosenRuns(arguments).single_runs("work in", most=1)
    command, environment = executing.prepare(
        advice.check_is_here(status.run), arguments.words, say_warning, as_is=arguments.as_is
    )
    os.chdir(environment["PWD"])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        say(f"Cannot run {command[0]} in {environment['PWD']}: {error.strerror}.", to_stderr=True)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does
