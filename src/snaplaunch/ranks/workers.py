"""Loader workers that outlast Slurm's SIGTERM, which goes to every process of a job.

A worker that died of it would make its rank raise, perhaps in the middle of the last checkpoint.
The price is that they must be ended explicitly, since Python's own clean-up relies on SIGTERM.
"""

import atexit
import itertools
import multiprocessing
import signal
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.synchronize import Semaphore
from typing import Any

from torch.utils.data import DataLoader

from snaplaunch.client import STOP_SIGNALS
from snaplaunch.ranks.patching import Call
from snaplaunch.ranks.seeding import Generators
from snaplaunch.ranks.torch_private import end_workers, forget_workers, iterator_of

_START_SECONDS = 3
_iterators: "weakref.WeakSet[Any]" = weakref.WeakSet()
_workers: "weakref.WeakSet[Any]" = weakref.WeakSet()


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


def start_own(iterate: Call, loader: DataLoader[Any]) -> Iterator[Any]:
    """Start the workers of a script's own loader. `iterate` is its original `__iter__`."""
    if not loader.num_workers or iterator_of(loader) is not None:
        iterator: Iterator[Any] = iterate(loader)
        return iterator
    generators, own = Generators.now(), loader.generator and loader.generator.get_state()

    tries = itertools.count()

    def afresh() -> DataLoader[Any]:
        if next(tries):
            forget_workers(loader)
            generators.restore()
            if loader.generator:
                loader.generator.set_state(own)
        return loader

    others = set(multiprocessing.active_children())
    iterator = start(afresh, iterate)
    _iterators.add(iterator)
    _workers.update(set(multiprocessing.active_children()) - others)
    atexit.unregister(_end_workers)
    atexit.register(_end_workers)  # the last to register is the first to run
    return iterator


def _end_workers() -> None:
    """Kill the workers at exit. Python would send them SIGTERM, and then wait for ever."""
    for iterator in list(_iterators):
        end_workers(iterator)
    for worker in list(_workers):
        worker.kill()
