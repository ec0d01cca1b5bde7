"""Pickle the values that training has made. What set-up has built stands in them by its path."""

import importlib
import io
import marshal
import os
import pickle
import sys
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import PurePath
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from snaplaunch.checkpoints import encoding, shards
from snaplaunch.checkpoints.restoring import copy_of
from snaplaunch.ranks.capture.baseline import Node, Path, anchors, is_private_text, steps_into
from snaplaunch.ranks.capture.objects import (
    Kind,
    attributes_of,
    is_of_project,
    items_of,
    kind_of,
    set_attribute,
)
from snaplaunch.ranks.capture.values import digest_of, has_plain_values, memory_of
from snaplaunch.ranks.seeding import GENERATORS, state_of
from snaplaunch.runs import variables

_FOLDERS = (variables.DATASET_PATH, variables.OUTPUT_DIR, variables.RUN_DIR)  # these may move
_SMALLEST_ID = 1 << 32
_SIMPLE = frozenset({type(None), bool, int, float, str})


@dataclass
class Survey:
    """What a new value holds."""

    digest: int = 0  # which a faithful copy in another process has too
    handles: dict[int, Path] = field(default_factory=dict)  # by id, with the path from the value
    has_state: bool = False  # whether it holds more than handles
    is_vital: bool = False  # whether it holds a model, an iterator or a random generator
    has_tensors: bool = False
    counts: bool = True  # whether what is added now goes into the digest

    def add(self, summary: object) -> None:
        if self.counts:
            self.digest = zlib.crc32(repr(summary).encode(errors="replace"), self.digest)

    def add_atoms(self, atoms: Iterable[Any]) -> None:
        """Add the numbers and texts, but for those that `Packer` may translate."""
        steady = [
            atom
            for atom in atoms
            if isinstance(atom, float | np.number | np.bool_)
            or (isinstance(atom, int) and atom < _SMALLEST_ID)
            or (type(atom) is str and not is_private_text(atom))
        ]
        if steady:
            self.add(steady)
            self.has_state |= any(type(atom) is not bool for atom in steady)


def survey(value: Any, nodes: Container[int]) -> Survey:
    found, seen = Survey(), {}
    waiting: list[tuple[Path, Any, bool]] = [((), value, True)]
    while waiting:
        path, part, found.counts = waiting.pop()
        if id(part) in nodes or id(part) in seen or _is_importable(part):
            continue
        if (kind := kind_of(part)) == Kind.ATOM:
            found.add_atoms([part])
            continue
        seen[id(part)] = part
        if kind == Kind.HANDLE or (pickled := _pickled_attributes(part, kind)) is None:
            found.handles[id(part)] = path
            continue
        found.is_vital |= isinstance(part, (nn.Module, Iterator, *GENERATORS))
        items = items_of(part)
        values = items.values() if isinstance(items, dict) else items or ()
        found.add(len(values))
        if kind == Kind.VALUES:
            found.add(digest_of(part))
            found.has_tensors = True
        if kind != Kind.HOLDER or isinstance(part, set | frozenset):  # whose order may change
            found.has_state, items = True, None
        elif _SIMPLE.issuperset(map(type, values)):  # one by one, a long list would take seconds
            found.add_atoms(values)
            items = None
        attributes, are_its_own = pickled
        inner = steps_into(dict(sorted(attributes.items(), key=lambda pair: str(pair[0]))), items)
        waiting += [((*path, step), held, found.counts and are_its_own) for step, held in inner]
    return found


def _pickled_attributes(value: Any, kind: Kind) -> tuple[dict[str, Any], bool] | None:
    """Return what a pickle of an object holds but its items, or None if it refuses, as files do.

    The flag is false for an object that makes up its state for pickle, perhaps anew each time.
    """
    cls = type(value)
    if cls in (FunctionType, MethodType, CellType):
        return attributes_of(value), True
    if kind != Kind.HOLDER or cls is weakref.ref or items_of(value) is not None:
        return {}, True
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return ({}, True) if isinstance(value, nn.Module) else None  # a model is named as lost
    if _pickles_as_any(cls):
        return attributes_of(value), True
    parts = {} if isinstance(reduced, str) else dict(zip(("", "state"), reduced[1:], strict=False))
    state = parts.get("state")
    return (state, isinstance(value, nn.Module)) if type(state) is dict else (parts, False)


def _pickles_as_any(cls: type) -> bool:
    own = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
    return all(getattr(cls, name, None) is getattr(object, name, None) for name in own)


def _is_importable(value: Any) -> bool:
    """Whether a value is code that a pickle holds by its name."""
    if type(value) is not FunctionType:
        return isinstance(value, type | ModuleType)
    # The project's own has been defined since set-up, as in the body of a loop.
    return _found_by_name(value) and not is_of_project(sys.modules[value.__module__])


def _found_by_name(code: Any) -> bool:
    with suppress(AttributeError, KeyError):
        return reduce(getattr, code.__qualname__.split("."), sys.modules[code.__module__]) is code
    return False


class _Values(NamedTuple):
    """A tensor's numbers alone, which are kept beside the pickle."""

    tensor: torch.Tensor


def content_of(value: Any) -> Any:
    """Return what `values.fill` needs to give an object of the kind VALUES its present content."""
    if isinstance(value, torch.Tensor):
        return _Values(value)
    if isinstance(value, np.ndarray):
        return np.asarray(value).view()
    return state_of(value) if isinstance(value, GENERATORS) else value[:]


class Packer(pickle.Pickler):
    """Pickles values one after another, so that they may share objects.

    `common` names the tensors that the caller saves by itself, by their ids. `handles` numbers
    the handles that the reader will find by their paths. It will be given those in `named`.
    """

    def __init__(
        self,
        nodes: Mapping[int, Node] = {},
        common: Mapping[int, str] = {},
        handles: Mapping[int, int] = {},
        named: Mapping[int, str] = {},
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self._nodes, self._common, self._handles = nodes, common, handles
        self._named = named
        self.tensors: list[torch.Tensor] = []
        self.sharded: list[torch.Tensor] = []
        self.references: dict[Node, int] = {}
        self._folders = {os.environ[name]: name for name in _FOLDERS if os.environ.get(name)}
        self._variables = {text: name for name, text in os.environ.items() if len(text) > 15}

    @cached_property
    def _memory(self) -> dict[Any, Any]:
        tensors = (node.value for node in self._nodes.values() if node.kind == Kind.VALUES)
        return {memory_of(tensor): tensor for tensor in tensors} | anchors(self._nodes)

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        cls = type(value)
        if cls is float:
            return None
        if id(value) in self._named:
            return "named", self._named[id(value)].encode()
        if node := self._nodes.get(value if cls is int else id(value)):
            number = self.references.setdefault(node, len(self.references))
            return "id" if cls is int else "object", number
        if cls is str:
            return self._variable(value) if is_private_text(value) else None
        if cls is _Values:
            return self._tensor(value.tensor)
        return ("handle", self._handles[id(value)]) if id(value) in self._handles else None

    def _variable(self, text: str) -> tuple[Any, ...] | None:
        """Keep the secrets and folders of the environment out of the pickle."""
        for folder, name in self._folders.items():
            if text == folder or text.startswith(f"{folder}/"):
                return "variable", name.encode(), os.fsencode(text.removeprefix(folder))
        return (
            ("variable", self._variables[text].encode(), b"") if text in self._variables else None
        )

    def _tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if id(tensor) in self._common:
            return "common", self._common[id(tensor)].encode()
        kept = self.sharded if shards.is_sharded(tensor) else self.tensors
        kept.append(tensor)
        return "sharded" if kept is self.sharded else "tensor", len(kept) - 1

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, type):
            is_named = _found_by_name(value) or value.__module__ == "builtins"
            return NotImplemented if is_named else (encoding.find, (encoding.name_of(value),))
        if isinstance(value, ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, PurePath):
            return cls, (str(value),)
        if cls is FunctionType and not _is_importable(value):
            code = marshal.dumps(value.__code__), value.__globals__["__name__"], value.__closure__
            return _function, code, _but(value, "__closure__"), None, None, _set_attributes
        if cls is CellType:
            return _cell, (), _but(value), None, None, _set_attributes
        if cls is MethodType:
            return _method, (value.__func__, value.__self__)
        if cls is weakref.ref and value() is not None:
            return weakref.ref, (value(),)
        if cls is not FunctionType and kind_of(value) == Kind.HANDLE:
            raise TypeError(f"it holds a {cls.__name__}")
        if hasattr(cls, "__getattr__") and _pickles_as_any(cls):
            # Pickle would ask the empty copy for `__setstate__`, and `__getattr__` needs its state.
            make, arguments, _, *items = value.__reduce_ex__(4)
            return make, arguments, _but(value), *items, _set_attributes
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if not has_plain_values(tensor):
            return NotImplemented  # it knows best how to pickle itself
        memory = memory_of(tensor)
        base = self._memory.get(memory) if memory else None
        source: tuple[Any, ...]
        if base is not None and base.dtype == tensor.dtype:  # a view stays one
            source = _view, (base, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        else:
            source = _copy, (_Values(tensor), tensor.is_cuda)
            if memory and tensor.is_contiguous() and tensor.nbytes == memory[2]:
                self._memory[memory] = tensor
        cls = None if shards.is_sharded(tensor) else type(tensor)
        attributes = _but(tensor) if tensor.is_leaf else vars(tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        return _tensor, (*source, cls, is_parameter), attributes, None, None, _set_attributes


class Unpacker(pickle.Unpickler):
    """Reads what a `Packer` wrote. `find` gets the kind and the key of each thing beside it."""

    def __init__(self, content: bytes, find: Callable[[str, Any], Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._find = find
        self.misses = 0  # how often something was not found

    def persistent_load(self, key: tuple[Any, ...]) -> Any:
        try:
            if key[0] == "variable":
                return os.environ[key[1].decode()] + os.fsdecode(key[2])
            return id(self._find("object", key[1])) if key[0] == "id" else self._find(*key)
        except LookupError:
            self.misses += 1
            return None


def packed(value: Any) -> torch.Tensor:
    """Return a value that refers to nothing of set-up's as bytes, which any checkpoint can hold."""
    packer = Packer()
    packer.dump(value)
    tensors = [tensor.detach().to("cpu", copy=True) for tensor in packer.tensors]
    return as_tensor(pickle.dumps((packer.file.getvalue(), tensors)))


def unpacked(stored: torch.Tensor) -> Any:
    content, tensors = pickle.loads(as_bytes(stored))
    return Unpacker(content, lambda _, number: tensors[number]).load()


def as_tensor(content: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(content), np.uint8))


def as_bytes(stored: torch.Tensor) -> bytes:
    return stored.numpy().tobytes()


def _but(value: Any, *names: str) -> dict[str, Any]:
    unwanted = ("__class__", *names)
    return {name: part for name, part in attributes_of(value).items() if name not in unwanted}


# A checkpoint calls the functions below by their names.


def _set_attributes(value: Any, attributes: Mapping[str, Any]) -> None:
    for name, part in attributes.items():
        set_attribute(value, name, part)


def _function(code: bytes, module: str, cells: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(marshal.loads(code), vars(importlib.import_module(module)), closure=cells)


def _cell() -> CellType:
    return CellType()


def _method(function: Any, owner: Any) -> MethodType:
    return MethodType(function, owner)


def _view(base: torch.Tensor, size: Sequence[int], stride: Sequence[int], at: int) -> torch.Tensor:
    return base.detach().as_strided(size, stride, at)


def _copy(saved: shards.Saved, was_on_gpu: bool) -> torch.Tensor:
    if shards.is_sharded(saved):
        return saved.clone()  # type: ignore[union-attr]
    copy = copy_of(saved, None, None)
    return copy.cuda() if was_on_gpu and torch.cuda.is_available() else copy


def _tensor(
    make: Callable[..., torch.Tensor], source: Any, cls: type | None, is_parameter: bool
) -> torch.Tensor:
    tensor = make(*source)
    if cls is None:  # it is sharded
        return nn.Parameter(tensor) if is_parameter else tensor
    return tensor if cls is torch.Tensor else torch.Tensor._make_subclass(cls, tensor)
