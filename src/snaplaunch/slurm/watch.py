"""Follow the status of runs over time. Everything that waits for a run is a loop over `watch`."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from snaplaunch.common.backoff import Backoff
from snaplaunch.common.records import read_if_whole
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History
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
