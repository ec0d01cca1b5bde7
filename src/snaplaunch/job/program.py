"""The kinds of program that a rank can be, and what runner and agent may expect of each."""

from abc import ABC, abstractmethod

from snaplaunch.client import Heartbeat
from snaplaunch.runs.attempts import RankRecord, RankView
from snaplaunch.runs.history import Outcome


class Program(ABC):
    listens: bool
    """Whether it ends by itself when it is asked to. Any other is stopped by a signal."""

    sends_heartbeats: bool
    """Whether it sends heartbeats. What any other does can only be guessed from its output."""

    saves_with_us: bool
    """Whether it resumes from the run's checkpoints."""

    writes_metrics: bool
    """Whether it keeps metrics.jsonl. For any other, the agent does."""

    can_shrink = False
    """Whether it takes a smaller micro-batch when it is told to."""

    start_up_grace = 0
    """Seconds after a request to stop at which one that is still starting is aborted."""

    @abstractmethod
    def has_finished(self, view: RankView | None, record: RankRecord | None) -> bool:
        """Whether a rank did all its work, by its agent's view and by its own record."""


class PlainScript(Program):
    """A script that knows nothing of snaplaunch."""

    listens = sends_heartbeats = saves_with_us = writes_metrics = False

    def has_finished(self, view: RankView | None, record: RankRecord | None) -> bool:
        return view is not None and view.exited_cleanly and not view.told_to_stop


class AdaptedScript(PlainScript):
    """A script whose framework has an adapter. Outside that framework's loop it is plain."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.sends_heartbeats, self.saves_with_us = heartbeat.in_loop, heartbeat.saving
        self.listens = heartbeat.in_loop and heartbeat.saving

    def has_finished(self, view: RankView | None, record: RankRecord | None) -> bool:
        return record is None and super().has_finished(view, record)  # only a stop leaves one


class SessionScript(Program):
    """A script that has opened a `Session`. It may have work left after that has closed."""

    listens = sends_heartbeats = saves_with_us = writes_metrics = True
    start_up_grace = 15  # it may be in a long step of a loop of its own, and not have shown that

    def has_finished(self, view: RankView | None, record: RankRecord | None) -> bool:
        return _says_finished(record) and view is not None and view.exited_cleanly


class BuiltInLoop(Program):
    """Our own loop, which listens from its start and does nothing outside its session."""

    listens = sends_heartbeats = saves_with_us = writes_metrics = can_shrink = True
    start_up_grace = 3

    def has_finished(self, view: RankView | None, record: RankRecord | None) -> bool:
        return _says_finished(record)


def program_of(built_in: bool, heartbeat: Heartbeat = Heartbeat()) -> Program:  # noqa: B008 (it is frozen)
    """Return a rank's kind, which can change: a script is plain until its first heartbeat."""
    if built_in:
        return BuiltInLoop()
    if heartbeat.fits:
        return AdaptedScript(heartbeat)
    return SessionScript() if heartbeat.ticks else PlainScript()


def _says_finished(record: RankRecord | None) -> bool:
    return record is not None and record.outcome == Outcome.FINISHED
