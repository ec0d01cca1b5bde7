"""All loaders of a training loop: which there are, and which saved position belongs to which."""

import inspect
import itertools
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, get_worker_info

from snaplaunch.ranks import workers
from snaplaunch.ranks.capture.packing import packed, unpacked
from snaplaunch.ranks.loading import state
from snaplaunch.ranks.loading.passes import Feed, Iterate, Pass, Position, Saved
from snaplaunch.ranks.patching import wrap
from snaplaunch.ranks.seeding import generators_restored
from snaplaunch.ranks.torch_private import end_workers, forget_workers, iterator_of
from snaplaunch.runs.checks import Finding

Opener = Callable[[DataLoader[Any], Iterate], Iterator[Any]]

_feeds: "weakref.WeakKeyDictionary[Any, Feed]" = weakref.WeakKeyDictionary()


@cache
def install() -> None:
    """Patch DataLoader. Every pass is followed from now on, as a later loop may take it over."""
    wrap(DataLoader, "__iter__", _iterate)


def _iterate(original: Iterate, loader: DataLoader[Any]) -> Iterator[Any]:
    return (_openers[-1] if get_worker_info() is None else as_torch_does)(loader, original)


def as_torch_does(loader: DataLoader[Any], iterate: Iterate) -> Iterator[Any]:
    return iterate(loader)


def _followed(loader: DataLoader[Any], iterate: Iterate) -> Iterator[Any]:
    return Pass(loader, _feed_of(loader), iterate)


def _unfollowed(loader: DataLoader[Any], iterate: Iterate) -> Iterator[Any]:
    """Keep no position, as what wraps the loader is read again. Persistent workers need a pass."""
    if loader.persistent_workers:
        return _followed(loader, iterate)
    return workers.start_own(iterate, loader)


_openers: list[Opener] = [_followed]  # the last one makes the next iterator of a DataLoader


@contextmanager
def opened_by(opener: Opener) -> Iterator[None]:
    """Have `opener` make the iterators of DataLoaders."""
    _openers.append(opener)
    try:
        yield
    finally:
        _openers.pop()


def _feed_of(loader: DataLoader[Any]) -> Feed:
    if loader not in _feeds or _feeds[loader].count != loader.num_workers:
        _feeds[loader] = Feed(loader, is_torchs=True)
    return _feeds[loader]


def feeds() -> list[tuple[DataLoader[Any], Feed]]:
    return list(_feeds.items())


def move(live: Pass, loader: DataLoader[Any], position: Position) -> list[Finding]:
    """Make a pass one over this loader, at this position. Return what shows that it differs."""
    with generators_restored():
        iterate = inspect.unwrap(DataLoader.__iter__)
        Pass.__init__(live, loader, _feed_of(loader), iterate, position)
        return live.seek(position)


def restart_workers(saved: Iterable[tuple[DataLoader[Any], Saved]]) -> None:
    """End all persistent workers. Those of the saved feeds will start as they stood."""
    for loader, _ in feeds():
        end_workers(iterator_of(loader))
        forget_workers(loader)
    for loader, of_feed in saved:
        _feed_of(loader).restore(of_feed)


def _is_plain(loader: Any) -> bool:
    return getattr(type(loader), "__iter__", None) is DataLoader.__iter__


def likeness(loader: DataLoader[Any]) -> str:
    """Return what a loader has in common with its counterpart in another attempt."""
    length = None
    with suppress(TypeError, NotImplementedError):
        length = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    kinds = (type(part).__name__ for part in (loader.dataset, loader.sampler, loader.batch_sampler))
    return f"{' '.join(kinds)} {length} {loader.batch_size}"


class Source(Iterable[Any]):
    """A loader that a trainer takes its batches from, through one epoch."""

    def __init__(self, given: Any, wanted: Saved | None) -> None:
        self._given, self._wanted = given, wanted or {}
        inner = getattr(given, "base_dataloader", given)  # accelerate's wrappers have one
        self.loader = inner if _is_plain(inner) else given
        self._earlier: list[int] = []  # the lengths of this epoch's other passes
        self._latest: Pass | None = None

    def __len__(self) -> int:
        return len(self._given)

    def __iter__(self) -> Iterator[Any]:
        if self.loader is not self._given:
            return self._through(iter(self._given), self._open)
        if _is_plain(self.loader):
            with opened_by(self._open):
                return iter(cast(Iterable[Any], self.loader))
        return self._open(self.loader, self._whole)

    def following(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Return what to use in place of an iterator that the trainer has made by itself."""
        if isinstance(iterator, Pass):
            self._latest = iterator
            return iterator
        if self.loader is not self._given:
            return self._through(iterator, self._open)
        return self._open(self.loader, lambda _: self._through(iterator, _unfollowed))

    def _whole(self, loader: Any) -> Iterator[Any]:
        """Iterate over anything but a plain DataLoader. Those inside it are its own affair."""
        with opened_by(_unfollowed):
            return self._through(iter(loader), _unfollowed)

    def _through(self, iterator: Iterator[Any], opener: Opener) -> Iterator[Any]:
        while True:
            with opened_by(opener):
                batch = next(iterator, self)
            if batch is self:
                return
            yield batch

    def _open(self, loader: Any, iterate: Iterate) -> Iterator[Any]:
        if loader is not self.loader:
            return _unfollowed(loader, iterate)
        if self._latest:
            self._earlier.append(self._latest.batches)
        if len(self._earlier) < len(earlier := self._wanted.get("earlier", ())):
            self._earlier.append(earlier[len(self._earlier)])
            return itertools.repeat(None, self._earlier[-1])
        fields = self._wanted.pop("position", None)
        feed = _feed_of(loader) if _is_plain(loader) else Feed(loader, is_torchs=False)
        reloads = type(self._given).__name__ == "DataLoaderDispatcher"  # it looks into each batch
        position = fields and Position(**fields)
        self._latest = Pass(loader, feed, iterate, position, is_led=True, reloads=reloads)
        return self._latest

    def save(self, batches: int) -> Saved:
        latest, feed = self._latest, _feeds.get(self.loader) if _is_plain(self.loader) else None
        is_ahead = latest is not None and sum(self._earlier) + latest.batches > batches
        return {
            "earlier": self._earlier,
            "position": latest and latest.position(is_ahead=is_ahead),
            "feed": feed.save(self.loader) if feed else {},
        }

    def arrive(self) -> list[Finding]:
        return self._latest.arrive() if self._latest else []


class Loaders:
    """Follows the loaders that a trainer names, and any other that the script iterates over."""

    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._batches = 0  # that the trainer has taken in this epoch
        self._unclaimed: list[Saved] = []  # of loaders that this attempt has yet to open
        self._births: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()
        self._opened_outside: weakref.WeakSet[Pass] = weakref.WeakSet()  # of any step
        self.steps, self.is_in_step = 0, False
        self.findings: list[Finding] = []

    @contextmanager
    def watched(self) -> Iterator[None]:
        install()
        try:
            with opened_by(self._open):
                yield
        finally:
            self._sources = []

    def forget(self) -> None:
        """Have the loaders so far play no part in a later loop of this process."""
        _feeds.clear()

    def _open(self, loader: DataLoader[Any], iterate: Iterate) -> Iterator[Any]:
        feed, is_new = _feed_of(loader), loader not in self._births
        self._births[loader] = [*self._births.get(loader, ())[-1:], self.steps]
        saved = self._claim(loader) if is_new else None
        fields = next(iter(saved["open_again"]), None) if saved else None
        # A loop that counts the batches starts the next pass, and expects no end of this one.
        if not fields or (saved and saved["is_at_end"] and not _is_in_a_generator()):
            opened = Pass(loader, feed, iterate)
            self._opened_outside.update([] if self.is_in_step else [opened])
            return opened
        position = Position(**fields)
        feed.count_epochs_on(position)
        with generators_restored():
            opened = Pass(loader, feed, iterate, position)
            self.findings += opened.seek(position)
        return opened

    def _claim(self, loader: DataLoader[Any]) -> Saved | None:
        wanted = likeness(loader)
        for place, saved in enumerate(self._unclaimed):
            if saved["likeness"] == wanted:
                _feed_of(loader).restore(saved["feed"])
                return self._unclaimed.pop(place)
        return None

    def begin_epoch(self, loaders: Sequence[Any], wanted: Sequence[Saved] = ()) -> list[Source]:
        """Return what a trainer must iterate over in place of its loaders."""
        saved = wanted if len(wanted) == len(loaders) else [None] * len(loaders)
        self._sources = [Source(*pair) for pair in zip(loaders, saved, strict=True)]
        self._batches = 0
        for source, of_source in zip(self._sources, wanted, strict=False):
            if _is_plain(source.loader):
                _feed_of(source.loader).restore(of_source["feed"])
        return self._sources

    def fetching(self, count: int) -> None:
        """Call this as the trainer takes some batches."""
        self._batches += count

    def catch_up(self, iterator: Iterator[Any], batches: int) -> None:
        """Take the batches that the epoch has had from the trainer's new iterator."""
        for _ in range(batches):  # a `for` over Lightning's iterator would start it again
            next(iterator, None)
        self._batches = batches
        self.findings += [finding for source in self._sources for finding in source.arrive()]

    def saved_objects(self) -> list[Any]:
        """Return the samplers, random generators and streams that are saved with the loaders."""
        return [part for loader, feed in self._others() for part in feed.state(loader).objects()]

    def _is_named(self, loader: Any) -> bool:
        return any(source.loader is loader for source in self._sources)

    def _others(self) -> list[tuple[DataLoader[Any], Feed]]:
        return [pair for pair in feeds() if not self._is_named(pair[0])]

    def save(self) -> torch.Tensor:
        found = (self._save_other(loader, feed) for loader, feed in self._others())
        others = [saved for saved in found if saved["feed"] or saved["now"] or saved["positions"]]
        sources = [source.save(self._batches) for source in self._sources]
        return packed(
            {"batches": self._batches, "sources": sources, "others": others + self._unclaimed}
        )

    def _save_other(self, loader: DataLoader[Any], feed: Feed) -> Saved:
        passes = feed.live_passes()
        positions = [live.position() for live in passes]
        # A script that opens its loader in every step will do so in the next one too.
        is_fresh_each_step = (
            self._births.get(loader) == [self.steps - 1, self.steps] and self.steps > 1
        )
        trained = [(live, at) for live, at in zip(passes, positions, strict=True) if live.trains][
            -1:
        ]
        return {
            "likeness": likeness(loader),
            "feed": feed.save(loader),
            "now": feed.changed(feed.state(loader).of_generators()),
            "positions": positions,
            "open_again": [] if is_fresh_each_step else [at for _, at in trained],
            "is_at_end": any(live.is_at_end for live, _ in trained),
        }

    def restore(self, stored: torch.Tensor, known: Iterable[Any]) -> Saved:
        """Put the script's open iterators back in their places, and return the trainer's part.

        `known` are loaders that set-up has built. Any other is restored when it is opened.
        """
        saved: Saved = unpacked(stored)
        self._unclaimed = saved["others"]
        followed = dict(self._others())
        in_use = [loader for loader, feed in followed.items() if feed.live_passes()]
        unnamed = (loader for loader in known if _is_plain(loader) and not self._is_named(loader))
        for loader in dict.fromkeys([*in_use, *unnamed, *followed]):
            if found := self._claim(loader):
                self._restore_other(loader, found)
        return saved

    def _restore_other(self, loader: DataLoader[Any], saved: Saved) -> None:
        feed = _feed_of(loader)
        passes = list(zip(feed.live_passes()[::-1], saved["positions"][::-1], strict=False))
        with generators_restored():
            for live, fields in passes:
                feed.count_epochs_on(position := Position(**fields))
                self.findings += live.seek(position)
        state.apply(loader, saved["now"])
        if saved["open_again"] and not passes:
            self._births.pop(loader, None)
            self._unclaimed.append(saved)

    def end_loop(self) -> None:
        """End the passes that were opened for a loop, and used up by it. The next has its own."""
        for opened in self._opened_outside:
            opened.is_over |= opened.is_at_end

    def has_fetched_early(self) -> bool:
        """Whether an iterator that is still open has given a batch. Ask before the first step."""
        return any(live.batches for _, feed in self._others() for live in feed.live_passes())


def _is_in_a_generator() -> bool:
    nearest = itertools.islice(traceback.walk_stack(inspect.currentframe()), 8)
    return any(
        frame.f_code.co_flags & inspect.CO_GENERATOR
        and not frame.f_globals.get("__name__", "").startswith("snaplaunch.")
        for frame, _ in nearest
    )
