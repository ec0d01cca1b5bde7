"""`after_run`: a follow-up starts once its parent has finished, and only then."""

import glob
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from snaplaunch.common.records import publishing, read_if_whole
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Identity
from snaplaunch.runs.state import LIVE, State, Status

_ENDINGS = {
    State.FAILED: "failed",
    State.CANCELLED: "was cancelled",
    State.PRUNED: "was pruned",
    State.INTERRUPTED: "was interrupted, and has no job left",
}


def parent_of(run: Run, identity: Identity | None = None) -> Run | None:
    """The run that this one follows, if it is still where it was or has moved along with it.

    A follow-up that has started keeps its parent even if `overwrite` moves that to the trash.
    """
    identity = identity or read_if_whole(run.identity_file, Identity)
    if identity is None or identity.after is None:
        return None
    places = [run.path / identity.after.relative, Path(identity.after.path)]
    has_started = os.path.isdir(run.attempt(0).path)
    for place in itertools.chain(places, *map(_in_trash, places if has_started else [])):
        found = read_if_whole(Run(place).identity_file, Identity)
        if found and found.created == identity.after.created:
            return Run(place.resolve())
    return None


def _in_trash(place: Path) -> Iterator[Path]:
    """Yield where a run or trial that was at `place` may lie, now that it has been replaced."""
    place = place.resolve()
    entry = place.parent.parent if place.parent == Run(place.parent.parent).trials else place
    for trash in (folder / ".trash" for folder in entry.parents):
        for replaced in trash.glob(f"{glob.escape(entry.name)}-*") if os.path.isdir(trash) else ():
            yield replaced / place.relative_to(entry)


def after_dir(run: Run) -> Path | None:
    """Return a follow-up's parent folder. If that is gone, return a path that does not exist.

    Its old place will not do, since another run may be there now.
    """
    identity = read_if_whole(run.identity_file, Identity)
    if identity is None or identity.after is None:
        return None
    parent = parent_of(run, identity)
    return parent.path if parent else Path(f"{identity.after.path}.deleted")


def obstacle(parent: Status) -> str | None:
    """Return why a follow-up of this run will never start, such as `failed`, or None."""
    if parent.state == State.FINISHED or (parent.state in LIVE and not parent.is_damaged):
        return None
    return _ENDINGS.get(parent.state, "is damaged")


def mark_cancelled(run: Run, parent: Path, ending: str) -> str:
    """Cancel a follow-up that has not started, and return the reason that `status` shows."""
    reason = f"it was to follow {parent.name}, which {ending}"
    with publishing(run.cancel_marker(run.history().submission.number)) as partial:
        partial.write_bytes(os.fsencode(reason))
    return reason


def follow_ups_in(experiments_dir: Path) -> dict[Run, list[Run]]:
    """The follow-ups in a folder of runs, by their parents, the newest first."""
    identities = {
        entry: read_if_whole(entry.identity_file, Identity)
        for entry in catalog.entries(experiments_dir)
    }
    following = {
        entry: identity.created
        for entry, identity in identities.items()
        if identity and identity.after
    }
    found: dict[Run, list[Run]] = {}
    for entry in sorted(following, key=following.__getitem__, reverse=True):
        for run in catalog.runs_in(entry):
            if parent := parent_of(run):
                found.setdefault(parent, []).append(Run(run.path.resolve()))
    return found
