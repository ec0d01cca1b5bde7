"""`snaplaunch gc`."""

import os
from argparse import ArgumentParser, Namespace

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.errors import Refusal
from snaplaunch.common.terminal import agrees, is_interactive
from snaplaunch.common.wording import say, size, some
from snaplaunch.manage import garbage
from snaplaunch.report.tables import table


def add_arguments(parser: ArgumentParser) -> None:
    ChosenRuns.add_arguments(parser)
    parser.add_argument("--yes", action="store_true", help="delete without asking")


def run(arguments: Namespace) -> int:
    chosen = ChosenRuns(arguments)
    home, named = chosen.experiments_dir, chosen.entries() if chosen.references else []
    sizes = {item: item.size for item in garbage.find(home, named)}
    if not sizes:
        say("There is nothing to clean up.")
        return 0
    rows = [
        {"SIZE": size(amount), "WHAT": item.kind, "WHERE": os.path.relpath(item.place, home)}
        for item, amount in sizes.items()
    ]
    say(f"In {home}:", *table(rows))
    if kept := [os.path.relpath(path, home) for item in sizes for path in item.kept]:
        say(f"These files stay, since no run has written them: {some(kept)}.")
    total = size(sum(sizes.values()))
    if not (arguments.yes or (is_interactive() and agrees(f"Delete these {total}?"))):
        say(f"Nothing was deleted. To free these {total}, add --yes.")
        return 0
    freed, status = 0, 0
    for item in garbage.find(home, named):  # search again: the prompt may have taken long
        try:
            if item in sizes:
                garbage.remove(item)
                freed += sizes[item]
        except (Refusal, OSError) as error:
            say(f"Kept the {item.kind} in {item.place}. {error}", to_stderr=True)
            status = 1
    say(f"Freed {size(freed)}.")
    return status
