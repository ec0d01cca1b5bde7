"""A run's output folder, as far as it can be read without torch."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaplaunch.common.patience import FAULTS
from snaplaunch.common.records import names_in

Row = dict[str, Any]

SUPERSEDED = "superseded-"  # starts the name of a checkpoint that an adapter has set aside


@dataclass(frozen=True)
class Output:
    path: Path

    @property
    def own(self) -> Path:
        """The one folder in the output whose names are all ours."""
        return self.path / ".snaplaunch-output"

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
        return read_rows(self.metrics, last_bytes)

    def latest_metrics(self) -> Row:
        return {name: value for row in self.rows(65536) for name, value in row.items()}


def read_rows(path: Path, last_bytes: int | None = None) -> Iterator[Row]:
    """A metric history, or its end, without any line that is torn or still being written."""
    try:
        file = path.open("rb")
    except OSError as error:
        if error.errno in FAULTS:
            raise
        return
    with file:
        if last_bytes:
            file.seek(max(0, file.seek(0, 2) - last_bytes))
        yield from filter(None, map(parse_row, file))


def parse_row(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    whole = line.endswith(b"\n") and isinstance(row, dict) and isinstance(row.get("step"), int)
    return row if whole else None


def format_metrics(row: Row) -> str:
    def text(value: object) -> str:
        if value is None:
            return "not finite"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "  ".join(f"{name} {text(value)}" for name, value in row.items() if name != "step")
