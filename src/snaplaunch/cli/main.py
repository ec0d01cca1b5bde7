"""The `snaplaunch` command."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from snaplaunch import __version__
from snaplaunch.common.errors import Refusal
from snaplaunch.common.terminal import decoupled
from snaplaunch.common.wording import os_error, say

_RUN = "a name, a unique prefix, a path or a job id"
_COMMANDS = {
    "launch": "compose a config, freeze the code and train",
    "status": "show all runs, a sweep's trials, or one run's attempts",
    "logs": "print a run's logs, across links",
    "cancel": "save and stop runs or sweeps",
    "verify": "check a run's release, checkpoints and packages",
    "diff": "show how two runs, or a run and the checkout, differ",
    "compare": "rank runs by a metric",
    "report": "write an HTML page about runs",
    "init": "write a minimal project here, overwriting nothing",
}


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"snaplaunch {command}", description=_COMMANDS[command], add_help=command != "launch"
    )
    add = parser.add_argument
    if command == "launch":
        add("overrides", nargs="*")
        add("-h", "--help", action="store_true")
        add("-m", "--multirun", action="store_true")
        add("-c", "--cfg", choices=["job"])
        add("--resolve", action="store_true")
    elif command != "init":
        add(
            "runs",
            nargs="*",
            metavar="RUN",
            help=f"{_RUN}; overrides such as env=NAME say where runs are",
        )
        add("--experiments-dir", metavar="DIR", help="where the runs are")
    if command in ("status", "compare"):
        formats = parser.add_mutually_exclusive_group()
        formats.add_argument("--json", action="store_true", help="print a JSON list")
        if command == "compare":
            formats.add_argument("--csv", action="store_true", help="print CSV")
    if command in ("compare", "report"):
        add("--metric", help="what to rank by (default: training.monitor)")
        add("--mode", choices=["min", "max"], help="which end is best")
    if command == "report":
        add("-o", "--output", metavar="FILE", help="default: report.html in experiments_dir")
    if command == "logs":
        add("-f", "--follow", action="store_true", help="go on until the run ends")
    if command == "cancel":
        add(
            "--force",
            action="store_true",
            help="do not wait for a save, and free a run whose state is unknown",
        )
    return parser


def _command(argv: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(
        "snaplaunch",
        usage="snaplaunch COMMAND [ARGUMENTS]",
        description="commands:\n"
        + "\n".join(f"  {name:9}{text}" for name, text in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=_COMMANDS, help=argparse.SUPPRESS)
    return str(parser.parse_args(argv[:1] or ["--help"]).command)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    command = _command(argv)
    parser = _parser(command)
    arguments, unknown = parser.parse_known_intermixed_args(argv[1:])
    if unknown:
        hint = " Give key=value pairs, and a script's own options in script_args='...'."
        parser.error(f"there is no option {unknown[0]}.{hint if command == 'launch' else ''}")
    for number in (signal.SIGTERM, signal.SIGHUP):  # leave as an exception does, tidying up
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    if command not in ("launch", "cancel"):
        return _call(command, arguments)
    with decoupled() as arguments.terminal, suppress(KeyboardInterrupt):
        status = _call(command, arguments)
        if status < 128:  # all is done, so a pager may take its time
            arguments.terminal.drain(None)
        return status
    return 128 + signal.SIGINT


def _call(command: str, arguments: argparse.Namespace) -> int:
    try:
        module = import_module(
            f"snaplaunch.cli.{command if command in ('launch', 'init') else 'watch'}"
        )
        status: int = getattr(module, command)(arguments)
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
