"""State that no state_dict holds: counters, flags, running metrics, buffers and generators.

Only what has changed since training began is saved. All else the script sets up again by itself.
"""

import random
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from snaplaunch.ranks.digests import GENERATORS, generator_digest, tensor_digest
from snaplaunch.ranks.torch_private import writes_to

Saved = dict[tuple[str, str], Any]  # by the owner's name and the attribute's

_SCALARS = (bool, int, float, str, type(None), np.number)
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
_MOST_ITEMS, _MOST_NUMBERS = 1000, 1_000_000  # beyond these, the content is not compared
_NOT_PLAIN = object()
_GENERATOR = "__generator__"  # marks a saved value as a generator's state


class Attributes:
    def __init__(
        self, owners: Mapping[str, object], spared: Collection[str] = (), *, shallow: bool = False
    ) -> None:
        """Note the initial values. `shallow` takes only scalars and generators, to skip data."""
        self._owners, self._spared, self._shallow = owners, spared, shallow
        self._first = {key: _signature(value) for key, value in self._values()}

    def _values(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for name, owner in self._owners.items():
            values = dict(getattr(owner, "__dict__", {}))
            if isinstance(owner, nn.Module):
                values = {key: values[key] for key in values.keys() - _OF_EVERY_MODULE}
                values |= dict(owner.named_buffers(recurse=False))
            for key, value in values.items():
                is_wanted = not self._shallow or isinstance(value, _SCALARS + GENERATORS)
                if is_wanted and key not in self._spared:
                    yield (name, key), value

    def changed(self) -> Saved:
        saved = {}
        for key, value in self._values():
            signature = _signature(value)
            if signature is not _NOT_PLAIN and signature != self._first.get(key, _NOT_PLAIN):
                saved[key] = _detached(value)
        return saved

    def restore(self, saved: Saved) -> None:
        for (name, key), value in saved.items():
            self._first.pop((name, key), None)  # it may have started with this value only now
            if (owner := self._owners.get(name)) is None:
                continue
            now = getattr(owner, key, None)
            if type(value) is dict and _GENERATOR in value:
                vars(owner)[key] = _with_state(now, value)
            elif isinstance(owner, nn.Module) and key not in vars(owner):
                _set_on_module(owner, key, value)
            else:
                vars(owner)[key] = value


def _set_on_module(module: nn.Module, key: str, value: Any) -> None:
    """Set a module's attribute. A buffer is filled in place if possible, as it may be shared."""
    now = getattr(module, key, None)
    if isinstance(now, torch.Tensor) and (now.shape, now.dtype) == (value.shape, value.dtype):
        now.data.copy_(value)
    else:
        setattr(module, key, value)


def generator_state(generator: Any) -> dict[str, Any]:
    """Return a random generator's state as plain data."""
    if isinstance(generator, torch.Generator):
        device = str(generator.device)
        return {_GENERATOR: "torch", "state": generator.get_state(), "device": device}
    if isinstance(generator, random.Random):
        return {_GENERATOR: "python", "state": generator.getstate()}
    if isinstance(generator, np.random.Generator):
        return {_GENERATOR: "numpy", "state": generator.bit_generator.state}
    return {_GENERATOR: "legacy numpy", "state": generator.get_state(legacy=False)}


def _with_state(generator: Any, saved: dict[str, Any]) -> Any:
    """Restore a generator in place if there is one, since a loader and its sampler may share it."""
    kind, state = saved[_GENERATOR], saved["state"]
    if kind == "torch":
        return (generator or torch.Generator(saved["device"])).set_state(state)
    if kind == "python":
        generator = generator if isinstance(generator, random.Random) else random.Random()
        generator.setstate(state)
    elif kind == "numpy":
        if not isinstance(generator, np.random.Generator):
            generator = np.random.Generator(getattr(np.random, state["bit_generator"])())
        generator.bit_generator.state = state
    else:
        if not isinstance(generator, np.random.RandomState):
            generator = np.random.RandomState(getattr(np.random, state["bit_generator"])())
        generator.set_state(state)
    return generator


def _signature(value: Any, depth: int = 0) -> object:
    """Return a value that changes when `value` does, or _NOT_PLAIN if that cannot be saved."""
    if isinstance(value, _SCALARS):
        return repr(value)
    if type(value) is torch.Tensor and not (value.is_meta or value.is_quantized or value.is_nested):
        is_small = value.numel() <= _MOST_NUMBERS
        return tensor_digest(value) if is_small else (id(value), writes_to(value))
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes()) if value.size <= _MOST_NUMBERS else id(value)
    if depth == 0 and (digest := generator_digest(value)) is not None:
        return digest
    if type(value) in (list, tuple, dict, set) and depth < 8:
        items = list(value.items() if isinstance(value, dict) else value)
        inner = [_signature(item, depth + 1) for item in items[:_MOST_ITEMS]]
        return _NOT_PLAIN if any(part is _NOT_PLAIN for part in inner) else (len(items), inner)
    return _NOT_PLAIN


def _detached(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, GENERATORS):
        return generator_state(value)
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return type(value)(map(_detached, value)) if type(value) in (list, tuple) else value
