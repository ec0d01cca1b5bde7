"""A rank's part in a rehearsal: record its state after each step, and say when to stop."""

import dataclasses
import functools
import gc
import inspect
import itertools
import json
import os
import traceback
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from snaplaunch.ranks.digests import GENERATORS, generator_digest, tensor_digest
from snaplaunch.ranks.seeding import NUMPYS, PYTHONS
from snaplaunch.ranks.torch_private import LOADER_ITERATOR, batches_given, data_of
from snaplaunch.runs import variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.traces import Digests, Moment

_KINDS = (LRScheduler, LOADER_ITERATOR, *GENERATORS)


class Tracer:
    @staticmethod
    @functools.cache
    def of_this_rank() -> "Tracer | None":
        """Return this process's tracer, or None outside a rehearsal."""
        return Tracer() if variables.REHEARSED_STEPS in os.environ else None

    def __init__(self) -> None:
        environment = os.environ
        attempt = Run(Path(environment[variables.RUN_DIR])).attempt(
            int(environment[variables.SUPERVISED])
        )
        self._file = attempt.trace_file(int(environment["RANK"]))
        self._steps, self._notes = int(environment[variables.REHEARSED_STEPS]), 0
        self._generators: dict[int, Any] = {}

    def note(self, step: int, state: Mapping[str, Any], saved: Iterable[object] = ()) -> bool:
        """Record the state, and return whether to stop here.

        `saved` are the objects and data sets that a resume restores.
        """
        moment = Moment(step, global_generators=_global_generators())
        for name, value in _leaves(state):
            if isinstance(value, torch.Tensor):
                moment.tensors[name] = str(tensor_digest(value))
            else:
                moment.values[name] = _text(value)
        if self._notes < 2:  # the first step may create generators
            self._generators |= _torch_generators()
        found = _of_kinds(gc.get_objects(), *_KINDS) | self._generators
        known = {*map(id, (*saved, torch.default_generator, PYTHONS, NUMPYS))} - {id(None)}
        _add_bystanders(
            moment,
            {key: thing for key, thing in found.items() if not known & {key, id(data_of(thing))}},
        )
        with self._file.open("a") as file:
            print(json.dumps(dataclasses.asdict(moment)), file=file)
        self._notes += 1
        return self._notes > self._steps


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}/{key}".lstrip("/"))
    else:
        yield name, value


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(zlib.crc32(value.tobytes()))
    return repr(value)[:200]


def _global_generators() -> Digests:
    return {
        "torch's": str(generator_digest(torch.default_generator)),
        "Python's": str(generator_digest(PYTHONS)),
        "NumPy's": str(generator_digest(NUMPYS)),
    }


def _add_bystanders(moment: Moment, things: dict[int, Any]) -> None:
    """Describe the schedulers, loaders and generators that are not known to be saved."""
    names = _names(things) if things else {}
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key, thing in things.items():
        called = f" `{names[key]}`" if key in names else ""
        if isinstance(thing, LRScheduler):
            found["schedulers", type(thing).__name__ + called].append(repr(thing.last_epoch))
        elif isinstance(thing, GENERATORS):
            library = type(thing).__module__.partition(".")[0]
            description = f"{library}.{type(thing).__name__}{called}"
            found["generators", description].append(str(generator_digest(thing)))
        elif not (data := type(data_of(thing))).__module__.startswith("snaplaunch."):
            found["loaders", f"DataLoader of {data.__name__}"].append(str(batches_given(thing)))
    for (kind, description), digests in found.items():
        getattr(moment, kind)[description] = " ".join(sorted(digests))


def _of_kinds(things: list[Any], *wanted: type) -> dict[int, Any]:
    """Return the instances of `wanted` by id. There are millions to test, so the loop runs in C."""
    kinds = list(wanted)
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = itertools.compress(things, map(set(kinds).__contains__, map(type, things)))
    return {id(thing): thing for thing in found}


def _torch_generators() -> dict[int, Any]:
    """Find torch's generators. `gc` lists them only as referents, which is ten times as slow."""
    held = gc.get_referents(*gc.get_objects(), *_scopes())
    return _of_kinds(held, torch.Generator)


def _names(things: dict[int, Any]) -> dict[int, str]:
    """Find each object's name: in a running function, or else as an attribute or a global."""
    holders = [holder for holder in gc.get_referrers(*things.values()) if type(holder) is dict]
    names: dict[int, str] = {}
    for scope in (*_scopes(), *holders):
        for name, value in scope.copy().items():
            if id(value) in things and isinstance(name, str):
                names.setdefault(id(value), name)
    return names


def _scopes() -> Iterator[dict[str, Any]]:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if not frame.f_globals.get("__name__", "").startswith("snaplaunch."):
            yield from (dict(frame.f_locals), frame.f_globals)
