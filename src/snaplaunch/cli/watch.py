"""The commands about runs that exist. Those that need Hydra or plotly import it themselves."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from snaplaunch.cli.chosen import ChosenRuns
from snaplaunch.common.wording import count, say
from snaplaunch.launcher.cancel import cancel_runs
from snaplaunch.report import listing
from snaplaunch.report.logs import story
from snaplaunch.report.next_steps import next_steps
from snaplaunch.runs import catalog
from snaplaunch.runs.state import LIVE


def status(arguments: Namespace) -> int:
    chosen = ChosenRuns(arguments)
    statuses = chosen.statuses()
    if arguments.json:
        print(json.dumps([listing.as_json(each) for each in statuses], indent=2))
    elif not statuses:
        say(f"There are no runs in {chosen.experiments_dir}.")
    elif chosen.references and chosen.entries() == [statuses[0].run]:
        say(*listing.detail(statuses[0], chosen.observer))
    else:
        say(*listing.overview(statuses, chosen.observer))
        say(*next_steps(statuses, chosen.observer, named=bool(chosen.references)))
    return 0


def logs(arguments: Namespace) -> int:
    chosen = ChosenRuns(arguments)
    if chosen.references:
        (shown,) = chosen.single_runs("show", most=1)
    else:
        readable = [
            each for each in chosen.some_statuses() if not each.problem
        ] or chosen.statuses()
        shown = max(readable, key=lambda each: [s.time for s in each.history.submissions[-1:]])
    if not shown.run.logs():
        say(f"{shown.identity.name} is {shown.state}, and has no log yet.", to_stderr=True)
    for block in story(shown.run, arguments.follow):
        sys.stdout.buffer.write(block)
        sys.stdout.buffer.flush()
    return 0


def cancel(arguments: Namespace) -> int:
    runs = [
        run for entry in ChosenRuns(arguments).named("cancel") for run in catalog.runs_in(entry)
    ]
    result = cancel_runs(runs, arguments.force)
    say(*(f"warning: {each}" for each in result.warnings[:5]), to_stderr=True)
    for each in result.stopped:
        saved = (
            f"; step {each.last.saved_step} is saved" if each.last and each.last.saved_step else ""
        )
        say(f"{each.identity.name}: {each.state}{saved}")
    if result.strays:
        say(f"Cancelled {count(result.strays, 'job')} that an earlier command had left behind.")
    elif not result.stopped:
        say("It was neither running nor queued.")
    states = {each.state for each in result.stopped}
    if "queued" in states:
        say("It is still queued. Mend the cause above, and cancel again.")
    elif states & set(LIVE):
        say(
            "It was asked to stop, but has not been seen to. To end it without a save, add --force."
        )
    return 1 if states & set(LIVE) else 0


def verify(arguments: Namespace) -> int:
    from snaplaunch.report import verification

    findings = {run: verification.verify(run) for run in ChosenRuns(arguments).named("verify")}
    for run, found in findings.items():
        say(f"{run.path.name}:", *(f"  {line}" for line in found.lines))
    return 0 if all(found.intact for found in findings.values()) else 1


def diff(arguments: Namespace) -> int:
    from snaplaunch.report.diff import Side, diff

    first, *others = ChosenRuns(arguments).single_runs("diff", most=2)
    side = Side.of_run(first)
    say(*diff(side, Side.of_run(others[0]) if others else side.checkout(first.run)))
    return 0


def compare(arguments: Namespace) -> int:
    from snaplaunch.report import ranking

    ranked = ranking.rank(ChosenRuns(arguments).some_statuses(), arguments.metric, arguments.mode)
    if arguments.json:
        print(json.dumps(ranking.as_json(ranked), indent=2))
    elif arguments.csv:
        sys.stdout.write(ranking.as_csv(ranked))
    else:
        say(*ranking.as_table(ranked))
    return 0


def report(arguments: Namespace) -> int:
    from snaplaunch.report import page, ranking

    chosen = ChosenRuns(arguments)
    ranked = ranking.rank(chosen.some_statuses(), arguments.metric, arguments.mode)
    entries = chosen.entries()
    home = entries[0].release_root().path.parent
    title = entries[0].path.name if len(entries) == 1 else f"Runs in {home.parent.name}/{home.name}"
    path = Path(arguments.output).expanduser() if arguments.output else home / "report.html"
    page.write_page(ranked, title, path)
    say(str(path))
    return 0
