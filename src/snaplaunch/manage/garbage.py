"""`snaplaunch gc`: find and remove the files that no run needs any more."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from snaplaunch.checkpoints import removal
from snaplaunch.checkpoints.manifest import MANIFEST_FILE, Manifest, damage
from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import this_process
from snaplaunch.common.records import abandoned_in, discard, hidden_twin, read_if_whole, twins_in
from snaplaunch.config.compose import Recipe
from snaplaunch.config.files import read_frozen
from snaplaunch.config.tree import lookup
from snaplaunch.environments import clones
from snaplaunch.job.script_checkpoints import ScriptCheckpoints
from snaplaunch.release.manifest import Release, file_hash
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.follow_ups import parent_of
from snaplaunch.runs.history import History, Identity, is_in_an_attempt
from snaplaunch.runs.metrics import mirror
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec
from snaplaunch.runs.state import LIVE, State, Status, status_of
from snaplaunch.slurm.observer import Observer, lock_run, status_now

_MILESTONES = "training.milestone_every"
_STAMPED = re.compile(r"-\d{8}-\d{6}-[0-9a-f]{4}$")  # the suffix of a run in the trash
_OF_A_SCRIPT = "old checkpoints of the script"
_OVER = (State.FINISHED, State.PRUNED)


@dataclass(frozen=True)
class Garbage:
    kind: str
    place: Path  # to show
    paths: tuple[Path, ...]
    run: Run | None = None  # whose checkpoints these are
    kept: tuple[Path, ...] = ()  # the files in a whole run that it did not write

    @property
    def is_ours(self) -> bool:
        """Whether these are our checkpoints, beside whose files a script may have put its own."""
        return self.run is not None and self.kind != _OF_A_SCRIPT

    @property
    def size(self) -> int:
        """The bytes that deleting it would free. A file with other hard links frees none."""
        total = 0
        for top in self.paths:
            inside = (
                Path(folder, name) for folder, _, names in os.walk(top) for name in ("", *names)
            )
            paths = inside if top.is_dir() and not top.is_symlink() else [top]
            for path in {*(removal.own_files(top) if self.is_ours else paths)} - {*self.kept}:
                with suppress(OSError):
                    info = path.lstat()
                    total += 512 * info.st_blocks if info.st_nlink == 1 or path.is_dir() else 0
        return total


def find(experiments_dir: Path, named: Sequence[Run]) -> list[Garbage]:
    """Find garbage in the named runs or, if none are named, in the whole folder."""
    observer = Observer()
    homes = {experiments_dir, *(entry.release_root().path.parent for entry in named)}
    runs = [
        run for home in homes for entry in catalog.entries(home) for run in catalog.runs_in(entry)
    ]
    statuses = {Run(run.path.resolve()): status_of(run, observer) for run in runs}
    chosen = [Run(run.path.resolve()) for entry in named for run in catalog.runs_in(entry)]
    found = [
        garbage
        for run in chosen or statuses
        for garbage in _in_run(statuses.get(run) or status_of(run, observer))
    ]
    if not named:
        found += [*_in_folder(experiments_dir, observer), *_unused_clones(experiments_dir, runs)]
    live = [status for status in statuses.values() if status.state in LIVE]
    needs = _Needs(live)
    return [
        garbage
        for garbage in found
        if not needs.cover(garbage) and os.access(garbage.paths[0].parent, os.W_OK)
    ]


def _in_run(status: Status) -> Iterator[Garbage]:
    run, output = status.run, Output(status.run.output)
    if status.state in LIVE:
        return
    folders = (run.path, run.meta, output.path, output.checkpoints, output.own)
    if left := [path for folder in folders for path in abandoned_in(folder)]:
        yield Garbage("leftovers", run.path, tuple(left))
    if status.state in _OVER:
        with suppress(Refusal):  # without the config, milestones are unknown
            if old := _old_checkpoints(status):
                yield Garbage("old checkpoints", run.path, tuple(old), run)
            if own := ScriptCheckpoints(run, run.spec().script).superseded(status.history):
                yield Garbage(_OF_A_SCRIPT, run.path, tuple(own), run)


def _old_checkpoints(status: Status) -> list[Path]:
    output, intervals = Output(status.run.output), _milestone_intervals(status)
    if not (steps := output.checkpoint_steps()):
        return []
    old = [
        output.checkpoint(step)
        for step in steps[:-1]
        if not any(step % every == 0 for every in intervals)
    ]
    manifests = {path: read_if_whole(path / MANIFEST_FILE, Manifest) for path in old}
    # Keep a final checkpoint: the run ended there before it was extended.
    old = [path for path, manifest in manifests.items() if manifest and not manifest.final]
    return [*filter(removal.has_its_sizes, old), *output.set_aside()]


def _milestone_intervals(status: Status) -> set[int]:
    """Return every `training.milestone_every` that the run has had."""
    recipe = read_if_whole(status.run.launch_file, Recipe)
    values = [lookup(read_frozen(status.run.config, whole=True), _MILESTONES)]
    values.append(recipe and lookup(recipe.raw, _MILESTONES))
    lines = (line for submission in status.history.submissions for line in submission.overrides)
    values += [match[1] for line in lines if (match := re.search(rf"{_MILESTONES}=(\d+)", line))]
    return {int(value) for value in map(str, values) if value.isdecimal()} - {0}


def _in_folder(experiments_dir: Path, observer: Observer) -> Iterator[Garbage]:
    kinds = {"run in the trash": ".trash/[!.]*", "rehearsal": ".scratch/rehearsal-*"}
    for kind, pattern in kinds.items():
        for entry in map(Run, sorted(experiments_dir.glob(pattern))):
            path = entry.path
            if not _STAMPED.search(path.name) or path.is_symlink() or not entry.meta.is_dir():
                continue
            statuses = (status_of(run, observer) for run in catalog.runs_in(entry))
            own = (status for status in statuses if not status.identity.fetched)
            if not any(status.state in LIVE and not status.is_damaged for status in own):
                yield Garbage(kind, path, (path,), kept=tuple(sorted(_foreign_files_in(entry))))
    for folder in (experiments_dir, experiments_dir / ".trash", experiments_dir / ".scratch"):
        if left := tuple(abandoned_in(folder)):
            yield Garbage("leftovers", folder, left)


def _unused_clones(experiments_dir: Path, runs: Sequence[Run]) -> Iterator[Garbage]:
    trashed = [
        run for path in experiments_dir.glob(".trash/*") for run in catalog.runs_in(Run(path))
    ]
    stores = {experiments_dir / clones.STORE, Path(sys.prefix).resolve().parent / clones.STORE}
    used = _clones_of(runs)
    for store in sorted(stores | {path.parent for path in used | _clones_of(trashed)}):
        for clone in sorted(store.glob("[!.]*")):
            if clone.resolve() not in used and not _has_user(clone):
                yield Garbage("unused packages", clone, (clone,))
        if left := tuple(abandoned_in(store)):
            yield Garbage("leftovers", store, left)


def _clones_of(runs: Sequence[Run]) -> set[Path]:
    specs = (read_if_whole(run.spec_file, JobSpec) for run in runs)
    return {Path(spec.clone.path).resolve() for spec in specs if spec and spec.clone}


def _has_user(clone: Path) -> bool:
    """Whether a run in any folder may rely on the clone. An unreadable run counts as a user."""
    if clones.is_in_demand(clone):
        return True
    runs = [run for path in clones.users(clone) for run in catalog.runs_in(Run(path))]
    is_unknown = any(run.may_exist() and not read_if_whole(run.spec_file, JobSpec) for run in runs)
    is_inaccessible = any(_is_inaccessible(run.path) for run in runs)
    return is_unknown or is_inaccessible or clone.resolve() in _clones_of(runs)


def _is_inaccessible(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


class _Needs:
    """What the runs that are queued or running may read."""

    def __init__(self, live: Sequence[Status]) -> None:
        parents = (parent_of(status.run, status.identity) for status in live)
        runs = [*(status.run for status in live), *filter(None, parents)]
        self._outputs = {run.output.resolve() for run in runs}
        files = (path for status in live for path in (status.run.config, status.run.app_config))
        self._configs = b"\n".join(path.read_bytes() for path in files if os.access(path, os.R_OK))

    def cover(self, garbage: Garbage) -> bool:
        is_read = garbage.run is not None and garbage.run.output.resolve() in self._outputs
        return is_read or (
            garbage.kind != "leftovers" and os.fsencode(garbage.place.name) in self._configs
        )


def remove(garbage: Garbage) -> None:
    """Delete the garbage. Checkpoints are deleted only if the newest one is intact."""
    with ExitStack() as held:
        if run := garbage.run:
            held.enter_context(lock_run(run, this_process(), 0))
            output = Output(run.output)
            if status_now(run).state not in _OVER:
                raise Refusal("It has been resumed.")
            if garbage.is_ours and (problem := damage(output.checkpoint(output.newest_step()))):
                raise Refusal(f"Its last checkpoint is damaged: {problem}.")
        for path in garbage.paths:
            if garbage.is_ours:
                removal.delete(path)
            elif garbage.kept:
                _delete_all_but(Run(path), list(garbage.kept))
            else:
                with suppress(FileNotFoundError):  # another gc was first: projects share clones
                    discard(path.rename(hidden_twin(path)))


def _foreign_files_in(entry: Run) -> list[Path]:
    """Return the files in a run, or in a sweep and its trials, that it did not write."""
    trials = [trial for trial in entry.trial_runs() if trial.meta.is_dir()]
    found = [path for trial in trials for path in _foreign_files(trial, set())]
    return [*_foreign_files(entry, {trial.path for trial in trials}), *found]


def _delete_all_but(entry: Run, kept: list[Path]) -> None:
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
    identity = read_if_whole(run.identity_file, Identity)
    # A fetched file has only its modification time from the attempt that wrote it.
    written = attrgetter("st_mtime" if identity and identity.fetched else "st_ctime")
    for folder, folders, files in os.walk(run.path):
        ours |= twins_in(Path(folder)).keys()
        links = [child for child in folders if os.path.islink(f"{folder}/{child}")]
        folders[:] = [
            child for child in folders if child != "__pycache__" and Path(folder, child) not in ours
        ]
        for path in (Path(folder, name) for name in (*files, *links)):
            name = str(path.relative_to(run.path))
            if path in ours or is_in_an_attempt(history, written(path.lstat())):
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
