"""`snaplaunch gc`: what no run needs any more."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.checkpoints import removal
from snaplaunch.checkpoints.manifest import MANIFEST_FILE, Manifest, damage
from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import this_process
from snaplaunch.common.records import abandoned_in, discard, hidden_twin, read_if_whole
from snaplaunch.config.compose import Recipe
from snaplaunch.config.files import read_frozen
from snaplaunch.config.tree import lookup
from snaplaunch.environments import clones
from snaplaunch.manage.foreign_files import delete_all_but, strangers_in
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.follow_ups import parent_of
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec
from snaplaunch.runs.state import LIVE, State, Status, status_of
from snaplaunch.slurm.observer import Observer, lock_run, status_now

_MILESTONES = "training.milestone_every"
_STAMPED = re.compile(r"-\d{8}-\d{6}-[0-9a-f]{4}$")  # as we name what goes to the trash
_OVER = (State.FINISHED, State.PRUNED)


@dataclass(frozen=True)
class Garbage:
    kind: str
    place: Path  # to show
    paths: tuple[Path, ...]
    run: Run | None = None  # whose checkpoints these are
    kept: tuple[Path, ...] = ()  # the files in a whole run that it did not write

    @property
    def size(self) -> int:
        """The space that it would free. A file with other links frees none."""
        total = 0
        for top in self.paths:
            inside = (
                Path(folder, name) for folder, _, names in os.walk(top) for name in ("", *names)
            )
            paths = inside if top.is_dir() and not top.is_symlink() else [top]
            for path in {*(removal.own_files(top) if self.run else paths)} - {*self.kept}:
                with suppress(OSError):
                    info = path.lstat()
                    total += 512 * info.st_blocks if info.st_nlink == 1 or path.is_dir() else 0
        return total


def find(experiments_dir: Path, named: Sequence[Run]) -> list[Garbage]:
    """In the named runs or, if there are none, in the whole folder."""
    observer = Observer()
    homes = {experiments_dir, *(each.release_root().path.parent for each in named)}
    runs = [
        run for home in homes for entry in catalog.entries(home) for run in catalog.runs_in(entry)
    ]
    statuses = {Run(run.path.resolve()): status_of(run, observer) for run in runs}
    chosen = [Run(run.path.resolve()) for entry in named for run in catalog.runs_in(entry)]
    found = [
        each
        for run in chosen or statuses
        for each in _in_run(statuses.get(run) or status_of(run, observer))
    ]
    if not named:
        found += [*_in_folder(experiments_dir, observer), *_unused_clones(experiments_dir, runs)]
    live = [each for each in statuses.values() if each.state in LIVE]
    needs = _Needs(live)
    return [
        each for each in found if not needs.cover(each) and os.access(each.paths[0].parent, os.W_OK)
    ]


def _in_run(status: Status) -> Iterator[Garbage]:
    run, output = status.run, Output(status.run.output)
    if status.state in LIVE:
        return
    folders = (run.path, run.meta, output.path, output.checkpoints, output.own)
    if left := [path for folder in folders for path in abandoned_in(folder)]:
        yield Garbage("leftovers", run.path, tuple(left))
    if status.state in _OVER:
        with suppress(Refusal):  # without its config, there is no telling what is a milestone
            if old := _old_checkpoints(status):
                yield Garbage("old checkpoints", run.path, tuple(old), run)


def _old_checkpoints(status: Status) -> list[Path]:
    output, intervals = Output(status.run.output), _milestone_intervals(status)
    if not (steps := output.checkpoint_steps()):
        return []
    old = [output.checkpoint(x) for x in steps[:-1] if not any(x % each == 0 for each in intervals)]
    manifests = {path: read_if_whole(path / MANIFEST_FILE, Manifest) for path in old}
    # A final one is where the run had ended before it was extended.
    old = [path for path, each in manifests.items() if each and not each.final]
    return [*filter(removal.has_its_sizes, old), *output.set_aside()]


def _milestone_intervals(status: Status) -> set[int]:
    """Every one that the run has had."""
    recipe = read_if_whole(status.run.launch_file, Recipe)
    values = [lookup(read_frozen(status.run.config, whole=True), _MILESTONES)]
    values.append(recipe and lookup(recipe.raw, _MILESTONES))
    lines = (line for each in status.history.submissions for line in each.overrides)
    values += [match[1] for line in lines if (match := re.search(rf"{_MILESTONES}=(\d+)", line))]
    return {int(each) for each in map(str, values) if each.isdecimal()} - {0}


def _in_folder(experiments_dir: Path, observer: Observer) -> Iterator[Garbage]:
    kinds = {"replaced run": ".trash/[!.]*", "rehearsal": ".scratch/rehearsal-*"}
    for kind, pattern in kinds.items():
        for entry in map(Run, sorted(experiments_dir.glob(pattern))):
            path = entry.path
            if not _STAMPED.search(path.name) or path.is_symlink() or not entry.meta.is_dir():
                continue
            statuses = (status_of(run, observer) for run in catalog.runs_in(entry))
            if not any(each.state in LIVE and not each.is_damaged for each in statuses):
                yield Garbage(kind, path, (path,), kept=tuple(sorted(strangers_in(entry))))
    for folder in (experiments_dir, experiments_dir / ".trash", experiments_dir / ".scratch"):
        if left := tuple(abandoned_in(folder)):
            yield Garbage("leftovers", folder, left)


def _unused_clones(experiments_dir: Path, runs: Sequence[Run]) -> Iterator[Garbage]:
    trashed = [
        run for each in experiments_dir.glob(".trash/*") for run in catalog.runs_in(Run(each))
    ]
    stores = {experiments_dir / clones.STORE, Path(sys.prefix).resolve().parent / clones.STORE}
    used = _clones_of(runs)
    for store in sorted(stores | {each.parent for each in used | _clones_of(trashed)}):
        for clone in sorted(store.glob("[!.]*")):
            if clone.resolve() not in used and not _has_user(clone):
                yield Garbage("unused packages", clone, (clone,))
        if left := tuple(abandoned_in(store)):
            yield Garbage("leftovers", store, left)


def _clones_of(runs: Sequence[Run]) -> set[Path]:
    specs = (read_if_whole(run.spec_file, JobSpec) for run in runs)
    return {Path(spec.clone.path).resolve() for spec in specs if spec and spec.clone}


def _has_user(clone: Path) -> bool:
    """Whether a run in any folder may rely on it. One that cannot be read may."""
    if clones.is_in_demand(clone):
        return True
    runs = [run for path in clones.users(clone) for run in catalog.runs_in(Run(path))]
    is_unknown = any(x.may_exist() and not read_if_whole(x.spec_file, JobSpec) for x in runs)
    is_closed = any(_is_closed(x.path) for x in runs)
    return is_unknown or is_closed or clone.resolve() in _clones_of(runs)


def _is_closed(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


class _Needs:
    """What the runs that are queued or running may read."""

    def __init__(self, live: Sequence[Status]) -> None:
        parents = (parent_of(each.run, each.identity) for each in live)
        runs = [*(each.run for each in live), *filter(None, parents)]
        self._outputs = {run.output.resolve() for run in runs}
        files = (path for each in live for path in (each.run.config, each.run.app_config))
        self._configs = b"\n".join(path.read_bytes() for path in files if os.access(path, os.R_OK))

    def cover(self, garbage: Garbage) -> bool:
        is_read = garbage.run is not None and garbage.run.output.resolve() in self._outputs
        return is_read or (
            garbage.kind != "leftovers" and os.fsencode(garbage.place.name) in self._configs
        )


def remove(garbage: Garbage) -> None:
    """Checkpoints go only if the last one is whole."""
    with ExitStack() as held:
        if run := garbage.run:
            held.enter_context(lock_run(run, this_process(), 0))
            output = Output(run.output)
            if status_now(run).state not in _OVER:
                raise Refusal("It has been resumed.")
            if problem := damage(output.checkpoint(output.newest_step())):
                raise Refusal(f"Its last checkpoint is damaged: {problem}.")
        for path in garbage.paths:
            if garbage.run:
                removal.delete(path)
            elif garbage.kept:
                delete_all_but(Run(path), list(garbage.kept))
            else:
                discard(path.rename(hidden_twin(path)))
