"""What a checkpoint says of itself, and the check of it against that. This needs no torch."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.records import Unreadable, read_record

STATE_FILE = "state.pt"
MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class FitMark:
    """Which call of a framework's training loop an adapter's checkpoint belongs to."""

    framework: str
    number: int  # among the script's calls, from 1
    shape: str  # a digest of the parameters' names and sizes
    start: str  # and one of the weights and the data that the call began with
    end: str  # the limits of epochs and steps that it was given
    offset: int = 0  # the steps of the calls before it


@dataclass(frozen=True)
class Manifest:
    step: int
    ranks: int
    threads: int
    size: int
    crc32: int
    final: bool = False
    fit: FitMark | None = None  # None in a session's


def damage(checkpoint: Path) -> str | None:
    """What is wrong with a checkpoint, or None if it is as it was written."""
    try:
        manifest = read_record(checkpoint / MANIFEST_FILE, Manifest)
    except Unreadable as error:
        if error.__cause__ is None:  # a newer format is no damage, and no reason to fall back
            raise
        return f"{MANIFEST_FILE} is missing or torn"
    size = checksum = 0
    try:
        with (checkpoint / STATE_FILE).open("rb") as file:
            while block := file.read(1 << 22):
                size, checksum = size + len(block), zlib.crc32(block, checksum)
    except FileNotFoundError:
        return f"{STATE_FILE} is missing"
    if size != manifest.size:
        return f"{STATE_FILE} has {size} bytes, not {manifest.size}"
    return None if checksum == manifest.crc32 else f"{STATE_FILE} does not match its checksum"


def weights_damage(path: Path) -> str | None:
    """What is wrong with the length of a safetensors file, whose header says what it must be."""
    size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(header_size, size)))
        except ValueError:
            return "its header is missing or torn"
    header.pop("__metadata__", None)
    expected = (
        8 + header_size + max((each["data_offsets"][1] for each in header.values()), default=0)
    )
    return None if size == expected else f"it has {size} bytes, not {expected}"
