"""Copies that are read-only, and that nobody may read who may not read their sources."""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path


def copy(source: Path | str, target: Path | str) -> str:
    """Copy a file, and give the hash of the very bytes that were written."""
    digest = hashlib.sha256()
    with open(source, "rb", buffering=0) as reader:
        info = os.fstat(reader.fileno())
        mode = info.st_mode & 0o555 | 0o400
        with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as writer:
            _close_to_other_group(writer.fileno(), info)
            while block := reader.read(1 << 16):
                digest.update(block)
                writer.write(block)
    return digest.hexdigest()


def make_folders(top: Path, files: Iterable[str], source_of: Callable[[str], str | None]) -> None:
    """Make the folders below `top` that these files need. They stay writable for their owner."""
    parents = {os.path.dirname(name) for name in files}
    needed = {str(each) for name in parents for each in (Path(name), *Path(name).parents)}
    for name in sorted(needed - {"."}):
        source = source_of(name)
        info = os.stat(source) if source else None
        (top / name).mkdir(info.st_mode & 0o777 | 0o700 if info else 0o777, exist_ok=True)
        if info:
            _close_to_other_group(top / name, info)


def _close_to_other_group(target: Path | int, source: os.stat_result) -> None:
    """What the source grants to its group alone is not for the copy's, if that is another."""
    if group_only := source.st_mode & 0o050 & ~(source.st_mode << 3):
        info = os.stat(target)
        if info.st_gid != source.st_gid:
            os.chmod(target, info.st_mode & ~group_only)
