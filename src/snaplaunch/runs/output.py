"""A run's output folder, as far as it can be read without torch."""

import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaplaunch.common.records import Unreadable, names_in, read_record

STATE_FILE = "state.pt"
MANIFEST_FILE = "manifest.json"

Row = dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    step: int
    ranks: int
    threads: int
    size: int
    crc32: int
    final: bool = False


@dataclass(frozen=True)
class Output:
    path: Path

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def weights(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    def checkpoint_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step_(\d+)", name) for name in names_in(self.checkpoints))
        return sorted(int(match[1]) for match in matches if match)

    def newest_step(self) -> int:
        return max(self.checkpoint_steps(), default=0)

    def rows(self, last_bytes: int | None = None) -> Iterator[Row]:
        """The metric history, or its end, without any line that is torn or still being written."""
        try:
            file = self.metrics.open("rb")
        except OSError:
            return
        with file:
            if last_bytes:
                file.seek(max(0, file.seek(0, 2) - last_bytes))
            yield from filter(None, map(parse_row, file))

    def latest_metrics(self) -> Row:
        return {name: value for row in self.rows(65536) for name, value in row.items()}


def parse_row(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    whole = line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int)
    return row if whole else None


def format_metrics(row: Row) -> str:
    return "  ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in row.items()
        if name != "step"
    )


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
