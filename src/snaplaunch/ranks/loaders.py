"""Bring a framework's data loaders back to the middle of an epoch.

A loader cannot say where it is. But an epoch's batches follow from the random generators at its
start. So a resume puts those back, starts the epoch again, and throws away the batches it has had.
"""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from snaplaunch.common.errors import Warn
from snaplaunch.ranks import workers
from snaplaunch.ranks.attributes import Attributes, Saved
from snaplaunch.ranks.patching import Call, wrapping
from snaplaunch.ranks.seeding import Generators, generators_restored
from snaplaunch.ranks.torch_private import forget_workers, iterator_of

_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset", "collate_fn", "transform")


@dataclass(frozen=True)
class Position:
    """Where one rank stands in an epoch."""

    at_start: Generators  # as the iterator was made
    parts: Saved  # the loaders' own state at that time
    had_workers: bool  # persistent ones, from an earlier epoch
    at_first_batch: Generators | None = None
    batches: int = 0
    # A loader that is one batch ahead has drawn that batch's numbers along with the last few.
    at_last_batches: Generators | None = None
    last_batches: int = 0
    parts_now: Saved | None = None
    others_with_workers: Sequence[object] = ()  # such as the validation's, by `_likeness`

    def as_dict(self) -> dict[str, Any]:
        return {
            name: value.as_dict() if isinstance(value, Generators) else value
            for name, value in vars(self).items()
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Position":
        names = (name for name in ("at_start", "at_first_batch", "at_last_batches") if fields[name])
        generators: dict[str, Any] = {name: Generators(**fields[name]) for name in names}
        return cls(**fields | generators)


class Loaders:
    """The training data of one call of a framework's loop."""

    def __init__(self, is_fast: bool, caveat: Warn) -> None:
        self._is_fast, self._caveat = is_fast, caveat
        self._loaders: Sequence[Any] = ()
        self.parts: dict[str, object] = {}
        self._state = Attributes({})
        self._epoch: Position | None = None
        self._at_first_batch: Generators | None = None
        self._at_last_batches: Generators | None = None
        self._last_batches = self._unloaded = 0
        self._others: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._to_warm: set[object] = set()
        self.batches = 0
        self.wanted: Position | None = None

    def begin_epoch(self, loaders: Sequence[Any]) -> None:
        """Call this just before the framework makes its iterator."""
        if list(map(id, loaders)) != list(map(id, self._loaders)):
            self._adopt(loaders)
        plain = [getattr(loader, "base_dataloader", loader) for loader in loaders]
        if wanted := self.wanted:
            for loader in plain if wanted.had_workers else ():
                _warm(loader)
            self._state.restore(wanted.parts)
            wanted.at_start.restore()
            if self._is_fast and len(plain) == 1:
                self._unloaded = max(0, wanted.batches - wanted.last_batches - 1)
        had_workers = any(iterator_of(loader) is not None for loader in plain)
        self._epoch = Position(Generators.now(), self._state.changed(), had_workers)
        self.batches = 0

    def _adopt(self, loaders: Sequence[Any]) -> None:
        self._loaders = loaders
        self.parts = _parts_of(loaders)
        self._state = Attributes(self.parts, spared=("iteration",), shallow=True)
        if len(loaders) > 1:
            self._caveat("it trains on several data loaders, whose order a resume may not repeat.")
        for loader in loaders:
            dataset = getattr(loader, "dataset", loader)
            if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
                self._caveat(
                    "its data is a stream. A resume reads the epoch again up to where it was, "
                    "which is exact only if the stream gives the same again."
                )
            elif self._is_fast and getattr(loader, "num_workers", None):
                self._caveat(
                    "with script_adapter=fast, the loader's workers draw other random numbers "
                    "in the epoch of a resume."
                )
            if getattr(loader, "persistent_workers", False):
                self._caveat(
                    "its loader has persistent workers, whose random generators cannot be saved. "
                    "That matters only if the data set draws random numbers."
                )

    def fetching(self, count: int, *, looks_ahead: bool = False) -> None:
        """Call this just before the framework takes some batches."""
        if self.batches == 0:
            self._at_first_batch = Generators.now()
        if looks_ahead:
            self._at_last_batches, self._last_batches = Generators.now(), count
        self.batches += count

    def position(self) -> Position:
        assert self._epoch
        warm = (loader for loader in self._others if iterator_of(loader) is not None)
        others = [*self._to_warm, *map(_likeness, warm)]
        position = replace(self._epoch, parts_now=self._state.changed(), others_with_workers=others)
        if self.batches == 0:
            return position
        return replace(
            position,
            at_first_batch=self._at_first_batch,
            batches=self.batches,
            at_last_batches=self._at_last_batches,
            last_batches=self._last_batches,
        )

    def catch_up(self, iterator: Iterator[Any]) -> None:
        """Take the batches that the epoch has had from the framework's new iterator."""
        wanted, self.wanted = self.wanted, None
        assert wanted
        if wanted.at_first_batch:
            wanted.at_first_batch.restore()
        _discard(iterator, wanted.batches - wanted.last_batches)
        if wanted.at_last_batches:
            wanted.at_last_batches.restore()
        _discard(iterator, wanted.last_batches)
        self._state.restore(wanted.parts_now or {})
        self.batches, self._unloaded = wanted.batches, 0
        self._to_warm = set(wanted.others_with_workers)
        self._at_first_batch = wanted.at_first_batch
        self._at_last_batches, self._last_batches = wanted.at_last_batches, wanted.last_batches

    @contextmanager
    def watched(self) -> Iterator[None]:
        with wrapping(DataLoader, "__iter__", self._iterate):
            yield

    def _iterate(self, original: Call, loader: DataLoader[Any]) -> Iterator[Any]:
        is_ours = any(loader is getattr(own, "base_dataloader", own) for own in self._loaders)
        if not is_ours and loader.persistent_workers:
            self._others.add(loader)
            if _likeness(loader) in self._to_warm:
                self._to_warm.remove(_likeness(loader))
                _warm(loader)
        if not (is_ours and self._unloaded) or isinstance(loader.dataset, IterableDataset):
            return workers.start_own(original, loader)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        sampler = vars(loader)[name]
        vars(loader)[name] = _Skipping(sampler, lambda: self._unloaded)
        try:
            forget_workers(loader)
            loaded = workers.start_own(original, loader)
        finally:
            vars(loader)[name] = sampler
        return itertools.chain(itertools.repeat(None, self._unloaded), loaded)


@dataclass(frozen=True)
class _Skipping:
    """A sampler without its first indices. Persistent workers keep it for later epochs too."""

    sampler: Iterable[Any]
    count: Callable[[], int]

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self.count(), None)


def _warm(loader: Any) -> None:
    """Start persistent workers early, since that draws a number which a later epoch does not."""
    if getattr(loader, "persistent_workers", False) and iterator_of(loader) is None:
        with generators_restored():
            iter(loader)


def _likeness(loader: DataLoader[Any]) -> object:
    """Return a key that identifies a loader in another attempt."""
    dataset = loader.dataset
    return type(dataset).__name__, len(dataset) if isinstance(dataset, Sized) else None


def _discard(iterator: Iterator[Any], count: int) -> None:
    for _ in range(count):
        next(iterator, None)


def _parts_of(loaders: Sequence[Any]) -> dict[str, object]:
    """Return, by path, the loaders and the samplers, data sets and collators inside them."""
    parts: dict[str, object] = {}
    pending = [(str(number), loader) for number, loader in enumerate(loaders)]
    for name, part in pending:
        if all(part is not known for known in parts.values()):
            parts[name] = part
            inner = getattr(part, "__dict__", {})
            pending += [(f"{name}.{key}", inner[key]) for key in _PARTS if key in inner]
    return parts
