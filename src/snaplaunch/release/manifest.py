"""A release's files: copied read-only, recorded with their hashes, and checked against those."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.records import read_record
from snaplaunch.common.retrying import FAULTS
from snaplaunch.runs.folder import META, Run


@dataclass(frozen=True)
class Imports:
    """How the import guard redirects imports into the release. Frozen paths are relative to it."""

    frozen: dict[str, str]  # live folder -> its frozen copy
    first: list[str]  # searched before site-packages
    last: list[str]
    linked: list[str]  # live folders that the user chose to share with the run


@dataclass(frozen=True)
class Release:
    project: str
    commit: str | None
    uncommitted: list[str]
    imports: Imports
    symlinks: dict[str, str]
    hashes: dict[str, str] = field(default_factory=dict)  # SHA-256, by path in the release
    version: str | None = None  # of its frozen snaplaunch

    @property
    def users_hashes(self) -> dict[str, str]:
        """The hashes of all but snaplaunch's own code."""
        ours = f"{META}/code/"
        return {name: value for name, value in self.hashes.items() if not name.startswith(ours)}


def read_release(run: Run) -> Release:
    return read_record(run.release_file, Release)


def file_hash(path: Path | str) -> str | None:
    digest = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            while block := file.read(1 << 18):
                digest.update(block)
    except OSError as error:
        if error.errno in FAULTS:
            raise
        return None
    return digest.hexdigest()


def changed_files(root: Path, hashes: dict[str, str]) -> list[str]:
    """Return the files below `root` that differ from their hashes, marked changed or missing."""
    return [
        f"{name} ({'changed' if found else 'missing'})"
        for name, expected in hashes.items()
        if (found := file_hash(f"{root}/{name}")) != expected
    ]


def copy(source: Path | str, target: Path | str) -> str:
    """Copy a file read-only, and return the hash of the bytes that were written.

    The copy is readable only by those who may read the source.
    """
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
    needed = {str(folder) for name in parents for folder in (Path(name), *Path(name).parents)}
    for name in sorted(needed - {"."}):
        source = source_of(name)
        info = os.stat(source) if source else None
        (top / name).mkdir(info.st_mode & 0o777 | 0o700 if info else 0o777, exist_ok=True)
        if info:
            _close_to_other_group(top / name, info)


def _close_to_other_group(target: Path | int, source: os.stat_result) -> None:
    """Drop the copy's group-only permissions if its group is not the source's."""
    if group_only := source.st_mode & 0o050 & ~(source.st_mode << 3):
        info = os.stat(target)
        if info.st_gid != source.st_gid:
            os.chmod(target, info.st_mode & ~group_only)
