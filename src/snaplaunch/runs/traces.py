"""What the ranks of a rehearsal record between their steps."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.records import decode

Digests = dict[str, str]
EPOCH_END, VALIDATED = "the end of an epoch", "a validation"


@dataclass(frozen=True)
class Moment:
    """One rank after one step."""

    step: int
    tensors: Digests = field(default_factory=dict)  # of the loop's own state, as `model/0.weight`
    values: Digests = field(default_factory=dict)  # the rest of that
    captured: Digests = field(default_factory=dict)  # whatever else has changed and is saved
    unsaved: list[str] = field(default_factory=list)  # the names of what has changed, and is not
    stopping: list[str] = field(default_factory=list)  # of what will stop a resume once it has
    passed: list[str] = field(default_factory=list, compare=False)  # since the moment before


def read_trace(path: Path) -> list[Moment]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [decode(Moment, json.loads(line)) for line in lines if line.endswith("\n")]
