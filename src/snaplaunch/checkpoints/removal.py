"""Move or delete a checkpoint of ours, and leave whatever else a script has put in its folder."""

import re
import time
from pathlib import Path

from snaplaunch.checkpoints.manifest import Manifest
from snaplaunch.common.records import discard, hidden_twin, names_in, read_if_whole
from snaplaunch.runs.output import MANIFEST_FILE, MARK

_OURS = re.compile(rf"{MARK}|{MANIFEST_FILE}|state\.pt|rest\.pt|\.metadata|__\d+_0\.distcp")


def own_files(checkpoint: Path) -> list[Path]:
    """List the files that we wrote in a checkpoint's folder, the manifest and the mark last."""
    manifest = read_if_whole(checkpoint / MANIFEST_FILE, Manifest)
    listed = manifest.checksums if manifest else filter(_OURS.fullmatch, names_in(checkpoint))
    names = [*({*listed} - {MANIFEST_FILE, MARK}), MANIFEST_FILE, MARK]
    return [checkpoint / name for name in names if (checkpoint / name).is_file()]


def set_aside(checkpoint: Path, why: str) -> None:
    """Rename a checkpoint out of use. `why`, `damaged` or `superseded`, starts the new name."""
    _move(checkpoint, checkpoint.with_name(f"{why}-{time.time_ns()}-{checkpoint.name}"))


def delete(checkpoint: Path) -> None:
    _move(checkpoint, hidden := hidden_twin(checkpoint))
    discard(hidden)


def has_its_sizes(checkpoint: Path) -> bool:
    """Whether our files have their recorded sizes. If not, a script may have overwritten one.

    Such a checkpoint must not be deleted.
    """
    manifest = read_if_whole(checkpoint / MANIFEST_FILE, Manifest)
    return manifest is not None and all(
        not (path := checkpoint / name).exists() or path.stat().st_size == checksum.size
        for name, checksum in manifest.checksums.items()
    )


def _move(checkpoint: Path, target: Path) -> None:
    files = own_files(checkpoint)
    if len(files) == len(names_in(checkpoint)):
        checkpoint.rename(target)
        return
    target.mkdir()
    for path in files:
        path.rename(target / path.name)
