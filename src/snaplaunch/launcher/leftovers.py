"""Clear up after earlier commands that were cut short: their hidden files, and their jobs."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from snaplaunch.common.records import abandoned_in, discard
from snaplaunch.common.wording import count
from snaplaunch.launcher.plan import Plan
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.state import status_of
from snaplaunch.slurm import unsettled
from snaplaunch.slurm.observer import Observer


def remove_files(plan: Plan) -> None:
    root = plan.root
    folders = [root.path.parent, root.trials, root.arrays]
    for run in dict.fromkeys([root, *(each.run for each in plan.runs)]):
        folders += [run.path, run.meta, run.claims, *run.meta.glob("attempts/*")]
    for leftover in (each for folder in folders for each in abandoned_in(folder)):
        for run in catalog.runs_in(Run(leftover)):
            remove_if_empty(run.output.resolve())  # it may be on other storage
        discard(leftover)


def settle_jobs(plan: Plan) -> Iterator[str]:
    """Cancel the strays of the plan's folder and release its held jobs. Yield what was done."""
    observer = Observer()
    known = [status_of(run, observer) for run in catalog.runs_in(plan.root)]
    if strays := unsettled.stray_jobs(plan.root, known, observer, on_slurm=plan.on_slurm):
        unsettled.cancel(strays)
        yield f"Cancelled {count(len(strays), 'job')} that an earlier command had left behind."
    if plan.held_jobs:
        unsettled.release(plan.held_jobs)
        yield f"Released {count(len(plan.held_jobs), 'held job')}."


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
