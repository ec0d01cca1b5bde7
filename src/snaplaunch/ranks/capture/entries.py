"""The form in which a checkpoint holds one rank's changes."""

import pickle
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from snaplaunch.checkpoints.team import Team
from snaplaunch.ranks.capture.baseline import (
    ATTRIBUTE,
    ITEM,
    ITEMS,
    VALUES,
    Baseline,
    Part,
    Path,
    name_of,
)
from snaplaunch.ranks.capture.objects import Kind
from snaplaunch.ranks.capture.packing import as_bytes, as_tensor
from snaplaunch.ranks.capture.values import digest_of
from snaplaunch.runs.checks import Finding, Result

_OLDEST_CLOCK = 90 * 86400


class Entry(NamedTuple):
    """A changed part, by its path. Checkpoints hold these as plain tuples."""

    path: Path
    facet: str
    key: Any
    digest: int | None  # None for a clock, and for the values of a tensor
    handles: Mapping[int, Path] = {}  # by their numbers in the pickle
    has_state: bool = True
    is_clock: bool = False  # then its age is saved
    is_view: bool = False  # then it is saved as a view of the tensor whose memory it has taken

    @property
    def name(self) -> str:
        return name_of((*self.path, (self.facet, self.key, 0)))

    def part_in(self, baseline: Baseline) -> Part | None:
        """Return the part that this stands for, or None if set-up has not built it."""
        with suppress(LookupError):
            node = baseline.nodes[id(baseline.find(self.path))]
            fits = {
                ATTRIBUTE: node.kind != Kind.HANDLE,
                ITEM: type(node.items) is dict,
                ITEMS: node.items is not None,
                VALUES: node.kind == Kind.VALUES,
            }
            return Part(node, self.facet, self.key) if fits[self.facet] else None
        return None


@dataclass
class Changes:
    """One rank's changes. The tensors are the live ones, until a checkpoint copies them."""

    index: dict[str, Any]
    content: bytes
    tensors: list[Any]
    sharded: list[Any] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        return [Entry(*entry) for entry in self.index["entries"]]

    @property
    def lost(self) -> list[Finding]:
        """What has changed, and could not be saved."""
        return [Finding(Result(result), text) for result, text in self.index["lost"]]

    def on_cpu(self) -> "Changes":
        """Return these changes with copies of the tensors, which training will not alter."""
        copies = [tensor.detach().to("cpu", copy=True) for tensor in self.tensors]
        return replace(self, tensors=copies)

    def gathered(self, team: Team) -> list[dict[str, Any]]:
        """Return every rank's changes as plain data. What equals rank 0's is stored once."""
        digests = list(map(digest_of, self.tensors)) if team.size > 1 else []
        firsts = {digest: place for place, digest in enumerate(team.gather(digests)[0])}
        tensors = [
            firsts[digest] if digest in firsts else tensor.detach().to("cpu", copy=True)
            for tensor, digest in zip(self.tensors, digests, strict=False)
        ]
        index, content = as_tensor(pickle.dumps(self.index)), as_tensor(self.content)
        parts = team.gather({"index": index, "content": content, "tensors": tensors})
        if team.rank == 0:
            parts[0]["tensors"] = [tensor.detach() for tensor in self.tensors]
        return parts

    @classmethod
    def of_rank(cls, parts: Sequence[dict[str, Any]], rank: int) -> "Changes":
        """Read what `gathered` gave. A rank that was not there gets another's."""
        part, firsts = parts[rank % len(parts)], parts[0]["tensors"]
        tensors = [firsts[tensor] if type(tensor) is int else tensor for tensor in part["tensors"]]
        return cls(pickle.loads(as_bytes(part["index"])), as_bytes(part["content"]), tensors)


def is_clock(value: Any) -> bool:
    """Whether a value is a reading of `time.time`. A count of that size would be whole."""
    return (
        type(value) is float and not value.is_integer() and -1 < time.time() - value < _OLDEST_CLOCK
    )
