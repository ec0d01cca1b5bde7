"""Get rid of runs: real ones go to the trash, from where `gc` deletes them, and drafts at once."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import this_process
from snaplaunch.common.records import abandoned_in, discard, remove_if_empty
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.lock import Lock
from snaplaunch.runs.state import State, status_of
from snaplaunch.slurm.observer import Observer, lock_run

LOCK_TIMEOUT = 5  # seconds to wait for a runner that has ended to release its lock


def place_in(trash: Path, entry: Run) -> Path:
    return trash / f"{entry.path.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def check_ended(entry: Run, other_way: str) -> None:
    """Refuse a run, or a sweep with a trial, that is live. `other_way` leads up to the advice."""
    observer = Observer()
    for status in (status_of(run, observer) for run in catalog.runs_in(entry)):
        if status.is_live:
            cancel = "cancel --force" if status.state == State.UNKNOWN else "cancel"
            raise Refusal(
                f"{status.run.path} is {status.whereabouts}.",
                f"{other_way} stop it: {advice.command(cancel, entry)}",
            )


def move(entry: Run, target: Path, check: Callable[[], None]) -> None:
    """Rename a run under its locks. `check` may still refuse, once nothing can start it."""
    with ExitStack() as held:
        locks = [
            held.enter_context(lock_run(run, this_process(), LOCK_TIMEOUT))
            for run in catalog.runs_in(entry)
        ]
        check()
        target.parent.mkdir(parents=True, exist_ok=True)
        entry.path.rename(target)
    for lock in locks:
        Lock(target / lock.token.relative_to(entry.path)).release()


def remove_abandoned(folders: Iterable[Path]) -> None:
    """Remove the hidden drafts that commands left in these folders when they were cut short."""
    for leftover in [path for folder in folders for path in abandoned_in(folder)]:
        for run in catalog.runs_in(Run(leftover)):
            remove_if_empty(run.output.resolve())  # it may be on other storage
        discard(leftover)
