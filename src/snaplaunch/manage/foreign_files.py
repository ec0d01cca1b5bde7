"""Find the files in a run's folder that the run did not write, which `gc` must keep."""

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


def foreign_files_in(entry: Run) -> list[Path]:
    """Return the foreign files in a run, or in a sweep and its trials."""
    trials = [trial for trial in entry.trial_runs() if trial.meta.is_dir()]
    found = [path for trial in trials for path in _foreign_files(trial, set())]
    return [*_foreign_files(entry, {trial.path for trial in trials}), *found]


def delete_all_but(entry: Run, kept: list[Path]) -> None:
    """Delete a run except for `kept`.

    Its records go last, so that a second call still finds the run after an interruption.
    """
    needed = {*kept, *(folder for path in kept for folder in path.parents)}
    for folder in sorted(
        parent for parent in needed - {*kept} if parent.is_relative_to(entry.path)
    )[::-1]:
        for path in sorted(folder.iterdir(), key=lambda child: child.name == entry.meta.name):
            if path not in needed:
                discard(path)


def _foreign_files(run: Run, skipped: set[Path]) -> Iterator[Path]:
    history = read_if_whole(run.history_file, History) or History()
    release = read_if_whole(run.release_file, Release)
    ours = {*skipped, *_own_paths(run, history)}
    for folder, folders, files in os.walk(run.path):
        ours |= twins_in(Path(folder)).keys()
        links = [child for child in folders if os.path.islink(f"{folder}/{child}")]
        folders[:] = [
            child for child in folders if child != "__pycache__" and Path(folder, child) not in ours
        ]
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
    yield from map(
        run.slurm_log, range(sum(len(submission.job_ids) for submission in history.submissions))
    )
    with suppress(OSError):
        if re.search(rb"(?m)^hydra_app: (?!null)", run.config.read_bytes()):
            yield run.app_config
    yield from output.weight_files()
    for checkpoint in (*map(output.checkpoint, output.checkpoint_steps()), *output.set_aside()):
        yield from removal.own_files(checkpoint)
    if mirror.is_copy(output.public_metrics, output.own_metrics):
        yield output.public_metrics
