"""Loader workers that outlast Slurm's SIGTERM, which goes to every process of a job.

A worker that died of it would make its rank raise, perhaps in the middle of the last checkpoint.
The price is that they must be ended explicitly, since Python's own clean-up relies on SIGTERM.
"""

import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@dataclass(frozen=True)
class IgnoreStopSignals:
    then: Callable[[int], None] | None = None

    def __call__(self, worker: int) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if self.then:
            self.then(worker)


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    """Start workers with the signals blocked, to cover the time until they ignore them."""
    loader.worker_init_fn = IgnoreStopSignals(loader.worker_init_fn)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shut_down(iterator: object) -> None:
    processes = getattr(iterator, "_workers", ())
    if processes:
        iterator._shutdown_workers()  # type: ignore[attr-defined]
    for process in processes:
        process.kill()
