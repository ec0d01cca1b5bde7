"""The state of a large tree, by each file's size and time. Hashing gigabytes would take minutes."""

import hashlib
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path


def stamp(info: os.stat_result) -> str:
    return f"{info.st_size} {info.st_mtime_ns}"


def time_in(stamp: str) -> float:
    """Return the modification time in a stamp, or 0 for a symlink's, which holds its target."""
    nanoseconds = stamp.partition(" ")[2]
    return int(nanoseconds) / 1e9 if nanoseconds.isdecimal() else 0


class Listing:
    """The stamps of a tree's files and folders, by relative path. Folders end in a slash."""

    def __init__(self, top: Path, left_out: Collection[str] = ()) -> None:
        self.stamps: dict[str, str] = {}  # of files and symlinks
        self.folders: dict[str, str] = {}  # with their stamps
        self.symlinks: list[str] = []
        self.caches: list[str] = []  # __pycache__ folders, whose files are not listed
        self.inodes = 0  # the sum of the files' inodes, which tells a tree from its copy
        pending = [""]
        for folder in pending:
            with suppress(FileNotFoundError, PermissionError):
                pending += self._add(top, folder, left_out)

    def _add(self, top: Path, folder: str, left_out: Collection[str]) -> list[str]:
        """List one folder, and return its subfolders."""
        inner: list[str] = []
        descriptor = os.open(f"{top}/{folder}", os.O_RDONLY)  # so `stat` need not walk the path
        try:
            self.folders[folder] = stamp(os.fstat(descriptor))
            for entry in os.scandir(descriptor):
                name = folder + entry.name
                if name in left_out:
                    continue
                if entry.is_file(follow_symlinks=False):
                    self.stamps[name] = stamp(entry.stat())
                    self.inodes += entry.inode()
                elif entry.is_symlink():
                    self.stamps[name] = f"0 {os.readlink(entry.name, dir_fd=descriptor)}"
                    self.symlinks.append(name)
                elif entry.is_dir():
                    (self.caches if entry.name == "__pycache__" else inner).append(f"{name}/")
        finally:
            os.close(descriptor)
        return inner

    def digest(self, salt: object = "") -> str:
        lines = [str(salt), *sorted(map(" ".join, self.stamps.items()))]
        return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()[:12]

    @property
    def size(self) -> int:
        return sum(int(stamp.partition(" ")[0]) for stamp in self.stamps.values())
