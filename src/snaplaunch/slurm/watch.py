"""Follow the status of runs over time. Everything that waits for a run is a loop over `watch`."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from snaplaunch.common.backoff import Backoff, scaled
from snaplaunch.common.processes import Alive, Owner
from snaplaunch.common.records import read_if_whole
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History, Submission
from snaplaunch.runs.state import Status, status_of
from snaplaunch.slurm.observer import Observer

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class Poll:
    """The runs at one moment."""

    statuses: list[Status]
    observer: Observer  # it keeps Slurm's answers of that moment

    @property
    def all_ended(self) -> bool:
        return not any(status.is_live for status in self.statuses)


def watch(runs: Sequence[Run]) -> Iterator[Poll]:
    """Yield the latest poll ten times a second, without end, so the caller can check other things.

    The same object comes again until there is a new poll. Polls back off, and start again when a
    run's history changes. They are rarer if a run is on Slurm, since each then calls squeue.
    """
    reads, queries = Backoff(0.2, 3), Backoff(2, 60, share=2)
    poll, known = None, None
    while True:
        if reads.is_due() or poll is None:
            histories = [read_if_whole(run.history_file, History) for run in runs]
            if histories != known:
                known = histories
                reads.reset()
                queries.reset()
            if queries.is_due() or poll is None or not any(map(_is_on_slurm, histories)):
                observer = Observer()
                poll = Poll([status_of(run, observer) for run in runs], observer)
        yield poll
        time.sleep(_TICK_SECONDS)


def wait_until_ended(runs: Sequence[Run]) -> list[Status]:
    """Return the runs' statuses once none of them is live."""
    return next(poll.statuses for poll in watch(runs) if poll.all_ended)


def _is_on_slurm(history: History | None) -> bool:
    return bool(history and history.submissions and history.submission.on_slurm)


class _Between(Observer):
    """An observer that is used again while its answer from Slurm grows old.

    A job that it was not asked about at first has been submitted or started since, and so is alive.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_old = False
        self._asked: set[object] = set()

    def alive(self, owner: Owner) -> Alive:
        return (bool(owner.job_id) and self._is_new(owner)) or super().alive(owner)

    def has_jobs(self, submission: Submission) -> Alive:
        return self._is_new(tuple(submission.job_ids)) or super().has_jobs(submission)

    def _is_new(self, key: object) -> bool:
        if not self.is_old:
            self._asked.add(key)
        return key not in self._asked


def steady_polls(find: Callable[[], Sequence[Run]]) -> Iterator[Poll]:
    """Yield a poll each second, of whatever runs there are, for a command that may run for days."""
    queries, observer = Backoff(30, 30), _Between()
    while True:
        start = time.monotonic()
        observer = _Between() if queries.is_due() else observer
        poll = Poll([status_of(run, observer) for run in find()], observer)
        observer.is_old, took = True, time.monotonic() - start
        yield poll
        time.sleep(max(scaled(1), 10 * took))  # thousands of runs are read less often
