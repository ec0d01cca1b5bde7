"""Whether a file or folder that a script has saved is whole, as far as that can be told."""

import os
import re
import zipfile
from pathlib import Path

from snaplaunch.checkpoints.weight_files import weights_damage

Files = dict[str, list[int]]
"""The size and the time of each file, by its path in the checkpoint."""

_BUFFER = 8192  # a file below this size is written at once, or not at all


def files_of(path: Path) -> Files:
    inside = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    stats = {str(file.relative_to(path)): file.stat() for file in inside}
    return {name: [info.st_size, info.st_mtime_ns] for name, info in stats.items()}


def is_cut_short(path: Path) -> bool:
    """Whether its format shows it to be truncated. torch.save's zip ends in an index."""
    if path.is_dir():
        files = [file for file in path.rglob("*") if file.is_file()]
        return not files or any(file.stat().st_size and is_cut_short(file) for file in files)
    if path.suffix == ".safetensors":
        return weights_damage(path) is not None
    with path.open("rb") as file:
        start = file.read(4)
        if start[:3] in (b"\x80\x04\x95", b"\x80\x05\x95"):  # a pickle ends in a full stop
            file.seek(-1, os.SEEK_END)
            return file.read() != b"."
    return not start or (start == b"PK\x03\x04" and not zipfile.is_zipfile(path))


def is_extension(before: Files, now: Files) -> bool:
    """Whether files were only added, as when a save that seemed to be over went on."""
    return all(now.get(name) == stamp for name, stamp in before.items())


def lacks_parts(now: Files, before: Files) -> bool:
    """Whether a file of the save before is missing, empty or much smaller this time."""
    sizes, earlier = _sizes(now), _sizes(before)
    return any(
        sizes.get(name, -1) < (0.9 * size if size > _BUFFER else min(size, 1))
        for name, size in earlier.items()
    )


def _sizes(files: Files) -> dict[str, int]:
    """Return the file sizes, summed over the names that differ only in their numbers."""
    sizes: dict[str, int] = {}
    for name, (size, _) in files.items():
        key = re.sub(r"\d+", "0", name)
        sizes[key] = sizes.get(key, 0) + size
    return sizes
