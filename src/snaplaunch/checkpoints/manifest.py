"""A checkpoint's manifest, and the check of its files against it. This needs no torch."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from snaplaunch.common.records import Unreadable, read_if_whole, read_record
from snaplaunch.runs.output import MANIFEST_FILE as MANIFEST_FILE
from snaplaunch.runs.output import Output
from snaplaunch.runs.output import is_checkpoint as is_checkpoint

STATE_FILE = "state.pt"
REST_FILE = "rest.pt"  # what a sharded checkpoint holds beside its tensors
SINGLE_FILE, SHARDED, ADAPTED = 1, 2, 3  # the formats of a manifest
HAND_WRITTEN = "loop"  # the framework in the mark of `script_adapter=loop`


@dataclass(frozen=True)
class FitMark:
    """Which call of a framework's training loop an adapter's checkpoint belongs to."""

    framework: str
    number: int  # among the script's calls, from 1
    shape: str  # a digest of the parameters' names and sizes
    start: str  # a digest of the weights and the data that the call began with
    end: str  # the limits of epochs and steps that it was given
    offset: int = 0  # the steps of the calls before it


@dataclass(frozen=True)
class Checksum:
    size: int
    crc32: int


@dataclass(frozen=True)
class Manifest:
    NEWEST_FORMAT: ClassVar[int] = ADAPTED

    step: int
    ranks: int
    threads: int
    size: int = 0  # of state.pt, as is `crc32`
    crc32: int = 0
    final: bool = False
    fit: FitMark | None = None  # None in a session's checkpoint
    format: int = SINGLE_FILE
    mesh: list[int] = field(default_factory=list)  # the shape of the ranks that hold the shards
    files: dict[str, Checksum] = field(default_factory=dict)  # of a sharded checkpoint
    device: str = ""  # rank 0's model of GPU, or "CPU" and its instruction set

    def change_from(self, saved: "Manifest") -> str | None:
        """Describe what in this layout rounds differently from a checkpoint's, if anything."""
        if saved.ranks != self.ranks:
            return f"{saved.ranks} ranks to {self.ranks}"
        if saved.mesh != self.mesh:
            return f"{saved.strategy} to {self.strategy}"
        if saved.device not in ("", self.device):
            return f"{saved.device} to {self.device}"
        if saved.threads != self.threads and self.device.startswith("CPU"):
            return f"{saved.threads} threads a rank to {self.threads}"
        return None

    @property
    def strategy(self) -> str:
        if len(self.mesh) > 1:
            return f"HSDP on {' x '.join(map(str, self.mesh))} ranks"
        return "FSDP" if self.mesh else "DDP"

    @property
    def checksums(self) -> dict[str, Checksum]:
        """The checksum of every file but the manifest, by name."""
        return self.files or {STATE_FILE: Checksum(self.size, self.crc32)}


def has_saved_a_loop(output: Output) -> bool:
    """Whether the newest checkpoint is one that `script_adapter=loop` has saved."""
    folders = map(output.checkpoint, reversed(output.checkpoint_steps()))
    manifests = (read_if_whole(folder / MANIFEST_FILE, Manifest) for folder in folders)
    newest = next(filter(None, manifests), None)
    return bool(newest and newest.fit and newest.fit.framework == HAND_WRITTEN)


def damage(checkpoint: Path, share: slice = slice(None)) -> str | None:
    """Describe the damage to a checkpoint or a share of its files. Return None if it is intact."""
    try:
        manifest = read_record(checkpoint / MANIFEST_FILE, Manifest)
    except Unreadable as error:
        if error.__cause__ is None:  # a newer format is no damage, and no reason to fall back
            raise
        return f"{MANIFEST_FILE} is missing or torn"
    files = list(manifest.checksums.items())[share]
    return next(filter(None, (_file_damage(checkpoint / name, sum_) for name, sum_ in files)), None)


def _file_damage(path: Path, expected: Checksum) -> str | None:
    size = crc32 = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                size, crc32 = size + len(block), zlib.crc32(block, crc32)
    except FileNotFoundError:
        return f"{path.name} is missing"
    if size != expected.size:
        return f"{path.name} has {size} bytes, not {expected.size}"
    return None if crc32 == expected.crc32 else f"{path.name} does not match its checksum"
