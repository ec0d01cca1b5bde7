"""The part that runs in a loader's worker: it sends its generators along with each batch."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from snaplaunch.ranks.loading.state import LoaderState, apply
from snaplaunch.ranks.patching import Call
from snaplaunch.ranks.seeding import GLOBALS, set_state, state_of
from snaplaunch.ranks.torch_private import wrap_fetchers


class Worker(NamedTuple):
    """What brings a worker to where it is."""

    state: bytes | None = None  # after its last batch that was used. None is that at its start
    abandoned: Sequence[Any] = ()  # the indices that it has loaded since, for passes cut short


@dataclass(frozen=True)
class Request:
    """Takes the place of a batch's indices. With no `worker`, it only takes up a turn."""

    worker: Worker | None = None
    indices: Any = None


@dataclass(frozen=True)
class Reporting:
    """A `worker_init_fn`. Each result then is (batch, worker, state, whether there is a batch)."""

    then: Callable[[int], None] | None
    is_persistent: bool

    def __call__(self, number: int) -> None:
        if self.then:
            self.then(number)
        wrap_fetchers(_Reporter(number, self.is_persistent).fetcher)


class _Reporter:
    def __init__(self, number: int, is_persistent: bool) -> None:
        information = get_worker_info()
        assert information
        self._number, self._is_persistent = number, is_persistent
        self._parts = SimpleNamespace(dataset=information.dataset, collate=None)
        self._is_stream = isinstance(information.dataset, IterableDataset)
        self._own: LoaderState | None = None
        self._at_start: bytes | None = None

    def fetcher(self, make: Call, dataset: Any, collate: Any) -> Any:
        """Return what loads the batches of a pass. A stream is opened once its state is set."""
        if dataset is not self._parts.dataset:  # of a loader inside the data set
            return make()
        self._parts.collate = collate
        self._at_start = self._at_start or self._state(LoaderState(self._parts))
        return SimpleNamespace(fetch=partial(self._fetch, SimpleNamespace(make=make, inner=None)))

    def _fetch(self, of_pass: SimpleNamespace, indices: Any) -> tuple[Any, int, bytes | None, bool]:
        abandoned: Sequence[Any] = ()
        if isinstance(indices, Request):
            if indices.worker is None:
                return None, self._number, None, False
            self._set(indices.worker.state or self._at_start)
            abandoned, indices = indices.worker.abandoned, indices.indices
        if of_pass.make is None:
            raise StopIteration
        of_pass.inner = of_pass.inner or of_pass.make()
        for earlier in abandoned:
            of_pass.inner.fetch(earlier)
        try:
            batch = of_pass.inner.fetch(indices)
        except StopIteration:
            if not (self._is_stream and self._is_persistent):
                raise
            of_pass.make = None  # the next pass begins with what the stream did at its end
            return None, self._number, self._state(LoaderState(self._parts)), False
        self._own = self._own or LoaderState(self._parts)  # the first batch may make a generator
        return batch, self._number, self._state(self._own), True

    def _state(self, own: LoaderState) -> bytes:
        values = own.of_generators() | (own.numbers() if self._is_stream else {})
        return pickle.dumps((list(map(state_of, GLOBALS)), values))

    def _set(self, state: bytes | None) -> None:
        assert state
        of_globals, values = pickle.loads(state)
        for generator, saved in zip(GLOBALS, of_globals, strict=True):
            set_state(generator, saved)
        apply(self._parts, values)
