"""Save and restore the iterators that pickle refuses: running generators, and loaders' passes.

A generator is brought back through its counterpart in the resumed script. That is run, on copies
of an old batch, until it stands at the same `yield` with its `for` statements at the same counts.
Then its variables are set. A pass is moved to its position, in place.
"""

import copy
import gc
import itertools
import operator
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from snaplaunch.adapters.loops import variables
from snaplaunch.ranks.capture import objects
from snaplaunch.ranks.capture.objects import Kind
from snaplaunch.ranks.capture.packing import packed, unpacked
from snaplaunch.ranks.capture.values import fill
from snaplaunch.ranks.loading import loaders
from snaplaunch.ranks.loading.passes import Pass, Position
from snaplaunch.runs.checks import Finding, Result
from snaplaunch.runs.failures import MismatchError

RANGE_ITERATOR = type(iter(range(0)))
Scope = dict[str, Any]
_MOST_OBJECTS, _MOST_ITEMS = 50_000, 64
_NOT_SEARCHED = (nn.Module, torch.Tensor, Dataset, type, ModuleType, FunctionType)
_PASSES, _FEEDS, _EXAMPLES = "the open loaders", "the loaders' workers", "the last batches"


def rest_of(iterator: Any) -> range:
    """Return the numbers that the iterator of a range has yet to give."""
    _, (numbers,), *given = iterator.__reduce__()
    rest: range = numbers[given[0] if given else None :]
    return rest


def _is_built_in(value: Any) -> bool:
    return isinstance(value, Iterator) and not isinstance(type(value).__next__, FunctionType)


def _wrapped_by(iterator: Any) -> list[Any]:
    """Return the iterators inside one such as `enumerate` or `zip`."""
    if isinstance(iterator, GeneratorType) or not _is_built_in(iterator):
        return []
    held = gc.get_referents(iterator)
    if isinstance(iterator, zip | map):
        held = list(next(part for part in held if type(part) is tuple))
    return [part for part in held if isinstance(part, Iterator)]


def _stack_of(generator: Any) -> list[Any]:
    """Return the iterators of a generator's `for` statements, and those that they wrap."""
    found = [p for p in gc.get_referents(generator, generator.gi_frame) if isinstance(p, Iterator)]
    for value in variables.read(generator.gi_frame).values():
        if (key := id(value)) in (keys := list(map(id, found))):
            del found[keys.index(key)]
    for iterator in found:
        found.extend(_wrapped_by(iterator))
    return found


def _count_of(iterator: Any) -> object:
    """Return how far an iterator has come. It raises TypeError for one that does not tell."""
    if isinstance(iterator, GeneratorType) or not _is_built_in(iterator):
        return type(iterator).__name__
    if isinstance(iterator, RANGE_ITERATOR):
        return rest_of(iterator).start  # a resume may have moved the end
    if isinstance(iterator, itertools.count):
        return repr(iterator)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # itertools are giving up pickle
        _, arguments, *state = iterator.__reduce__()
    if isinstance(iterator, itertools.cycle):
        return len(state[0][0]), state[0][1] and operator.length_hint(arguments[0])
    numbers = [part for part in (*arguments, *state) if type(part) is int]
    return numbers or operator.length_hint(iterator)


def _place_of(generator: Any) -> object:
    frame = generator.gi_frame
    return frame and [frame.f_lasti, *map(_count_of, _stack_of(generator))]


def _content_of(iterator: Any) -> Any:
    """Return the sequence that an iterator runs through, or the attributes of one in Python."""
    if isinstance(iterator, Pass | GeneratorType | zip | map | enumerate):
        return None
    if not _is_built_in(iterator):
        return dict(vars(iterator)) if hasattr(iterator, "__dict__") else None
    held = gc.get_referents(iterator)
    return next((part for part in held if isinstance(part, list | tuple | np.ndarray)), None)


def _put_content(own: Any, saved: Any) -> bool:
    """Make a sequence like a saved one in place, and return whether that was possible."""
    if own is saved or type(own) is not type(saved):
        return own is saved
    if isinstance(own, list):
        own[:] = saved
    elif isinstance(own, tuple):
        return len(own) == len(saved) and all(map(_put_content, own, saved))
    elif isinstance(own, torch.Tensor | np.ndarray):
        if own.shape != saved.shape:
            return False
        fill(own, saved)
    elif objects.kind_of(own) == Kind.ATOM:
        return bool(own == saved)
    return True


@dataclass
class _Missing(Iterator[Any]):
    """Takes the place of a generator that has no counterpart. The script may never use it."""

    name: str

    def __next__(self) -> Any:
        raise MismatchError(f"the resume differs: the generator {self.name} cannot be saved")


class Iterators:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        """Name the generators that set-up has made, so that no later alias renames them."""
        self._of_set_up: dict[str, Any] = {}
        self._of_set_up = dict(self._generators(roots))
        self.passes = [live for live in Pass.all() if not live.is_over]
        self._examples: dict[str, tuple[Any, int]] = {}

    def _generators(self, roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield the unfinished generators. What one holds is read only after it was yielded."""
        waiting, seen = deque([*self._of_set_up.items(), *roots.items()]), dict[int, Any]()
        while waiting and len(seen) < _MOST_OBJECTS:
            name, value = waiting.popleft()
            if id(value) in seen or issubclass(type(value), _NOT_SEARCHED):
                continue
            seen[id(value)] = value
            parts: list[tuple[Any, Any]] = []
            if type(value) is GeneratorType:
                if value.gi_frame and not value.gi_running:
                    yield name, value
                if value.gi_frame and not value.gi_running:
                    parts = [*enumerate(_stack_of(value)), *variables.read(value.gi_frame).items()]
            elif objects.kind_of(value) in (Kind.HOLDER, Kind.OPAQUE):
                items = objects.items_of(value) or _wrapped_by(value)
                if len(items) <= _MOST_ITEMS:
                    parts = list(items.items() if isinstance(items, dict) else enumerate(items))
                parts += objects.attributes_of(value).items()
            waiting += [(f"{name}.{key}", part) for key, part in parts if type(key) in (str, int)]

    def read(self, roots: Mapping[str, Any]) -> tuple[Scope, Scope, Scope]:
        """Return what to capture, the objects that `counterparts` names alike, and their places.

        A place is the error itself for a generator that cannot be saved.
        """
        scope, named, places = Scope(), Scope(), Scope()
        for name, generator in self._generators(roots):
            stack = {f"{name}.{key}": part for key, part in enumerate(_stack_of(generator))}
            named |= {name: generator, **stack}
            local = variables.read(generator.gi_frame)
            scope |= {f"{name}.{key}": value for key, value in local.items()}
            scope |= {key: _content_of(part) for key, part in stack.items()}
            try:
                places[name] = _place_of(generator)
            except TypeError as error:
                places[name] = error
        return scope, named, places

    def read_loaders(self, named: Scope, *, with_examples: bool) -> Scope:
        """Return the loaders' part of the capture, and add their passes to `named`."""
        known = set(map(id, (*self.passes, *named.values())))
        others = (live for live in Pass.all() if id(live) not in known)
        named |= {f"{_PASSES} {number}": live for number, live in enumerate(others)}
        feeds = loaders.feeds()
        for loader, feed in ((loader, feed) for loader, feed in feeds if feed.example):
            longest = self._examples.get(likeness := loaders.likeness(loader), (None, 0))[1]
            self._examples[likeness] = feed.example[0], max(longest, feed.longest)
        passes = (live for live in Pass.all() if not live.is_over)
        return {
            _PASSES: [(live, live.loader, packed(live.position())) for live in passes],
            _FEEDS: [(it, packed(saved)) for it, feed in feeds if (saved := feed.save(it))],
            _EXAMPLES: dict(self._examples) if with_examples else {},
        }

    @staticmethod
    def stand_in(name: str) -> Iterator[Any]:
        """Return an object for a name that has no counterpart."""
        return Pass.idle() if name.startswith(_PASSES) else _Missing(name)

    def wind(
        self, roots: Mapping[str, Any], scope: Scope, places: Scope, most: int
    ) -> list[Finding]:
        """Run each generator to its saved place, for at most so many items."""
        self._examples, findings = scope.get(_EXAMPLES, {}), []

        def batches(loader: DataLoader[Any]) -> Iterator[Any]:
            return map(
                copy.copy, itertools.repeat(*self._examples.get(loaders.likeness(loader), (0, 0)))
            )

        for live in (live for live in Pass.all() if live.loader is not None):
            live.give(batches(live.loader))
        with loaders.opened_by(lambda loader, iterate: Pass.idle(batches(loader))):
            for name, generator in self._generators(roots):
                for _ in range(most if name in places else 0):
                    if _place_of(generator) in (places[name], None):
                        break
                    next(generator, None)
                if name in places and _place_of(generator) != places[name]:
                    text = f"{name} does not come to the place where it was saved"
                    findings.append(Finding(Result.DIFFERS, text))
        return findings

    def write(self, named: Scope, scope: Scope, places: Scope) -> list[Finding]:
        """Give the generators that `wind` has placed their saved variables and sequences."""
        findings = []
        for name in (name for name in places if getattr(named.get(name), "gi_frame", None)):
            frame = named[name].gi_frame
            for number, iterator in enumerate(_stack_of(named[name])):
                own, saved = _content_of(iterator), scope.get(f"{name}.{number}")
                if isinstance(own, dict) and isinstance(saved, dict):
                    vars(iterator).update(saved)
                elif own is not None and not _put_content(own, saved):
                    findings.append(Finding(Result.DIFFERS, f"{name} runs through other items"))
            variables.restore(name, frame, scope)
        return findings

    def move_passes(self, scope: Scope) -> list[Finding]:
        loaders.restart_workers([(it, unpacked(saved)) for it, saved in scope.get(_FEEDS, ())])
        for live in Pass.all():
            live.give(iter(()))
        return [found for saved in scope.get(_PASSES, ()) for found in _move(*saved)]

    def move_passes_lazily(self, scope: Scope) -> None:
        """Have passes with no counterpart move once the script reads one, which it seldom does."""

        def first(live: Pass, *where: Any) -> Iterator[Any]:
            _move(live, *where)
            yield from itertools.islice(live, 1)

        for live, *where in scope.get(_PASSES, ()):
            if isinstance(live, Pass) and live.loader is None:
                live.give(first(live, *where))


def _move(live: Pass | _Missing, loader: DataLoader[Any], position: torch.Tensor) -> list[Finding]:
    if isinstance(live, _Missing):
        return []
    return loaders.move(live, loader, Position(**unpacked(position)))
