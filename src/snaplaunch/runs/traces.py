"""What the ranks of a rehearsal record between their steps."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.records import decode

Digests = dict[str, str]


@dataclass(frozen=True)
class Moment:
    """One rank after one step."""

    step: int
    tensors: Digests = field(default_factory=dict)  # of the saved state, as `model/0.weight`
    values: Digests = field(default_factory=dict)  # the rest of that
    # Whatever else of these kinds the process holds, by its description.
    schedulers: Digests = field(default_factory=dict)
    loaders: Digests = field(default_factory=dict)
    generators: Digests = field(default_factory=dict)
    global_generators: Digests = field(default_factory=dict)


def read_trace(path: Path) -> list[Moment]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [decode(Moment, json.loads(line)) for line in lines if line.endswith("\n")]
