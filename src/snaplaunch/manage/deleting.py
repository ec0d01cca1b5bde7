"""`snaplaunch delete`: move runs to the trash, unless they are live or a live run needs them."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole
from snaplaunch.launcher import trash
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.follow_ups import parent_of
from snaplaunch.runs.spec import JobSpec
from snaplaunch.runs.state import status_of
from snaplaunch.slurm.observer import Observer


def as_entries(runs: Sequence[Run]) -> list[Run]:
    """Return the runs, with a sweep in place of its trials if all of them are there."""
    chosen = dict.fromkeys(Run(run.path.resolve()) for run in runs)
    sweeps = filter(None, set(map(_sweep_of, chosen)))
    whole = [sweep for sweep in sweeps if {*sweep.trial_runs()} <= chosen.keys()]
    return [*whole, *(run for run in chosen if _sweep_of(run) not in whole)]


def _sweep_of(run: Run) -> Run | None:
    sweep = run.sweep
    return sweep if run.path.parent == sweep.trials and sweep.may_exist() else None


def check(entries: Sequence[Run], experiments_dir: Path) -> None:
    observer = Observer()
    for entry in entries:
        _check_ended(entry)
    homes = {experiments_dir, *((_sweep_of(entry) or entry).path.parent for entry in entries)}
    others = (
        run for home in homes for top in catalog.entries(home) for run in catalog.runs_in(top)
    )
    for user in (run for run in others if status_of(run, observer).is_live):
        needed = list(_needed_by(user))
        for entry in entries:
            own = re.compile(re.escape(str(entry.path)) + r"(?![\w.-])")
            if any(map(own.search, needed)):
                raise Refusal(
                    f"{entry.path.name} is needed by {user.path.name}, which has not ended.",
                    f"Nothing was moved. Wait, or stop that: {advice.command('cancel', user)}",
                )


def _check_ended(entry: Run) -> None:
    trash.check_ended(entry, "Nothing was moved. First")


def _needed_by(run: Run) -> Iterator[str]:
    """Yield the texts in which a run names what it will read."""
    if parent := parent_of(run):
        yield str(parent.path)
    if spec := read_if_whole(run.spec_file, JobSpec):
        yield from (*spec.arguments, *spec.variables.values(), str(spec.dataset_source))
        yield str(spec.dataset_path)
    for config in (path for path in (run.config, run.app_config) if path.exists()):
        yield re.sub(
            r"(?m)^init_from:.*(\n .*)*", "", os.fsdecode(config.read_bytes())
        )  # it has a copy


def delete(entries: Sequence[Run]) -> Iterator[Path]:
    """Move each, and yield where it now is. Trials keep a folder that links to their sweep."""
    stand_ins: dict[Run, Run] = {}
    for entry in entries:
        sweep = _sweep_of(entry)
        target = trash.place_in((sweep or entry).path.parent / ".trash", sweep or entry)
        if sweep:
            if sweep not in stand_ins:
                stand_ins[sweep] = _with_records_of(sweep, Run(target))
            target = stand_ins[sweep].trials / entry.path.name
        trash.move(entry, target, partial(_check_ended, entry))
        yield target


def _with_records_of(sweep: Run, stand_in: Run) -> Run:
    stand_in.meta.mkdir(parents=True)
    for record in sweep.meta.iterdir():
        (stand_in.meta / record.name).symlink_to(os.path.relpath(record, stand_in.meta))
    return stand_in
