"""The `snaplaunch` command."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from snaplaunch.cli import COMMANDS
from snaplaunch.common.detaching import Detachment
from snaplaunch.common.errors import Refusal
from snaplaunch.common.terminal import decoupled
from snaplaunch.common.version import __version__
from snaplaunch.common.wording import os_error, say

_LAUNCHING = ("launch", "rehearse", "fork")


def _parse(argv: list[str]) -> argparse.Namespace:
    """Parse the command line.

    Each command is a module with `add_arguments` and `run`, and only the chosen one is imported.
    """
    parser = argparse.ArgumentParser("snaplaunch")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--on", metavar="NAME", help="run the command on that remote")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text, description=text, add_help=name != "launch")
    at = 2 if argv[:1] == ["--on"] else 1 if "".join(argv[:1]).startswith("--on=") else 0
    first = parser.parse_args(argv[: at + 1] or ["--help"])
    if first.on is not None:
        on = import_module("snaplaunch.cli.on")
        return argparse.Namespace(command="--on", run=lambda _: on.run(first.on, argv[at:]))
    name = first.command

    module, parser = import_module(f"snaplaunch.cli.{name}"), commands.choices[name]
    module.add_arguments(parser)
    parser.set_defaults(command=name, run=module.run)
    end = argv.index("--") if "--" in argv and name in (*_LAUNCHING, "exec") else len(argv)
    arguments, unknown = parser.parse_known_intermixed_args(argv[1:end])
    arguments.typed, arguments.words = list(argv), list(argv[end + 1 :])
    if unknown:
        hint = ""
        if unknown[0].partition("=")[0] == "--on":
            hint = " Put it before the command."
        elif name in _LAUNCHING:
            hint = " Give key=value pairs, and a script's own options after --, or in script_args."
        parser.error(f"there is no option {unknown[0]}.{hint}")
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    # A short command would spend a sixth of its time in the collector, mostly as it exits.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    for number in (signal.SIGTERM, signal.SIGHUP):  # exit by an exception, so that clean-up runs
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    if arguments.command not in (*_LAUNCHING, "cancel"):
        return _call(arguments)
    # Before any thread starts.
    arguments.detachment = Detachment() if getattr(arguments, "detach", False) else None
    with decoupled() as arguments.terminal, suppress(KeyboardInterrupt):
        status = _call(arguments)
        if status < 128:  # the work is done, so wait for a pager without a timeout
            arguments.terminal.drain(None)
        return status
    return 128 + signal.SIGINT


def _call(arguments: argparse.Namespace) -> int:
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except Refusal as refusal:
        say(str(refusal), to_stderr=True)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `snaplaunch logs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except OSError as error:  # such as a name that is too long, or a disk that fails
        say(os_error(error), to_stderr=True)
        return 2
