"""The folder of one attempt, where runner, agents and ranks leave records for each other."""

import re
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from snaplaunch.client import Heartbeat, Role, Spent
from snaplaunch.common.records import names_in, read_if_whole, write_record
from snaplaunch.runs.checks import Check
from snaplaunch.runs.failures import Failure
from snaplaunch.runs.history import Gpu, Outcome

T = TypeVar("T")

TIME_LIMIT = "time limit"
CANCELLED = "cancelled"
PRUNED = "pruned"


@dataclass(frozen=True)
class Stop:
    """A request to save and stop. A warning alone leaves an unchanged script running."""

    reason: str
    signal: int
    is_warning: bool = False

    @classmethod
    def by_signal(cls, number: int) -> "Stop":
        return cls(signal.Signals(number).name, number)


@dataclass(frozen=True)
class RankRecord:
    """A session's own account of how it ended."""

    outcome: Outcome
    step: int
    time: float
    failure: Failure | None = None


@dataclass(frozen=True)
class RankView:
    """A rank as its agent sees it."""

    rank: int
    pid: int
    post: Heartbeat = Heartbeat()
    output_bytes: int = 0
    suspended: bool = False
    in_debugger: bool = False
    will_stop: bool = False  # by itself, when it is asked to
    told_to_stop: bool = False
    killed_by_agent: bool = False
    oom_killed: bool = False
    exit_code: int | None = None
    ended: float | None = None
    stderr: str = ""
    stack: str = ""
    spent: Spent = Spent()

    @property
    def role(self) -> Role:
        return self.post.role

    @property
    def condition(self) -> tuple[object, ...]:
        """The fields that seldom change, and that the runner must hear of at once."""
        waits = self.suspended, self.in_debugger
        ends = self.will_stop, self.told_to_stop, self.exit_code, len(self.stack)
        return self.role, self.post.training, *waits, *ends

    @property
    def exited_cleanly(self) -> bool:
        return self.exit_code == 0 and not self.killed_by_agent


@dataclass(frozen=True)
class NodeRecord:
    node: int
    host: str
    pid: int
    ranks: list[RankView] = field(default_factory=list)
    failure: Failure | None = None
    ended: bool = False
    threads: int | None = None  # of each rank
    logged_steps: list[int] = field(default_factory=list)  # a script's first and highest, if any
    opening: dict[str, list[int]] = field(default_factory=dict)  # see `runs.openings`
    caveats: list[str] = field(default_factory=list)  # why an adapter cannot resume exactly
    check: Check | None = None
    unwritten_from: int | None = None  # the first step whose metrics are only in memory
    ticks: int = 0  # the agent's own heartbeats, while it waits for a tracker or for disk space
    time: float = 0  # by the node's own clock
    gpus: list[Gpu] = field(default_factory=list)
    storage_fault: str = ""  # what the file system said, if it has just failed


@dataclass(frozen=True)
class Address:
    host: str
    port: int


class AttemptFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> set[str]:
        return set(names_in(self.path))

    def read(self, name: str, cls: type[T]) -> T | None:
        return read_if_whole(self.path / name, cls)

    def write_file(self, name: str, record: Any = None) -> None:
        with suppress(OSError):
            write_record(self.path / name, record, durable=False)

    def flag(self, name: str) -> None:
        """Set the flag `abort` (end all ranks), `hang` (dump stacks first) or `kill` (at once)."""
        if name not in self.names():
            self.write_file(name)

    def request_stop(self, stop: Stop) -> None:
        name = "warning.json" if stop.is_warning else "stop.json"
        if name not in self.names():
            self.write_file(name, stop)

    def is_stopping(self) -> bool:
        return bool(self.names() & {"warning.json", "stop.json"})

    def stops(self) -> list[Stop]:
        """The requests so far, the warning first."""
        names = self.names()
        found = (self.read(name, Stop) for name in ("warning.json", "stop.json") if name in names)
        return [stop for stop in found if stop]

    def rank_file(self, rank: int) -> Path:
        return self.path / record_name("rank", rank)

    def trace_file(self, rank: int) -> Path:
        return self.path / f"trace_{rank}.jsonl"

    def rank_records(self) -> dict[int, RankRecord]:
        return self._numbered("rank", RankRecord)

    def node_records(self) -> list[NodeRecord]:
        return list(self._numbered("node", NodeRecord).values())

    def _numbered(self, kind: str, cls: type[T]) -> dict[int, T]:
        matches = (re.fullmatch(rf"{kind}_(\d+)\.json", name) for name in self.names())
        found = {int(match[1]): self.read(match[0], cls) for match in matches if match}
        return {number: record for number in sorted(found) if (record := found[number])}


def record_name(kind: str, number: int) -> str:
    """Return a record's file name. `kind` is `rank`, `node`, or `ready` for a node's address."""
    return f"{kind}_{number}.json"
