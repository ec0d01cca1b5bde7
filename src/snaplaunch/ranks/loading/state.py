"""What decides a loader's batches: its own counters, lists and generators, and the global ones."""

import copy
import itertools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from snaplaunch.checkpoints.encoding import same
from snaplaunch.ranks.capture import objects
from snaplaunch.ranks.capture.packing import packed
from snaplaunch.ranks.seeding import GENERATORS, GLOBALS, set_state, state_of

Values = dict[tuple[Any, ...], Any]  # by the keys that lead to each. A tuple is a generator's state

_MOST_OBJECTS, _MOST_ITEMS = 20_000, 32
_FIRST_DRAWS, _LAST_DRAWS = 2000, 16  # of a pass, whose generators are kept


class LoaderState:
    """Reads the state under a loader. With `lazy_data`, that of its data set is left out.

    A data set that this process reads may keep a file open, and notes on it that go with the file.
    """

    def __init__(
        self, loader: Any, copies: Values | None = None, *, lazy_data: bool = False
    ) -> None:
        data = getattr(loader, "dataset", None)
        samplers = {
            name: vars(loader)[name]
            for name in ("sampler", "batch_sampler")
            if getattr(loader, "__dict__", {}).get(name) is not None
        }
        of_order = _found(samplers, objects.BULK, data)
        everything = _found({"": loader}, _MOST_ITEMS)
        self.generators = {
            path: part
            for path, part in (*of_order.items(), *everything.items(), *_project_globals())
            if isinstance(part, GENERATORS) and part not in GLOBALS
        }
        self._holders = of_order if lazy_data else everything | of_order
        self._copies = {} if copies is None else copies  # the last of each long list

    def objects(self) -> list[Any]:
        """Return the objects under the loader whose state this reads."""
        generators = (part for path, part in self.generators.items() if path[0] is not None)
        return [*generators, *self._holders.values()]

    def of_generators(self) -> Values:
        return {path: generator_value(part) for path, part in self.generators.items()}

    def numbers(self) -> Values:
        return {
            (*path, name): value
            for path, holder in self._holders.items()
            for name, value in objects.attributes_of(holder).items()
            if type(value) in (int, float)
        }

    def now(self) -> Values:
        lists = {
            path: self._copy_of(path) for path, part in self._holders.items() if _is_list(part)
        }
        return lists | self.numbers() | self.of_generators()

    def _copy_of(self, path: tuple[Any, ...]) -> Any:
        """Copy a long list only if it has changed. To compare it is several times as fast."""
        part = self._holders[path]
        if type(part) is not list or len(part) <= objects.BULK:
            return _copy(part)
        if not _is_alike(part, self._copies.get(path)):
            self._copies[path] = _copy(part)
        return self._copies[path]


def generator_value(generator: Any) -> tuple[bytes, type, type]:
    """Return a generator's state, and the classes that it takes to make another."""
    return state_of(generator), type(generator), type(getattr(generator, "bit_generator", 0))


def _found(roots: Mapping[str, Any], most_items: int, left_out: Any = None) -> Values:
    def enters(value: Any) -> bool:
        return value is not left_out and not isinstance(value, nn.Module | torch.Tensor)

    found = itertools.islice(objects.reachable(roots, enters, most_items), _MOST_OBJECTS)
    return {
        path[1:] if path[0] == "" else path: part
        for path, part in found
        if all(type(key) in (str, int) for key in path)
        and part is not left_out
        and not isinstance(part, type | nn.Module)
    }


def _project_globals() -> Iterator[tuple[tuple[Any, ...], Any]]:
    for name, module in objects.project_modules().items():
        yield from (((None, name, key), value) for key, value in vars(module).copy().items())


def _is_list(value: Any) -> bool:
    """Whether this is a container of the sort that samplers shuffle, and streams fill."""
    if type(value) is torch.Tensor:
        return value.ndim == 1 and value.dtype == torch.int64 and value.is_cpu
    if type(value) is np.ndarray:
        return value.ndim == 1 and value.dtype.kind in "iu" and value.flags.writeable
    return type(value) in (list, deque)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)


def changed(values: Values, *others: Values) -> Values:
    """Return the generators, and those values that differ in one of the others."""
    return {
        path: value
        for path, value in values.items()
        if type(value) is tuple
        or (not all(_is_alike(value, other.get(path)) for other in others) and _can_be_saved(value))
    }


def _can_be_saved(value: Any) -> bool:
    """False for a list of open files or of iterators, which a stream makes again as it is read."""
    try:
        packed(list(itertools.islice(value, _MOST_ITEMS)) if isinstance(value, list | deque) else 0)
    except Exception:
        return False
    return True


def _is_alike(one: Any, other: Any) -> bool:
    if type(one) is list and one is other:
        return True
    try:
        return bool(one == other) if isinstance(one, list | deque) else same(one, other)
    except Exception:  # so some array in the list has been replaced
        return False


def apply(loader: Any, values: Values) -> None:
    """Put values from `LoaderState` in their places, where the loader has those."""
    for path, value in values.items():
        holder, part = None, loader
        with suppress(LookupError, TypeError):
            for key in path:
                holder, part = part, sys.modules if key is None else _part(part, key)
            _put(holder, path[-1] if path else "", part, value)


def _part(holder: Any, key: Any) -> Any:
    attributes = objects.attributes_of(holder)
    if key in attributes or (type(key) is str and hasattr(type(holder), key)):
        return attributes.get(key)  # a class may hold the first value
    return (objects.items_of(holder) or {})[key]


def _put(holder: Any, name: str, part: Any, value: Any) -> None:
    if type(value) is tuple:
        state, cls, inner = value
        if part is None:  # it is made at its first use
            part = cls(inner()) if cls is np.random.Generator else cls()
            objects.set_attribute(holder, name, part)
        set_state(part, state)
    elif isinstance(value, list | deque) and type(part) is type(value):
        objects.set_items(part, value)
    elif _is_list(value) and type(part) is type(value) and len(part) == len(value):
        part[:] = value
    else:
        objects.set_attribute(holder, name, _copy(value))


class Draws:
    """The global generators as they stood at each event of a pass that drew from them.

    The model draws from them between two events, so a replay needs each state.
    """

    def __init__(self, recorded: Mapping[Any, dict[int, bytes]]) -> None:
        self.recorded = dict(recorded)
        self._to_replay = set(recorded)
        self._latest = deque(list(recorded)[_FIRST_DRAWS:])

    def replay(self, event: Any) -> None:
        for number, state in self.recorded[event].items() if event in self._to_replay else ():
            set_state(GLOBALS[number], state)

    def end_replay(self) -> None:
        self._to_replay.clear()

    @contextmanager
    def at(self, event: Any) -> Iterator[None]:
        self.replay(event)
        before = list(map(state_of, GLOBALS))
        try:
            yield
        finally:
            states = enumerate(zip(before, map(state_of, GLOBALS), strict=True))
            if drawn := {number: old for number, (old, new) in states if old != new}:
                self._record(event, drawn)

    def _record(self, event: Any, states: dict[int, bytes]) -> None:
        if event not in self.recorded and len(self.recorded) >= _FIRST_DRAWS:
            self._latest.append(event)
            if len(self._latest) > _LAST_DRAWS:
                del self.recorded[self._latest.popleft()]
        self.recorded[event] = states
