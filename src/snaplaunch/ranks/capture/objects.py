"""How the capture sees a Python object: its kind, its attributes and its items."""

import dis
import functools
import gc
import inspect
import logging
import mmap
import random
import re
import sys
import sysconfig
from array import array
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, timedelta
from enum import Enum, auto
from numbers import Number
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from snaplaunch.ranks.seeding import GENERATORS, GLOBALS
from snaplaunch.ranks.torch_private import KEPT_ITERATOR, LOADER_ITERATOR, TENSOR_HOOKS

BULK = 10_000  # items. Those of a larger container are not followed one by one
GONE = ...  # stands for an attribute or an item that is not there


class Kind(Enum):
    ATOM = auto()  # it cannot change
    VALUES = auto()  # a tensor, an array or a random generator, which is filled in place
    OPAQUE = auto()  # only pickle sees into it, so it is replaced as a whole
    HANDLE = auto()  # it belongs to this process, and is no state: a file, a logger, a bar
    HOLDER = auto()  # it has attributes or items


_ATOMS = (
    *(type(None), type(GONE), Number, str, bytes, range, slice, Enum, PurePath, date, timedelta),
    *(np.generic, np.dtype, torch.dtype, torch.device, torch.Size, re.Pattern, logging.Logger),
)
_CONTAINERS = frozenset({dict, OrderedDict, list, tuple, set, frozenset, deque})
_HANDLE_MODULES = re.compile(
    r"(_?io|os|_?thread|threading|queue|multiprocessing|concurrent|_?asyncio|subprocess|socket"
    r"|tempfile|filelock|logging|loguru|contextlib|typing|unittest|_pytest|urllib3|requests|httpx|fsspec"
    r"|tqdm|rich|matplotlib|tensorboardX?|wandb|mlflow|comet_ml|neptune|clearml|aim|swanlab|trackio"
    r"|optuna|ray|pyarrow|datasets\.table|snaplaunch|accelerate|deepspeed"
    r"|torch\.(distributed|_dynamo|_inductor|profiler|cuda\.streams|utils\.tensorboard)"
    r"|transformers\.(integrations\.integration_utils|trainer_utils)"
    r"|(lightning\.\w+|pytorch_lightning|lightning_fabric)\.(trainer|loops|strategies|loggers|cli"
    r"|profilers|plugins|accelerators|callbacks\.(progress|timer|checkpoint|throughput_monitor))"
    r")(\.|$)"
)
# These wrap what is state, and keep notes on this process beside it.
_WRAPPERS = ("DistributedDataParallel", "LightningOptimizer", "_StatefulBaseDataLoaderIter")
_LIBRARIES = ("torch", "transformers", "lightning", "pytorch_lightning", "numpy", "snaplaunch")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FIELDS: dict[type, tuple[str, ...]] = {  # attributes that are in no `__dict__`
    FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    MethodWrapperType: ("__self__",),
    CellType: ("cell_contents",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    defaultdict: ("default_factory",),
    torch.Tensor: ("requires_grad", TENSOR_HOOKS),
}
_class_of: Callable[[Any], Any] = type  # which no `__class__` can fool


def kind_of(value: Any) -> Kind:
    if kind := _kind_of_instances(_class_of(value)):
        return kind
    if isinstance(value, type):
        return Kind.HOLDER if is_of_project(sys.modules.get(value.__module__)) else Kind.ATOM
    if isinstance(value, ModuleType):
        return Kind.HOLDER if is_of_project(value) else Kind.ATOM
    if isinstance(value, FunctionType):
        is_handle = _HANDLE_MODULES.match(value.__globals__.get("__name__", ""))
        return Kind.HANDLE if is_handle else Kind.HOLDER
    if isinstance(value, GeneratorType):
        return Kind.HANDLE if can_start_again(value) else Kind.OPAQUE
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    is_shared = isinstance(value, mmap.mmap) or any(value is generator for generator in GLOBALS)
    return Kind.HANDLE if is_shared else Kind.VALUES


@functools.lru_cache(4096)
def _kind_of_instances(cls: type) -> Kind | None:
    """Return the kind that all instances of a class have, or None if it depends."""
    names = {base.__name__ for base in cls.__mro__}
    if issubclass(cls, _ATOMS):
        return Kind.ATOM
    if issubclass(cls, random.SystemRandom) or names.intersection(_WRAPPERS):
        return Kind.HANDLE
    if issubclass(cls, LOADER_ITERATOR):  # it was made before loaders were followed
        return Kind.OPAQUE
    if issubclass(cls, (type, ModuleType, FunctionType, GeneratorType, np.ndarray, *GENERATORS)):
        return None
    if issubclass(cls, torch.Tensor | bytearray | array):
        return Kind.VALUES
    if issubclass(cls, nn.Module | Optimizer | Dataset | Sampler):
        return Kind.HOLDER
    bases = (
        base
        for base in cls.__mro__[1:]
        if base.__module__ not in ("typing", "contextlib") and not vars(base).get("_is_protocol")
    )
    if any(_HANDLE_MODULES.match(str(base.__module__)) for base in (cls, *bases)):
        return Kind.HANDLE
    if is_of_an_extension(cls) and hasattr(cls, "__setstate__") and not hasattr(cls, "__members__"):
        return Kind.OPAQUE
    is_built_in_iterator = hasattr(cls, "__next__") and not inspect.isfunction(cls.__next__)
    return Kind.OPAQUE if is_built_in_iterator or "NDFrame" in names else Kind.HOLDER


def is_of_an_extension(cls: type) -> bool:
    """Whether a class is written in C, by a library that the capture does not know."""
    package = str(cls.__module__).partition(".")[0]
    if package in sys.stdlib_module_names or package in (*_LIBRARIES, "pandas"):
        return cls.__name__ == "SwigPyObject"
    file = vars(sys.modules.get(cls.__module__, sys)).get("__file__")
    return type(cls).__name__ in ("pybind11_type", "nb_type") or str(file).endswith(".so")


def can_start_again(generator: "GeneratorType[Any, Any, Any]") -> bool:
    """Whether a new generator would go on as this one does.

    That holds if it has ended, keeps nothing, or runs through a loader that is restored.
    """
    frame = generator.gi_frame
    if frame is None or _HANDLE_MODULES.match(frame.f_globals.get("__name__", "")):
        return True
    held: list[Any] = [generator]
    for holder in held:
        inner = (part for part in gc.get_referents(holder) if part is not holder)
        held += [part for part in inner if isinstance(part, Iterator | FrameType)][: 99 - len(held)]
    if any(getattr(type(part), "resumes_by_itself", False) for part in held):
        return True
    operations = {step.opname for step in dis.get_instructions(generator.gi_code)}
    return not any(re.match("STORE_(FAST|DEREF)|GET_(YIELD_FROM_)?ITER", op) for op in operations)


def is_of_project(module: object) -> bool:
    """Whether a module is the user's own, and no installed library's."""
    scope = vars(module) if isinstance(module, ModuleType) else {}
    name, file = str(scope.get("__name__")), scope.get("__file__")
    if not isinstance(file, str) or name.partition(".")[0] in _LIBRARIES:
        return False
    if name == "__main__":
        return not str(scope.get("__package__")).startswith("snaplaunch.")
    return not ("-packages/" in file or file.startswith(_STANDARD_LIBRARY))


def project_modules() -> dict[str, ModuleType]:
    modules = sys.modules.copy().items()
    return {name: module for name, module in modules if is_of_project(module)}


def attributes_of(value: Any) -> dict[str, Any]:
    """Return a copy of an object's own attributes, without running any of its code."""
    cls = _class_of(value)
    if cls in _CONTAINERS:
        return {}
    if issubclass(cls, type | ModuleType):
        own = {name: part for name, part in vars(value).items() if not name.startswith("__")}
        return own | {"__bases__": value.__bases__} if isinstance(value, type) else own
    own = dict(_dict_of(value))
    if issubclass(cls, DataLoader):
        own.pop(KEPT_ITERATOR, None)
    for name in _fields(cls):
        with suppress(AttributeError, ValueError):  # an empty slot or cell
            own[name] = cls if name == "__class__" else object.__getattribute__(value, name)
    return own


def set_attribute(holder: Any, name: str, value: Any) -> None:
    """Set an attribute or, given `GONE`, delete it. The object's own hooks do not run."""
    owner = type if isinstance(holder, type) else object
    if owner is type or name in _fields(_class_of(holder)):
        if value is GONE:
            owner.__delattr__(holder, name)
        else:
            owner.__setattr__(holder, name, value)
    elif value is GONE:
        del _dict_of(holder)[name]
    else:
        _dict_of(holder)[name] = value


def _dict_of(value: Any) -> dict[str, Any]:
    try:
        own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return own


@functools.lru_cache(4096)
def _fields(cls: type) -> tuple[str, ...]:
    names = [name for base in cls.__mro__ for name in _FIELDS.get(base, ())]
    is_sharded = issubclass(cls, torch.Tensor) and hasattr(cls, "device_mesh")  # slots hold values
    for base in (base for base in cls.__mro__ if "__slots__" in vars(base) and not is_sharded):
        names += [name for name, slot in vars(base).items() if inspect.ismemberdescriptor(slot)]
    return (*names, "__class__")


def items_of(value: Any) -> dict[Any, Any] | list[Any] | None:
    """Return what a container holds, or None for any other object. It may be no copy."""
    cls = _class_of(value)
    if cls is dict or cls is list:
        return value  # type: ignore[no-any-return]
    base = _container_base(cls)
    if base is None:
        return None
    return dict(base.items(value)) if issubclass(base, dict) else list(base.__iter__(value))


def set_items(container: Any, items: Any) -> None:
    base = _container_base(_class_of(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, item in items.items():
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


@functools.lru_cache(4096)
def _container_base(cls: type) -> Any:
    return next((base for base in cls.__mro__ if base in _CONTAINERS), None)


def reachable(
    roots: Mapping[str, Any], enters: Callable[[Any], bool], most_items: int = BULK
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield all that the roots hold, but atoms and handles, each with the keys that lead to it."""
    found = [((name,), root) for name, root in roots.items()]
    seen = {id(root) for root in roots.values()}
    for path, value in found:
        yield path, value
        if isinstance(value, type | ModuleType) or (len(path) > 1 and not enters(value)):
            continue
        items = items_of(value) or []
        if len(items) > most_items or isinstance(value, set | frozenset):
            items = []
        keyed = items.items() if isinstance(items, dict) else enumerate(items)
        for key, part in (*attributes_of(value).items(), *keyed):
            if id(part) not in seen and kind_of(part) not in (Kind.ATOM, Kind.HANDLE):
                seen.add(id(part))
                found.append(((*path, key), part))  # type: ignore[arg-type]
