"""The tree that a run's programs work in. A trial gets one of its own when it first starts."""

import os
from contextlib import suppress
from pathlib import Path

from snaplaunch.common.records import publishing, sync_all
from snaplaunch.release.manifest import copy, make_folders, read_release
from snaplaunch.runs.folder import META, Run


def link_to_sweep(trial: Run) -> None:
    """Give a trial its sweep's runner and records, through links that survive a move."""
    for shared in (trial.code, trial.release_file):
        shared.symlink_to(f"../../../{META}/{shared.name}")


def prepare(run: Run) -> None:
    """Make the folder ready for the user's commands. Two processes may do this at once."""
    if run.code.is_symlink() and not run.tree_built.exists():
        build_tree(run)
    stub = run.release_root().git
    # With this link, git reports the launch's commit, and not the checkout around the run.
    link = run.path / ".git"
    is_free = not os.path.lexists(link) or (link.is_file() and not link.stat().st_size)
    if stub.is_dir() and is_free:  # a power cut may have emptied it
        with publishing(link, durable=False) as partial:
            partial.write_bytes(_git_file(run))


def tidy(run: Run) -> None:
    """Undo `prepare` for git, so that editors and `git clean` see no repository in the run."""
    with suppress(OSError):
        if (run.path / ".git").read_bytes() == _git_file(run):
            (run.path / ".git").unlink()


def _git_file(run: Run) -> bytes:
    return os.fsencode(f"gitdir: {os.path.relpath(run.release_root().git, run.path.resolve())}\n")


def build_tree(trial: Run) -> None:
    """Lay out the sweep's release in a trial's folder, so that what it writes there is its own."""
    sweep, release = trial.release_root().path, read_release(trial)
    # Skip missing files, which the check of the release reports.
    names = [name for name in release.users_hashes if os.path.exists(sweep / name)]
    make_folders(trial.path, [*names, *release.symlinks], lambda name: f"{sweep}/{name}")
    for name in names:
        _place(sweep / name, trial.path / name)
    for name, target in release.symlinks.items():
        with suppress(FileExistsError):
            (trial.path / name).symlink_to(target)
    sync_all({trial.path / part for name in map(Path, names) for part in (name, *name.parents)})
    trial.tree_built.touch()


def _place(source: Path, target: Path) -> None:
    """Hard-link a file that cannot be written to. Copy one that can, as it always can by root."""
    if not os.access(source, os.W_OK):
        with suppress(OSError):
            os.link(source, target)
            return
    with publishing(target, durable=False) as partial:
        copy(source, partial)
