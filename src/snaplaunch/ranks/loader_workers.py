"""Have the workers of a script's own loaders outlast the signal that asks a job to stop."""

import atexit
import multiprocessing
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from snaplaunch.ranks import workers
from snaplaunch.ranks.patching import Call
from snaplaunch.ranks.seeding import Generators
from snaplaunch.ranks.torch_private import end_workers, forget_workers, iterator_of

_iterators: "weakref.WeakSet[Any]" = weakref.WeakSet()
_workers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def start(iterate: Call, loader: DataLoader[Any]) -> Iterator[Any]:
    """Return an iterator whose workers ignore stop signals. `iterate` is the loader's own."""
    if not loader.num_workers or iterator_of(loader) is not None:
        iterator: Iterator[Any] = iterate(loader)
        return iterator
    generators, own = Generators.now(), loader.generator and loader.generator.get_state()

    def afresh() -> DataLoader[Any]:
        forget_workers(loader)
        generators.restore()
        if loader.generator:
            loader.generator.set_state(own)
        return loader

    others = set(multiprocessing.active_children())
    iterator = workers.start(afresh, iterate)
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
