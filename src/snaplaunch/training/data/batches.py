"""Load batches so that their content depends on neither the workers nor an interruption."""

import copy
import itertools
import warnings
from collections import UserList, deque
from collections.abc import (
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from contextlib import nullcontext, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from snaplaunch.common.errors import Warn
from snaplaunch.ranks import seeding, workers
from snaplaunch.ranks.check.steps import note_batch
from snaplaunch.ranks.group import Group
from snaplaunch.ranks.loading.loaders import as_torch_does, opened_by
from snaplaunch.ranks.torch_private import end_workers, pinned
from snaplaunch.runs.failures import AugmentationError, DataError, RunError
from snaplaunch.training.data.datasets import only_looks_up
from snaplaunch.training.data.early_draws import EarlyDraws
from snaplaunch.training.data.order import SampleOrder

Request = tuple[Sequence[int], Sequence[int]]  # the indices of a batch, and the epoch of each


@dataclass
class BatchMaker:
    """Makes a batch on request, as if every sample were made under its own seed."""

    dataset: Any
    seed: int
    augment: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.dataset, IterableDataset) or not hasattr(self.dataset, "__len__"):
            raise DataError(
                f"{type(self.dataset).__name__} has no length and index. "
                "For a stream, register a StatefulDataLoader in a loop of your own."
            )
        promise = getattr(self.dataset, "deterministic", None)
        only_stacks = self.collate is None or getattr(self.collate, "draws_nothing", False)
        is_known = promise is None and only_stacks and only_looks_up(self.dataset)
        self._needs_seeds = self.augment is not None or not (promise or is_known)

    def __getitem__(self, request: Request) -> Any:
        """Return the batch, and leave the global generators as they were."""
        with seeding.generators_restored() if self._needs_seeds else nullcontext():
            return self._make(request)

    def _make(self, request: Request) -> Any:
        dataset, augment = self.dataset, self.augment
        samples, index = [], None
        blame: type[RunError] = DataError
        try:
            for index, epoch in zip(*request, strict=True):
                if self._needs_seeds:
                    seeding.seed_all(seeding.mix(seeding.SAMPLE, self.seed, epoch, index))
                sample = dataset[index]
                if augment:
                    blame = AugmentationError
                    sample = augment(sample)
                    blame = DataError
                samples.append(sample)
            index = None
            return (self.collate or default_collate)(samples)
        except RunError:
            raise
        except Exception as error:
            where = "while collating" if index is None else f"sample {index}"
            raise blame(f"{type(error).__name__}: {error} ({where})") from error


def load(
    maker: BatchMaker,
    requests: Callable[[], Iterable[Request]],
    num_workers: int,
    device: torch.device,
) -> Generator[Any, None, None]:
    """Yield the batches on the device. Close the generator to end its workers."""
    on_cpu = device.type == "cpu"

    def place(batch: Any) -> Any:
        note_batch(batch)
        return batch if on_cpu else to_device(batch, device)

    # No variable here holds a batch, so that it is freed when the script lets go of it.
    if num_workers == 0:
        for request in requests():
            yield place(maker[request])
        return

    def make_loader() -> DataLoader[Any]:
        return DataLoader(
            maker,  # type: ignore[arg-type]
            sampler=requests(),
            batch_size=None,
            collate_fn=_Loaded,
            num_workers=num_workers,
            pin_memory=not on_cpu,
            generator=torch.Generator(),  # or it would draw a seed from the model's generator
        )

    with opened_by(as_torch_does):
        iterator = workers.start(make_loader)
    try:
        yield from map(place, map(attrgetter("batch"), iterator))
    finally:
        end_workers(iterator)


@dataclass
class _Loaded:
    """A batch on its way from a worker. The loader's pinning thread calls `pin_memory`."""

    batch: Any

    def pin_memory(self) -> "_Loaded":
        with suppress(RuntimeError):  # as for an expanded tensor, which `to_device` can pin
            self.batch = pinned(self.batch)
        return self


def to_device(value: Any, device: torch.device) -> Any:
    """Move a batch to the device, keeping its container types. An object's own `to` wins."""
    move = partial(to_device, device=device)
    moved: Any
    if isinstance(value, torch.Tensor):
        if device.type != "cuda" or not value.is_cpu or value.layout != torch.strided:
            return value.to(device)
        if 0 in value.stride():  # pinning keeps the strides, and cannot write to expanded ones
            value = value.contiguous()
        # A copy from memory that is not pinned would wait for the GPU.
        return value.pin_memory().to(device, non_blocking=True)
    # Asking the class keeps a key or a field that is called "to" from passing for the method.
    if callable(getattr(type(value), "to", None)):
        moved = value.to(device)
        return value if moved is None else moved
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))([move(item) for item in value])
    if isinstance(value, MutableMapping | list | UserList | deque):
        moved = copy.copy(value)
        if getattr(value, "__dict__", None) is value:  # a dict whose keys are its attributes
            object.__setattr__(moved, "__dict__", moved)
        for key, item in list(value.items() if isinstance(value, Mapping) else enumerate(value)):
            moved[key] = move(item)
        return moved
    if isinstance(value, Mapping):
        rebuild: Any = type(value)
        return rebuild({key: move(item) for key, item in value.items()})
    if isinstance(value, SimpleNamespace) or is_dataclass(type(value)):
        moved = copy.copy(value)
        for name in vars(value) if hasattr(value, "__dict__") else [f.name for f in fields(value)]:
            object.__setattr__(moved, name, move(getattr(value, name)))  # it may be frozen
        return moved
    return value.to(device) if hasattr(value, "to") else value


class Batches(Iterator[Any]):
    """This rank's share of an endless stream of batches."""

    resumes_by_itself = True

    def __init__(
        self,
        maker: BatchMaker,
        batch_size: int,
        num_workers: int,
        group: Group,
        warn: Warn = warnings.warn,
    ) -> None:
        if len(maker.dataset) == 0:
            raise DataError("The training set is empty.")
        if batch_size < 1 or batch_size % group.size:
            raise ValueError(f"Cannot split batch_size={batch_size} across {group.size} ranks.")
        self._maker, self._batch_size, self._group = maker, batch_size, group
        self._num_workers, self._warn = num_workers, warn
        self.position = 0  # the number of samples that all ranks have drawn
        self._stream_position = 0
        self._stream = self._load_from(0)
        self._early = EarlyDraws()
        self._in_step = False
        self.has_drawn = False  # outside a step

    def _load_from(self, position: int) -> Generator[Any, None, None]:
        requests = partial(self._requests, position)
        return load(self._maker, requests, self._num_workers, self._group.device)

    def _requests(self, position: int) -> Iterator[Request]:
        size, share = len(self._maker.dataset), self._batch_size // self._group.size
        order = SampleOrder(size, self._maker.seed)
        for start in itertools.count(position + self._group.rank * share, self._batch_size):
            yield order.indices(start, share), [at // size for at in range(start, start + share)]

    def __next__(self) -> Any:
        if self._in_step:
            self._early.drawn_in_step()
            return self._advance()
        self.has_drawn = True
        if doubt := self._early.doubt():
            self._warn(doubt)
        position = self._early.position_to_repeat()
        if position is None:
            position, batch = self.position, self._advance()
        else:
            batch = self._batch_at(position)
        self._early.drawn_outside(position, batch)
        return batch

    def _advance(self) -> Any:
        batch = self._batch_at(self.position)
        self.position += self._batch_size
        return batch

    def _batch_at(self, position: int) -> Any:
        if position != self._stream_position:
            self._stream.close()
            self._stream = self._load_from(position)
        batch = next(self._stream)
        self._stream_position = position + self._batch_size
        return batch

    def again_from(self, position: int) -> Iterator[Any]:
        """Return the batches from an earlier position on, and leave the present one as it is."""
        return map(self._batch_at, itertools.count(position, self._batch_size))

    def begin_step(self) -> None:
        self._in_step = True
        self._early.begin_step()

    def end_step(self) -> None:
        self._in_step = False
        self._early.end_step()

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, **self._early.state(self.position, self._batch_size)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.position = state["position"]
        self._early.load(state)

    def close(self) -> None:
        self._stream.close()
