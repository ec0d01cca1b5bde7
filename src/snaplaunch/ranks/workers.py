"""Loader workers that outlast Slurm's SIGTERM, which goes to every process of a job.

A worker that died of it would make its rank raise, perhaps in the middle of the last checkpoint.
The price is that they must be ended explicitly, since Python's own clean-up relies on SIGTERM.
"""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.synchronize import Semaphore
from typing import Any

from torch.utils.data import DataLoader

from snaplaunch.client import STOP_SIGNALS
from snaplaunch.ranks.torch_private import end_workers

_START_SECONDS = 3


@dataclass(frozen=True)
class IgnoreStopSignals:
    then: Callable[[int], None] | None = None
    awake: Semaphore | None = None

    def __call__(self, worker: int) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if self.awake:
            self.awake.release()
        if self.then:
            self.then(worker)


def start(
    make_loader: Callable[[], DataLoader[Any]],
    iterate: Callable[[DataLoader[Any]], Iterator[Any]] = iter,
) -> Iterator[Any]:
    """Start the workers, and start them again if one hangs before it has done anything.

    A child deadlocks if another thread held a lock at the fork. With Python 3.11, the threads of a
    process group take such a lock just after each collective.
    """
    timeout = _START_SECONDS
    while True:
        loader = make_loader()
        context = loader.multiprocessing_context or multiprocessing
        awake = context.Semaphore(0) if context.get_start_method() == "fork" else None
        iterator = _iterate(loader, iterate, awake)
        if not awake or all(awake.acquire(timeout=timeout) for _ in range(loader.num_workers)):
            return iterator
        end_workers(iterator)
        timeout *= 2


def _iterate(
    loader: DataLoader[Any],
    iterate: Callable[[DataLoader[Any]], Iterator[Any]],
    awake: Semaphore | None,
) -> Iterator[Any]:
    """Make the iterator with stop signals blocked, to cover the time until workers ignore them."""
    own = loader.worker_init_fn
    loader.worker_init_fn = IgnoreStopSignals(own, awake)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return iterate(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        loader.worker_init_fn = own
