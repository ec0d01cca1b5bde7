"""A process's place in the run, and the environments of the tasks that it starts."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from snaplaunch.runs import variables

SPAN = "_SNAPLAUNCH_SPAN"  # the first rank that a process stands for, and the end
SERVER = "_SNAPLAUNCH_SERVER"  # the process id of this rank's relay
_AT_START = "_SNAPLAUNCH_AT_START"  # a checksum of each variable as the rank got it


@dataclass(frozen=True)
class Place:
    """What the agent tells a shell script's rank."""

    folder: str  # of the attempt's steps
    rank: int
    ranks: int
    hosts: list[str]  # one for each node
    tasks: str  # as in `ScriptSpec`
    as_rank: dict[str, str]  # the variables of a task that is one rank
    as_node: dict[str, str]  # and of one that stands for a node

    @classmethod
    def here(cls) -> Place:
        return cls(**json.loads(os.environ[variables.RELAY]))

    @property
    def per_node(self) -> int:
        return self.ranks // len(self.hosts)

    @property
    def span(self) -> range:
        """The ranks that this process stands for. In a script that each rank runs, that is one."""
        first, end = os.environ.get(SPAN, f"{self.rank} {self.rank + 1}").split()
        return range(int(first), int(end))

    def file(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def for_task(self, given: Mapping[str, str], span: range) -> dict[str, str]:
        own = self.as_rank if len(span) == 1 else self.as_node if len(span) == self.per_node else {}
        return {**given, **own, SPAN: f"{span.start} {span.stop}"}


def note_start() -> None:
    os.environ[_AT_START] = json.dumps({name: _checksum(name) for name in os.environ})


def changes() -> dict[str, str | None]:
    """Return what the script has done to its variables. Another rank keeps its own for the rest."""
    before = json.loads(os.environ[_AT_START])
    names = (name for name in {*before, *os.environ} if not name.startswith("_SNAPLAUNCH_"))
    return {name: os.environ.get(name) for name in names if before.get(name) != _checksum(name)}


def with_changes(changed: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**os.environ, **changed}.items() if value is not None}


def _checksum(name: str) -> int | None:
    return zlib.crc32(os.fsencode(os.environ[name])) if name in os.environ else None
