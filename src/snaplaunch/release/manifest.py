"""The record of a release, and the check of a release against it."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.records import read_record
from snaplaunch.runs.folder import META, Run


@dataclass(frozen=True)
class Imports:
    """How the seal leads imports into the release. Frozen paths are relative to it."""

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
    prepares: bool = False  # whether its runner has the `prepare` step, which builds a trial's tree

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
    except OSError:
        return None
    return digest.hexdigest()


def changed_files(root: Path, hashes: dict[str, str]) -> list[str]:
    """The files below `root` that are no longer as recorded, each with what became of it."""
    return [
        f"{name} ({'changed' if found else 'missing'})"
        for name, expected in hashes.items()
        if (found := file_hash(f"{root}/{name}")) != expected
    ]
