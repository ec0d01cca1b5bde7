"""Write state in the few types that `torch.load(weights_only=True)` takes, and bring it back.

A value of any other type becomes a tagged dict: its kind, the nearest plain `value`, and whatever
else it takes to rebuild it. Rebuilding runs no constructor of the user's classes.
"""

import copy
import dataclasses
import importlib
import inspect
import sys
from argparse import Namespace
from array import array
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial, reduce
from pathlib import PurePath
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import nn

from snaplaunch.checkpoints.shards import Unread, holds, is_partial, is_sharded

Place = tuple[Any, ...]  # the keys that lead to a value, from its registered name on
Factories = Mapping[str, Any]  # see `own_factories`

_KIND, _ARRAY = "__kind__", "__ndarray__"
_SCALARS = (type(None), bool, float, complex, str, torch.dtype, torch.device, torch.Size)
_LONGEST_INT = 2000  # bits; torch's loader lacks the opcode for much longer ones
_MAPPINGS = (OrderedDict, Counter, defaultdict, dict)
_IMMUTABLE = (tuple, frozenset, str, bytes, int, float)
_BASES = (*_MAPPINGS, list, set, deque, *_IMMUTABLE)


class _Part(Enum):
    """Path elements of a `Place` that no key of the user's can equal."""

    KEYS = "keys"
    ATTRIBUTES = "attributes"

    def __str__(self) -> str:
        return self.value


class Encoder:
    """Copies a value into its stored form. `copy_tensor` decides what becomes of tensors."""

    def __init__(
        self, copy_tensor: Callable[[torch.Tensor, Place], Any], factories: Factories
    ) -> None:
        self._copy_tensor, self._factories = copy_tensor, factories

    def encode(self, value: Any, place: Place) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if len(place) > 100:
            raise _refusal(place[:2], "holds itself")
        if isinstance(value, torch.Tensor):
            return self._tensor(value, place)
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, place)
        if kind in _BASES:
            return self._built_in(value, kind, place)
        if isinstance(value, Enum):
            return _tagged("enum", self.encode(value.value, place), cls=name_of(kind))
        if isinstance(value, PurePath):
            return _tagged("path", str(value), cls=name_of(kind))
        omegaconf = sys.modules.get("omegaconf")  # an adapted script's environment may lack it
        if omegaconf and isinstance(value, omegaconf.Container):
            configs = omegaconf.OmegaConf
            content = self.encode(configs.to_container(value, resolve=True), place)
            flags = {"struct": configs.is_struct(value), "readonly": configs.is_readonly(value)}
            return _tagged("config", content, flags=flags)
        if kind is range:
            return _tagged("range", (value.start, value.stop, value.step))
        if kind is bytearray:
            return _tagged("bytearray", self.encode(bytes(value), place))
        if kind is array:
            return _tagged("array", value.tolist(), code=value.typecode)
        if kind is MappingProxyType:
            return _tagged("proxy", self.encode(dict(value), place))
        return self._instance(value, place)

    def _built_in(self, value: Any, base: type, place: Place) -> Any:
        """Encode the content of a built-in type, or of a subclass of it."""
        if base in _MAPPINGS:
            return self._mapping(value, base, place)
        if base is int:
            number = int.__int__(value)
            return number if number.bit_length() < _LONGEST_INT else _tagged("int", hex(number))
        if base is float:
            return float.__float__(value)
        if base is str:
            return str.__str__(value)
        if base is bytes:  # pickle writes empty bytes as a call that torch's loader refuses
            return bytes(value) or _tagged("bytes", "")
        items = [self.encode(item, (*place, index)) for index, item in enumerate(value)]
        if base is deque:
            return _tagged("deque", items, maxlen=value.maxlen)
        if base is frozenset or (base is set and not all(map(_is_key, items))):
            return _tagged(base.__name__, items)
        return base(items)

    def _mapping(self, value: Any, base: type, place: Place) -> Any:
        keys = [self.encode(key, (*place, _Part.KEYS, index)) for index, key in enumerate(value)]
        items = [self.encode(item, (*place, key)) for key, item in value.items()]
        if base is defaultdict or not all(map(_is_key, keys)) or {_KIND, _ARRAY} & set(keys):
            factory = self._factory(value.default_factory, place) if base is defaultdict else None
            return _tagged("mapping", items, keys=keys, cls=name_of(base), factory=factory)
        stored = base(dict(zip(keys, items, strict=True)))
        if type(value) is OrderedDict:  # a module's state_dict notes its layers' versions here
            vars(stored).update(self.encode(vars(value), (*place, _Part.ATTRIBUTES)))
        return stored

    def _factory(self, factory: Any, place: Place) -> Any:
        """Encode a defaultdict's factory by name, by place, or by the constant that it returns."""
        if factory is None:
            return None
        with suppress(AttributeError, LookupError):
            if find(name_of(factory)) is factory:
                return _tagged("name", name_of(factory))
        if repr(place) in self._factories:
            return _tagged("own", repr(place))
        if _is_self_contained(factory):
            first, second = (as_stored(factory(), (*place, "default"), {}) for _ in range(2))
            if same(first, second):
                return _tagged("constant", first)
        raise _refusal(place, "is a defaultdict whose factory is no class or top-level function")

    def _tensor(self, tensor: torch.Tensor, place: Place) -> Any:
        kind, learns = type(tensor), tensor.requires_grad and tensor.is_leaf
        if nn.parameter.is_lazy(tensor):  # it has no values before the first forward pass
            return None
        if is_partial(tensor):
            raise TypeError(
                f"Cannot checkpoint {'.'.join(map(str, place))}, which is a sharded tensor that "
                "the ranks have yet to add up. Keep its full_tensor() instead."
            )
        if (kind is torch.Tensor and not learns) or is_sharded(tensor):
            return self._copy_tensor(tensor.detach(), place)
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            if kind not in torch.serialization.get_safe_globals():
                raise _refusal(place, f"is a {kind.__name__}")
            return self._copy_tensor(tensor.detach(), place)
        content = self._copy_tensor(tensor.detach().as_subclass(torch.Tensor), place)
        attributes = self.encode(vars(tensor), (*place, _Part.ATTRIBUTES))
        return _tagged("tensor", content, cls=name_of(kind), learns=learns, attributes=attributes)

    def _numpy(self, value: Any, place: Place) -> Any:
        if isinstance(value, np.generic):
            item = value.item()
            nearest = self.encode(item, place) if type(item) in (*_SCALARS, int) else str(item)
            return _tagged("scalar", nearest, array=self._numpy(np.asarray(value), place))
        if isinstance(value, np.ma.MaskedArray):
            rest = self.encode((np.ma.getmask(value), value.fill_value), (*place, "mask"))
            return _tagged("masked", self._numpy(value.data, place), rest=rest)
        if type(value) in (np.matrix, np.recarray):
            return _tagged("view", self._numpy(np.asarray(value), place), cls=name_of(type(value)))
        if type(value) not in (np.ndarray, np.memmap):
            raise _refusal(place, f"is a {type(value).__name__}")
        if value.dtype == object:
            return _tagged("objects", self.encode(list(value.flat), place), shape=value.shape)
        if value.dtype.hasobject:
            raise _refusal(place, f"is an array of {value.dtype}")
        stored = {
            _ARRAY: value.tobytes() or "",
            "dtype": dtype_to_descr(value.dtype),
            "shape": value.shape,
        }
        return _tagged("fortran", stored) if np.isfortran(value) else stored

    def _instance(self, value: Any, place: Place) -> Any:
        """Encode a subclass of a built-in type, or an object that is all in its attributes."""
        kind = type(value)
        base = next((built_in for built_in in _BASES if isinstance(value, built_in)), None)
        if base is None and not _is_record(kind):
            raise _refusal(place, f"is a {kind.__name__}")
        attributes = _attributes(value)
        mirrors = getattr(value, "__dict__", None) is value  # a dict whose keys are its attributes
        stored = self.encode(
            {} if mirrors else attributes, (*place, _Part.ATTRIBUTES) if base else place
        )
        if base is None:
            return _tagged("record", stored, cls=name_of(kind))
        content = self._built_in(value, base, place)
        return _tagged(
            "subclass", content, cls=name_of(kind), attributes=None if mirrors else stored
        )


def own_factories(state: Any, place: Place) -> dict[str, Any]:
    """Return the factories of the defaultdicts in an object's initial state, by place.

    A closure cannot be stored, but the object has the same one when it is built again.
    """
    found = {repr(place): state.default_factory} if isinstance(state, defaultdict) else {}
    for key, item in state.items() if isinstance(state, dict) else ():
        found |= own_factories(item, (*place, key))
    return found


def as_stored(value: Any, place: Place, factories: Factories) -> Any:
    """Encode a value without copying its tensors, to check or compare it."""
    return Encoder(lambda tensor, _: tensor, factories).encode(value, place)


def decode(stored: Any, factories: Factories) -> Any:
    """Rebuild a value from its stored form. Tensors are reused, not copied."""
    inner = partial(decode, factories=factories)
    if type(stored) in (list, tuple, set):
        return type(stored)(map(inner, stored))
    if not isinstance(stored, dict):
        return stored
    if stored.get(_KIND) == "own":
        return factories.get(stored["value"])
    if _KIND in stored:
        parts = {name: inner(part) for name, part in stored.items() if name != _KIND}
        if "cls" in parts:
            parts["cls"] = find(parts["cls"])
        return _BUILDERS[stored[_KIND]](parts.pop("value"), **parts)
    if _ARRAY in stored:
        content = bytearray(stored[_ARRAY] or b"")
        return np.ndarray(stored["shape"], descr_to_dtype(stored["dtype"]), content)
    return with_items(stored, inner)


def untagged(stored: Any) -> Any:
    """Replace tagged values with the nearest plain ones, for readers that know no tags."""
    if type(stored) in (list, tuple):
        return type(stored)(map(untagged, stored))
    if not isinstance(stored, dict):
        return stored
    if _KIND not in stored:
        return with_items(stored, untagged)
    value = untagged(stored["value"])
    if stored[_KIND] != "mapping":
        return value
    keys = untagged(stored["keys"])
    usable = all(map(_is_key, keys)) and len(set(keys)) == len(keys)
    return dict(zip(keys, value, strict=True)) if usable else list(zip(keys, value, strict=True))


def same(one: Any, other: Any) -> bool:
    """Whether two values are equal in type and content, with tensors and arrays at any depth."""
    if one is other:
        return True
    if is_sharded(one) or isinstance(other, Unread):
        return holds(one, other)
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        comparable = one.layout == other.layout == torch.strided and one.dtype == other.dtype
        return comparable and torch.equal(one.cpu(), other.cpu())
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other)
    if isinstance(one, dict):
        return same(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    return bool(one == other)


def _tagged(kind: str, value: Any, **parts: Any) -> dict[str, Any]:
    return {_KIND: kind, "value": value, **parts}


def _refusal(place: Place, reason: str) -> TypeError:
    return TypeError(
        f"Cannot checkpoint {'.'.join(map(str, place))}, which {reason}. A state_dict may hold "
        "tensors, arrays, numbers, text, paths, enums, and containers and dataclasses of them."
    )


def _is_key(stored: Any) -> bool:
    if type(stored) is tuple:
        return all(map(_is_key, stored))
    return type(stored) in (*_SCALARS, int, bytes)


def _is_record(kind: type) -> bool:
    if issubclass(kind, SimpleNamespace | Namespace) or dataclasses.is_dataclass(kind):
        return True
    return issubclass(kind, Mapping | Sequence) and inspect.isfunction(kind.__getitem__)


def _is_self_contained(function: Any) -> bool:
    """Whether a function reads only modules, classes and constants from outside."""
    if isinstance(function, partial):
        return inspect.isclass(function.func) or function.func is copy.deepcopy
    if not inspect.isfunction(function):
        return False
    outside = inspect.getclosurevars(function)
    used = [*outside.nonlocals.values(), *outside.globals.values()]
    return all(isinstance(value, ModuleType | type) or _is_key(value) for value in used)


def _attributes(value: Any) -> dict[str, Any]:
    slots = {
        name: getattr(value, name)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if inspect.ismemberdescriptor(member) and hasattr(value, name)
    }
    return {**getattr(value, "__dict__", {}), **slots}


def with_items(mapping: Any, change: Callable[[Any], Any]) -> Any:
    changed = copy.copy(mapping)
    for key, item in mapping.items():
        changed[key] = change(item)
    if type(mapping) is OrderedDict:
        vars(changed).update(change(vars(mapping)))
    return changed


def name_of(thing: Any) -> str:
    return f"{thing.__module__}:{thing.__qualname__}"


def find(name: str) -> Any:
    """Return the class or function of this name. A class may also be local to a function."""
    module, _, path = name.partition(":")
    with suppress(AttributeError, ImportError):
        return reduce(getattr, path.split("."), importlib.import_module(module))
    classes: list[type] = [object]
    for kind in classes:
        classes += type.__subclasses__(kind)
    for kind in reversed(classes):  # the newest definition
        if kind.__qualname__ == path and kind.__module__ == module:
            return kind
    raise LookupError(f"The checkpoint holds a {path} of {module}, which is not defined yet.")


def _with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    for name, item in attributes.items():
        object.__setattr__(value, name, item)  # also on a frozen dataclass
    return value


def _build_mapping(value: list[Any], keys: list[Any], cls: Any, factory: Any) -> Any:
    items = dict(zip(keys, value, strict=True))
    return defaultdict(factory, items) if cls is defaultdict else _of_family(cls, dict)(items)


def _build_subclass(value: Any, cls: Any, attributes: dict[str, Any] | None) -> Any:
    base: Any = type(value)
    if hasattr(cls, "n_fields"):  # a named tuple written in C, such as torch.max returns
        return _of_family(cls, tuple)(value)
    if base in _IMMUTABLE:
        built = base.__new__(cls, value)
    else:
        built = base.__new__(cls)
        if base is defaultdict:
            base.__init__(built, value.default_factory, value)
        elif base is deque:
            base.__init__(built, value, value.maxlen)
        elif base is OrderedDict:
            for key, item in value.items():
                base.__setitem__(built, key, item)
        else:
            base.__init__(built, value)
    return _with_attributes(built, {"__dict__": built} if attributes is None else attributes)


def _build_record(value: dict[str, Any], cls: Any) -> Any:
    base: Any = SimpleNamespace if issubclass(cls, SimpleNamespace) else object
    return _with_attributes(base.__new__(cls), value)


def _build_tensor(value: torch.Tensor, cls: Any, learns: bool, attributes: dict[str, Any]) -> Any:
    return _with_attributes(torch.Tensor._make_subclass(cls, value, learns), attributes)


def _build_config(value: Any, flags: dict[str, bool | None]) -> Any:
    configs = importlib.import_module("omegaconf").OmegaConf
    config = configs.create(value, flags={"allow_objects": True})
    configs.set_struct(config, flags["struct"])
    configs.set_readonly(config, flags["readonly"])
    return config


def _of_family(cls: Any, family: type) -> Any:
    """Return `cls` if it is a subclass of `family`, so a checkpoint cannot call just anything."""
    if not (inspect.isclass(cls) and issubclass(cls, family)):
        raise TypeError(f"The checkpoint holds {cls} as a {family.__name__}, which it is not.")
    return cls


_BUILDERS: dict[str, Callable[..., Any]] = {
    "array": lambda value, code: array(code, value),
    "bytearray": bytearray,
    "bytes": lambda value: b"",
    "config": _build_config,
    "constant": lambda value: partial(copy.deepcopy, value),
    "deque": deque,
    "enum": lambda value, cls: _of_family(cls, Enum)(value),
    "fortran": np.asfortranarray,
    "frozenset": frozenset,
    "int": lambda value: int(value, 16),
    "mapping": _build_mapping,
    "masked": lambda value, rest: np.ma.array(value, mask=rest[0], fill_value=rest[1]),
    "name": find,
    "objects": lambda value, shape: np.fromiter(value, object, len(value)).reshape(shape),
    "path": lambda value, cls: _of_family(cls, PurePath)(value),
    "proxy": MappingProxyType,
    "range": lambda value: range(*value),
    "record": _build_record,
    "scalar": lambda value, array: array[()],
    "set": set,
    "subclass": _build_subclass,
    "tensor": _build_tensor,
    "view": lambda value, cls: value.view(cls),
}
