"""A run's output folder, as far as it can be read without torch.

The user's program writes there too, under any name. So a public name is ours only if what it holds
shows that, and where the name is taken, we write to a hidden folder of our own.
"""

import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.records import names_in, sync
from snaplaunch.common.retrying import FAULTS
from snaplaunch.runs.metrics.mirror import OWN_FOLDER
from snaplaunch.runs.metrics.rows import Row, read_rows
from snaplaunch.runs.old_formats import is_checkpoint_manifest

MARK = ".snaplaunch-checkpoint"  # an empty file in each of our checkpoints
MANIFEST_FILE = "manifest.json"
_STEP = re.compile(r"(?:new-)?step_(0|[1-9]\d*)")
_SET_ASIDE = re.compile(r"(damaged|superseded)-\d+-(new-)?step_\d+")
_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Output:
    path: Path

    @property
    def own(self) -> Path:
        """The one folder in the output whose names are all ours."""
        return self.path / OWN_FOLDER

    @property
    def written(self) -> Path:
        """The journal of a hand-written loop's files, with their earlier versions."""
        return self.own / "written"

    @property
    def models(self) -> Path:
        """The description of the run's models, for `export`."""
        return self.own / "models"

    @property
    def public_metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def own_metrics(self) -> Path:
        return self.own / "metrics.jsonl"

    @property
    def metrics(self) -> Path:
        """The history to read: our own file or, in a run that has none, the public one."""
        try:
            return self.own_metrics if self.own_metrics.exists() else self.public_metrics
        except PermissionError:  # a colleague's closed run, which has no rows for us
            return self.own_metrics

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        """Return our checkpoint of this step or, if there is none, the path to write it to."""
        name = f"step_{step}"
        places = (self.own / f"new-{name}", self.checkpoints / name, self.own / name)
        return next(filter(is_checkpoint, places), None) or self.place_for_checkpoint(step)

    def place_for_checkpoint(self, step: int) -> Path:
        """Return a path clear of a script's own `step_N`, as it may load or delete any match."""
        folder = self.checkpoints
        theirs = (
            name
            for name in names_in(folder)
            if _STEP.match(name) and not is_checkpoint(folder / name)
        )
        is_taken = any(theirs) or (os.path.lexists(folder) and not folder.is_dir())
        return (self.own if is_taken else folder) / f"step_{step}"

    def checkpoint_steps(self) -> list[int]:
        return sorted({step for step, path in self._step_folders() if is_checkpoint(path)})

    def newest_step(self) -> int:
        newest_first = sorted(self._step_folders(), reverse=True)
        return next((step for step, path in newest_first if is_checkpoint(path)), 0)

    def _step_folders(self) -> Iterator[tuple[int, Path]]:
        for folder in (self.checkpoints, self.own):
            matches = map(_STEP.fullmatch, names_in(folder))
            yield from ((int(match[1]), folder / match[0]) for match in matches if match)

    def set_aside(self) -> list[Path]:
        """Our checkpoints that were found damaged, or no longer fit the script."""
        paths = (
            folder / name for folder in (self.checkpoints, self.own) for name in names_in(folder)
        )
        return [path for path in paths if _SET_ASIDE.fullmatch(path.name) and is_checkpoint(path)]

    def weights(self, name: str) -> Path:
        """Return our file of weights with this name or, if there is none, the path for it."""
        public, own = (folder / f"{name}.safetensors" for folder in (self.path, self.own))
        is_taken = os.path.lexists(public) and not self.has_written(public)
        return own if own.exists() or is_taken else public

    def weight_files(self) -> list[Path]:
        public = (path for path in self.path.glob("*.safetensors") if self.has_written(path))
        return sorted([*public, *self.own.glob("*.safetensors")])

    def has_written(self, weights: Path) -> bool:
        """Whether a file of weights is ours. In a run that keeps no record of that, any may be."""
        if not self.own_metrics.exists():
            return weights.is_file() and bool(self.checkpoint_steps())
        record = self.own / "weights.txt"
        known = record.read_text().split() if record.exists() else []
        return weights.is_file() and _fingerprint(weights) in known

    def note_weights(self, weights: Path) -> None:
        """Record a file as ours, before it gets its public name."""
        self.own.mkdir(exist_ok=True)
        with (record := self.own / "weights.txt").open("a") as file:
            file.write(f"\n{_fingerprint(weights)}")
        sync(record)

    def rows(self, last_bytes: int | None = None) -> Iterator[Row]:
        return read_rows(self.metrics, last_bytes)

    def latest_metrics(self) -> Row:
        return {name: value for row in self.rows(65536) for name, value in row.items()}


def is_checkpoint(folder: Path) -> bool:
    """Whether a folder is a checkpoint of ours, whole or not."""
    try:
        if (folder / MARK).exists():
            return True
        return is_checkpoint_manifest(json.loads((folder / MANIFEST_FILE).read_bytes()))
    except OSError as error:
        if error.errno in FAULTS:
            raise
        return False
    except (ValueError, TypeError):
        return False


def _fingerprint(path: Path) -> str:
    """Return the size and a checksum of 16 samples, which is cheap and survives a copy."""
    size, checksum = path.stat().st_size, 0
    with path.open("rb") as file:
        for part in range(16):
            file.seek(max(0, size - _SAMPLE) * part // 15)
            checksum = zlib.crc32(file.read(_SAMPLE), checksum)
    return f"{size}:{checksum:08x}"


def format_metrics(row: Row) -> str:
    def text(value: object) -> str:
        if value is None:
            return "not finite"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    return "  ".join(f"{name} {text(value)}" for name, value in row.items() if name != "step")
