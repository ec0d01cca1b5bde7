"""The files in a run's folder that someone else has put there, and that `gc` must leave."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from snaplaunch.checkpoints import removal
from snaplaunch.common.records import discard, read_if_whole, twins_in
from snaplaunch.release.manifest import Release, file_hash
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History
from snaplaunch.runs.metrics import mirror
from snaplaunch.runs.output import Output
from snaplaunch.runs.written import is_in_an_attempt


def strangers_in(entry: Run) -> list[Path]:
    """In a run, or in a sweep and its trials."""
    trials = [trial for trial in entry.trial_runs() if trial.meta.is_dir()]
    found = [path for trial in trials for path in _strangers(trial, set())]
    return [*_strangers(entry, {trial.path for trial in trials}), *found]


def delete_all_but(entry: Run, kept: list[Path]) -> None:
    """The records go last, so that a second call still finds a run if this one is cut short."""
    needed = {*kept, *(folder for path in kept for folder in path.parents)}
    for folder in sorted(x for x in needed - {*kept} if x.is_relative_to(entry.path))[::-1]:
        for path in sorted(folder.iterdir(), key=lambda each: each.name == entry.meta.name):
            if path not in needed:
                discard(path)


def _strangers(run: Run, skipped: set[Path]) -> Iterator[Path]:
    history = read_if_whole(run.history_file, History) or History()
    release = read_if_whole(run.release_file, Release)
    ours = {*skipped, *_own_paths(run, history)}
    for folder, folders, files in os.walk(run.path):
        ours |= twins_in(Path(folder)).keys()
        links = [x for x in folders if os.path.islink(f"{folder}/{x}")]
        folders[:] = [x for x in folders if x != "__pycache__" and Path(folder, x) not in ours]
        for path in (Path(folder, name) for name in (*files, *links)):
            name = str(path.relative_to(run.path))
            if path in ours or is_in_an_attempt(history, path.lstat().st_ctime):
                continue
            if not (release and _is_released(path, name, release)):
                yield path


def _is_released(path: Path, name: str, release: Release) -> bool:
    if path.is_symlink():
        is_linked = str(path.readlink()) in release.imports.linked
        return is_linked or name in ("output", *release.symlinks)
    return name in release.hashes and file_hash(path) == release.hashes[name]


def _own_paths(run: Run, history: History) -> Iterator[Path]:
    output = Output(run.output)
    yield from (run.meta, run.command, run.config, run.writer_file, output.own)
    yield from (run.path / attempt.log for attempt in history.attempts)
    yield from map(run.slurm_log, range(sum(len(x.job_ids) for x in history.submissions)))
    with suppress(OSError):
        if re.search(rb"(?m)^hydra_app: (?!null)", run.config.read_bytes()):
            yield run.app_config
    yield from output.weight_files()
    for checkpoint in (*map(output.checkpoint, output.checkpoint_steps()), *output.set_aside()):
        yield from removal.own_files(checkpoint)
    if mirror.is_copy(output.public_metrics, output.own_metrics):
        yield output.public_metrics
