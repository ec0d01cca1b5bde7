"""The folder of one attempt, where runner, agents and ranks leave word for each other."""

import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.runs.board import Post
from snaplaunch.runs.failures import Failure
from snaplaunch.runs.storage import names_in, read_if_whole, write_record

TIME_LIMIT = "time limit"
CANCELLED = "cancelled"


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

    outcome: str  # finished, interrupted or failed
    step: int
    time: float
    failure: Failure | None = None


@dataclass(frozen=True)
class RankView:
    """A rank as its agent sees it."""

    rank: int
    pid: int
    post: Post = Post()
    output_bytes: int = 0
    suspended: bool = False
    told_to_stop: bool = False
    killed_by_agent: bool = False
    oom_killed: bool = False
    exit_code: int | None = None
    ended: float | None = None
    stderr: str = ""
    stack: str = ""

    @property
    def has_session(self) -> bool:
        return self.post.ticks > 0


@dataclass(frozen=True)
class NodeRecord:
    node: int
    host: str
    pid: int
    ranks: list[RankView] = field(default_factory=list)
    failure: Failure | None = None
    ended: bool = False


@dataclass(frozen=True)
class Address:
    host: str
    port: int


@dataclass(frozen=True)
class AttemptFolder:
    path: Path

    def names(self) -> set[str]:
        return set(names_in(self.path))

    def flag(self, name: str) -> None:
        """Raise `abort` (end all ranks now) or `hang` (dump their stacks first)."""
        with suppress(OSError):
            (self.path / name).touch()

    def request_stop(self, stop: Stop) -> None:
        name = "warning.json" if stop.is_warning else "stop.json"
        if name not in self.names():
            with suppress(OSError):  # whoever asks will ask again
                write_record(self.path / name, stop, durable=False)

    def stops(self) -> list[Stop]:
        """The requests so far, the warning first."""
        names = self.names()
        found = (
            read_if_whole(self.path / name, Stop)
            for name in ("warning.json", "stop.json")
            if name in names
        )
        return [stop for stop in found if stop]

    def rank_file(self, rank: int) -> Path:
        return self.path / f"rank_{rank}.json"

    def node_file(self, node: int) -> Path:
        return self.path / f"node_{node}.json"

    def ready_file(self, node: int) -> Path:
        return self.path / f"ready_{node}.json"

    def rank_records(self) -> dict[int, RankRecord]:
        found = {
            int(path.stem.removeprefix("rank_")): read_if_whole(path, RankRecord)
            for path in self.path.glob("rank_*.json")
        }
        return {rank: record for rank, record in found.items() if record}

    def node_records(self) -> list[NodeRecord]:
        found = (read_if_whole(path, NodeRecord) for path in self.path.glob("node_*.json"))
        return sorted((record for record in found if record), key=lambda record: record.node)
