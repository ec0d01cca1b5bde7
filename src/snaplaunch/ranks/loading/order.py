"""The indices of one pass, on their way from the sampler to the workers."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from snaplaunch.ranks.loading.in_workers import Request, Worker
from snaplaunch.ranks.loading.state import Draws

_DRAW_ONLY_AT_FIRST = ("torch.", "accelerate.")  # the modules of samplers that are known to


class Order:
    def __init__(
        self, draws: Draws, workers: Sequence[Worker], *, sets_workers: bool, skipped: int = 0
    ) -> None:
        """Begin after `skipped` batches. With `sets_workers`, each is first given its state."""
        self.workers, self.workers_at_start = list(workers), list(workers)
        self.unset = set(range(len(workers))) if sets_workers else set()
        self.last: Any = None  # the indices of the last batch that was used
        self._draws, self._skipped = draws, skipped
        self._unskipped: Any = None
        self._pending: deque[tuple[int, Any]] = deque()  # with the worker that loads them

    @property
    def idle_turns(self) -> int:
        """Workers take turns from the first, so some must pass for each to get its old batches."""
        return self._skipped % len(self.workers) if self.workers else 0

    def indices(self, sampler: Iterable[Any]) -> Iterator[Any]:
        """With workers, torch calls this twice, and uses the second result."""
        with self._draws.at("sampler"):
            self._unskipped = iterator = iter(sampler)
        return self._requests(iterator, _may_draw_late(sampler))

    def skip(self) -> None:
        """Run the sampler past the skipped batches, unless that has been done."""
        iterator, self._unskipped = self._unskipped, None
        drew = (event for event in self._draws.recorded if type(event) is int)
        stops = sorted({0, self._skipped, *(event for event in drew if event < self._skipped)})
        for start, end in itertools.pairwise(stops) if iterator is not None else ():
            self._draws.replay(start)
            self.last = next(itertools.islice(iterator, end - start - 1, None), None)

    def _requests(self, iterator: Iterator[Any], may_draw_late: bool) -> Iterator[Any]:
        self.skip()
        yield from itertools.repeat(Request(), self.idle_turns)
        for number in itertools.count(self._skipped):
            with self._draws.at(number) if may_draw_late or not number else nullcontext():
                indices = next(iterator, self)
            if indices is self:
                return
            worker = number % len(self.workers) if self.workers else -1
            self._pending.append((worker, indices))
            is_unset = worker in self.unset
            self.unset.discard(worker)
            yield Request(self.workers[worker], indices) if is_unset else indices

    def take(self) -> None:
        """Note that the next batch has been handed out."""
        self.last = self._pending.popleft()[1]

    def workers_after(self, *, is_stream: bool) -> list[Worker]:
        """Return the workers as they will be once they have loaded all that they were asked to."""
        pending = () if is_stream else self._pending
        return [
            Worker(state, [*abandoned, *(indices for to, indices in pending if to == number)])
            for number, (state, abandoned) in enumerate(self.workers)
        ]


def _may_draw_late(sampler: Any) -> bool:
    if not type(sampler).__module__.startswith(_DRAW_ONLY_AT_FIRST):
        return True
    inner = (vars(sampler).get(name) for name in ("sampler", "batch_sampler"))
    return any(map(_may_draw_late, (part for part in inner if part is not None)))
