"""`snaplaunch logs`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import replace

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.wording import for_reader, say
from snaplaunch.config.masking import callers_secrets
from snaplaunch.manage.logs import read_logs, without_secrets
from snaplaunch.report.loaded import load_one
from snaplaunch.runs.state import LIVE


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")


def run(arguments: Namespace) -> int:
    chosen = ChosenRuns(arguments)
    if chosen.references:
        (shown,) = chosen.single_runs("show", most=1)
    else:
        readable = [
            status for status in chosen.some_statuses() if not status.problem
        ] or chosen.statuses()
        shown = max(readable, key=lambda status: [s.time for s in status.history.submissions[-1:]])
    if not shown.run.logs():
        yet = " yet" if shown.state in LIVE else ""
        say(f"{shown.identity.name} is {shown.state}, and has no log{yet}.", to_stderr=True)
    mask = replace(load_one(shown).mask | callers_secrets(), spared=str(shown.run.path))
    for block in without_secrets(read_logs(shown.run, arguments.follow), mask):
        sys.stdout.buffer.write(os.fsencode(for_reader(os.fsdecode(block))))
        sys.stdout.buffer.flush()
    return 0
