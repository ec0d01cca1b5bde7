"""One pass over a loader, which knows its position and can start at one."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from snaplaunch.ranks import workers
from snaplaunch.ranks.check import steps
from snaplaunch.ranks.digests import Sketch
from snaplaunch.ranks.loading import state
from snaplaunch.ranks.loading.in_workers import Reporting, Worker
from snaplaunch.ranks.loading.order import Order
from snaplaunch.ranks.loading.state import Draws, LoaderState, Values
from snaplaunch.ranks.seeding import Generators, generators_restored
from snaplaunch.ranks.torch_private import end_workers, forget_workers, iterator_of, uncount_batch
from snaplaunch.runs.checks import Finding, Result

Saved = dict[str, Any]
Iterate = Callable[[Any], Iterator[Any]]


@dataclass
class Position:
    """Where a pass stands. A checkpoint holds its fields."""

    batches: int
    at_start: Values = field(default_factory=dict)
    now: Values = field(default_factory=dict)
    draws: dict[Any, dict[int, bytes]] = field(default_factory=dict)
    reloads: bool = True  # whether its batches must be loaded again, and not skipped
    forks: bool = True  # false if it found its persistent workers running
    workers: list[Any] = field(default_factory=list)  # as at its start if it reloads, else as now
    last: Any = None  # a sketch of the last batch if it reloads, and else of its indices
    waiting: Any = None  # that batch itself, if a trainer has fetched it ahead


class Feed:
    """What lasts from one pass over a loader to the next. It must not keep the loader alive."""

    def __init__(self, loader: Any, *, is_torchs: bool) -> None:
        """`is_torchs` says that torch's own `__iter__` makes the loader's iterators."""
        self.is_torchs = is_torchs
        self.is_stream = not is_torchs or isinstance(loader.dataset, IterableDataset)
        self.count = loader.num_workers if is_torchs else 0
        self.is_persistent = bool(self.count and loader.persistent_workers)
        self.passes: list[weakref.ref[Pass]] = []
        self.order: Order | None = None
        self._copies: Values = {}
        self._first = self.state(loader).now()
        self._at_fork: tuple[Saved, Values] | None = None
        self._inherited: list[Worker] | None = None  # from a checkpoint, for the next pass
        self._epochs: Values = {}
        self.example: list[Any] = []  # a batch that was trained on, if `Pass.on_batch` keeps one
        self.longest = 0  # the most batches that a pass had given by then

    def state(self, loader: Any) -> LoaderState:
        return LoaderState(loader, self._copies, lazy_data=not (self.is_stream or self.count))

    def changed(self, values: Values, *others: Values) -> Values:
        """Return those of the loader's values that set-up does not give it."""
        return state.changed(values, self._first, *others)

    def live_passes(self) -> list["Pass"]:
        self.passes = [known for known in self.passes if (live := known()) and not live.is_over]
        return [live for known in self.passes if (live := known())]

    def save(self, loader: Any) -> Saved:
        has_workers = self._inherited is not None or iterator_of(loader) is not None
        if not (self.is_persistent and has_workers):
            return {}
        return {"at_fork": self._at_fork, "workers": list(map(tuple, self._next_workers()))}

    def restore(self, saved: Saved) -> None:
        if self.is_persistent and len(saved.get("workers", ())) == self.count:
            self._at_fork = saved["at_fork"]
            self._inherited = [Worker(*worker) for worker in saved["workers"]]

    def _next_workers(self) -> list[Worker]:
        if self._inherited is not None or self.order is None:
            return self._inherited or [Worker()] * self.count
        return self.order.workers_after(is_stream=self.is_stream)

    def count_epochs_on(self, position: Position) -> None:
        """Keep `set_epoch` from going back, as it would if the script counts in a variable."""
        self._epochs = {
            path: epoch
            for path, epoch in position.at_start.items()
            if path[-1:] == ("epoch",)
            and type(epoch) is int
            and epoch > self._first.get(path, epoch)
        }

    def begin(self, loader: Any, position: Position | None, iterate: Iterate) -> bool:
        """Prepare the loader for a new pass, and return whether that will start workers."""
        if self._epochs and not position:
            now = self.state(loader).numbers()
            self._epochs = {
                path: max(now.get(path, 0), old + 1) for path, old in self._epochs.items()
            }
            state.apply(loader, self._epochs)
        running = self.is_persistent and iterator_of(loader) is not None
        if running and (self._at_fork is None or (position and position.forks)):
            end_workers(iterator_of(loader))
            forget_workers(loader)
            running = False
        if not running and self._inherited and not (position and position.forks):
            self._fork_as_before(loader, iterate)
            running = True
        if position:
            state.apply(loader, position.at_start)
        if self.is_persistent and not running:
            self._at_fork = Generators.now().as_dict(), self.changed(self.state(loader).now())
        return not running

    def _fork_as_before(self, loader: Any, iterate: Iterate) -> None:
        """Start persistent workers with the seed and the data set that their forerunners got."""
        assert self._at_fork
        (generators, values), now = self._at_fork, self.state(loader).now()
        self.order = None
        with generators_restored():
            Generators(**generators).restore()
            state.apply(loader, self.changed(self._first, now) | values)
            workers.start_own(partial(self.start, iterate=iterate), loader)
        state.apply(loader, self.changed(now, values))

    def new_order(self, draws: Draws, position: Position | None, forks: bool) -> Order:
        found = [Worker()] * self.count if forks else self._next_workers()
        unset = bool(self._inherited or (self.order and self.order.unset)) and not forks
        if position and len(position.workers) == self.count:
            found, unset = [Worker(*worker) for worker in position.workers], True
        skipped = position.batches if position and not position.reloads else 0
        self.order, self._inherited = Order(draws, found, sets_workers=unset, skipped=skipped), None
        return self.order

    def start(self, loader: DataLoader[Any], iterate: Iterate) -> Iterator[Any]:
        """Make torch's iterator, with the indices and the workers under our watch."""
        own, name = vars(loader), "sampler" if loader.batch_sampler is None else "batch_sampler"
        theirs = {key: own[key] for key in (name, "worker_init_fn")}
        own[name] = _Indices(own[name], self)
        own["worker_init_fn"] = Reporting(loader.worker_init_fn, self.is_persistent)
        try:
            return iterate(loader)
        finally:
            own.update(theirs)


@dataclass(frozen=True)
class _Indices:
    """Takes a sampler's place. Persistent workers' iterator keeps it for the later passes."""

    inner: Any
    feed: Feed

    def __iter__(self) -> Iterator[Any]:
        return self.feed.order.indices(self.inner) if self.feed.order else iter(())

    def __len__(self) -> int:
        return len(self.inner)


class Pass(Iterator[Any]):
    """Takes the place of a loader's iterator.

    A trainer's pass `is_led`: it resumes as the trainer asks for the batches that it has had, and
    gives None for those that it skips.
    """

    resumes_by_itself = True  # the capture leaves a generator alone that holds such an iterator
    on_batch: ClassVar[Callable[[Feed, int, Any], None] | None] = None
    _all: ClassVar["weakref.WeakKeyDictionary[Pass, None]"] = weakref.WeakKeyDictionary()
    loader: Any = None
    _instead: Iterator[Any] | None = None  # what it gives until it is started again

    def __init__(
        self,
        loader: Any,
        feed: Feed,
        iterate: Iterate,
        position: Position | None = None,
        *,
        is_led: bool = False,
        reloads: bool = False,
    ) -> None:
        self.loader, self._feed, self._iterate = loader, feed, iterate
        self._is_led, self._reloads = is_led, reloads or feed.is_stream
        self.trains = False  # whether its last batch was taken with gradients on
        self._inner: Any = None
        others = (known for known in feed.passes if known() not in (None, self))
        feed.passes, self._all[self] = [*others, weakref.ref(self)], None
        self._start(position)

    @classmethod
    def all(cls) -> list["Pass"]:
        """Return the passes that exist, the oldest first."""
        return list(cls._all)

    @classmethod
    def idle(cls, batches: Iterable[Any] = ()) -> "Pass":
        """Return a pass over no loader yet."""
        new = cls.__new__(cls)
        new.give(iter(batches))
        cls._all[new] = None
        return new

    def give(self, batches: Iterator[Any]) -> None:
        """Give these in place of the loader's batches."""
        self._instead, self._inner, self.is_over = batches, None, True

    def _start(self, position: Position | None) -> None:
        loader, feed = self.loader, self._feed
        self._inner, self._instead, self._wanted = None, None, position
        self.batches, self.is_over = 0, False
        self._last: Any = None
        self._sketch: Sketch | None = None
        self._forks = feed.begin(loader, position, self._iterate)
        self._state = feed.state(loader)
        self._at_start = self._state.now()
        self._draws = Draws(position.draws if position else {})

        def start(loader: Any) -> Iterator[Any]:
            self._order = feed.new_order(self._draws, position, self._forks)
            return feed.start(loader, self._iterate) if feed.is_torchs else self._iterate(loader)

        with self._draws.at("start"):
            self._inner = workers.start_own(start, loader) if feed.count else start(loader)
        self._order.skip()
        for _ in range(self._order.idle_turns):
            next(self._inner)

    def __next__(self) -> Any:
        if self._instead is not None:
            return next(self._instead)
        wanted = self._wanted
        if wanted and not wanted.reloads and self.batches < wanted.batches:
            self.batches += 1
            self._last = wanted.waiting if self.batches == wanted.batches else None
            return self._last
        is_watched = self._reloads or (wanted and wanted.reloads)
        self.is_over = True
        with (
            self._draws.at(("batch", self.batches))
            if is_watched and not self._feed.count
            else nullcontext()
        ):
            batch = self._load()
        self.batches, self.is_over = self.batches + 1, False
        self._last, self.trains = batch if self._is_led else None, torch.is_grad_enabled()
        # A stream is sketched now, since the step may change the batch in place.
        self._sketch = Sketch().with_(batch) if self._reloads else None
        steps.note_batch(batch, None if self._feed.is_stream else self._order.last)
        if Pass.on_batch and self.trains:
            Pass.on_batch(self._feed, self.batches, batch)
        return batch

    def _load(self) -> Any:
        batch = next(self._inner)
        while self._feed.count:
            batch, worker, after, is_batch = batch
            self._order.workers[worker] = Worker(after)
            if is_batch:
                break
            uncount_batch(self._inner)
            batch = next(self._inner)
        if self._feed.is_torchs:
            self._order.take()
        return batch

    def __len__(self) -> int:
        return len(self.loader if self._inner is None else self._inner)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)

    @property
    def is_at_end(self) -> bool:
        """Whether it has given all its batches, though it may not have said so yet."""
        with suppress(TypeError):  # its sampler has no length
            return not self._feed.is_stream and self.batches >= len(self.loader)
        return False

    def position(self, *, is_ahead: bool = False) -> Saved:
        """`is_ahead` says that the last batch has been fetched, but not yet trained on."""
        now, order = self._state.now(), self._order
        last = self._sketch if self._reloads else Sketch().with_(order.last)
        return vars(
            Position(
                self.batches,
                self._feed.changed(self._at_start, now),
                state.changed(now, self._at_start),
                dict(self._draws.recorded),
                self._reloads,
                self._forks,
                list(map(tuple, order.workers_at_start if self._reloads else order.workers)),
                last and tuple(last),
                self._last if is_ahead and not self._reloads else None,
            )
        )

    def seek(self, position: Position) -> list[Finding]:
        """Go to a position, and return what shows that it is not the one that was saved."""
        if self._wanted is not position:
            self._start(position)
        if not position.reloads:
            self.batches = position.batches
        while self.batches < position.batches and next(self, self) is not self:
            pass
        return self.arrive()

    def arrive(self) -> list[Finding]:
        """End the replay, and compare the last batch with the one that was saved."""
        wanted, self._wanted = self._wanted, None
        self._draws.end_replay()
        if wanted is None:
            return []
        found = self._sketch if wanted.reloads else Sketch().with_(self._order.last)
        result = Result.MATCHED if self.batches == wanted.batches else Result.DIFFERS
        if found and wanted.last and result == Result.MATCHED:
            result = found.against(Sketch(*wanted.last))
        name = type(getattr(self.loader, "dataset", self.loader)).__name__
        problem = f"the loader of {name} gives other samples at batch {wanted.batches:,}"
        if result == Result.DIFFERS and not self._repeats():
            result, problem = Result.CLOSE, f"{problem}, as it draws them with no seed"
        state.apply(self.loader, wanted.now)
        return [] if result == Result.MATCHED else [Finding(result, problem)]

    def _repeats(self) -> bool:
        """Whether two passes from the same state begin alike. If not, nobody could resume one."""
        if not self._feed.is_torchs:
            return True
        twin, now, firsts = copy.copy(self.loader), self._state.now(), []
        forget_workers(twin)
        for _ in range(2):
            with generators_restored():
                sampler = twin.sampler if twin.batch_sampler is None else twin.batch_sampler
                iterator = self._iterate(twin) if self._feed.is_stream else iter(sampler)
                firsts.append(Sketch().with_([next(iterator, None) for _ in range(4)]))
            end_workers(iterator)
            forget_workers(twin)
            state.apply(twin, now)
        return firsts[0].against(firsts[1]) != Result.DIFFERS
