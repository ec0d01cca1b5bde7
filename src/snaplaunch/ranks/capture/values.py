"""Notice a change inside a tensor, an array or an opaque object, and fill the first two again."""

import gc
import pickle
import warnings
import zlib
from array import array
from collections.abc import Container, Iterator
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch import nn

from snaplaunch.checkpoints import shards
from snaplaunch.ranks.capture.objects import Kind, attributes_of, items_of, kind_of
from snaplaunch.ranks.digests import array_digest, tensor_digest
from snaplaunch.ranks.seeding import GENERATORS, set_state, state_of
from snaplaunch.ranks.torch_private import LOADER_ITERATOR, batches_given, writes_to


def form_of(tensor: torch.Tensor) -> str:
    is_formless = nn.parameter.is_lazy(tensor) or tensor.is_nested
    return "" if is_formless else f"{tensor.dtype}{list(tensor.shape)}"


def memory_of(value: Any) -> tuple[Any, int, int] | None:
    """Return the device, address and size of an ordinary tensor's storage, or else None."""
    if type(value) not in (torch.Tensor, nn.Parameter) or value.layout != torch.strided:
        return None
    storage = value.untyped_storage()
    return (value.device, storage.data_ptr(), storage.nbytes()) if storage.data_ptr() else None


def has_plain_values(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_packed = tensor.is_quantized or (is_wrapper and not shards.is_sharded(tensor))
    return bool(form_of(tensor)) and not (tensor.is_meta or is_packed)


def digest_of(value: Any) -> tuple[str, int | None]:
    """Return the form and a checksum of an object of the kind VALUES. None means unreadable.

    A tensor's count of writes would be cheaper, but a write to its `data` does not raise that.
    """
    if isinstance(value, torch.Tensor):
        return form_of(value), tensor_digest(value) if has_plain_values(value) else None
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}", None if value.dtype.hasobject else array_digest(value)
    return "", zlib.crc32(state_of(value) if isinstance(value, GENERATORS) else value)


def stamp_of(value: Any, known: Container[int]) -> object:
    """Return what changes whenever the object does. It is valid in this process alone."""
    if isinstance(value, GeneratorType):
        inner = gc.get_referents(value)
        place = value.gi_frame and (
            value.gi_frame.f_lasti,
            [*map(id, value.gi_frame.f_locals.values())],
        )
        return place, [pickle_stamp(part, known) for part in inner if isinstance(part, Iterator)]
    if isinstance(value, LOADER_ITERATOR):
        return batches_given(value)
    if kind_of(value) != Kind.VALUES:
        return pickle_stamp(value, known)
    if (digest := digest_of(value))[1] is not None:
        return digest
    if isinstance(value, np.ndarray):
        return pickle_stamp(value.tolist(), known)
    return digest[0] and (digest[0], writes_to(value))


def pickle_stamp(value: Any, known: Container[int]) -> int:
    """Checksum a value at the speed of pickle. Objects whose ids are `known` count by identity."""
    pickler = _Stamper(summing := _Summing(), value, known)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # itertools are giving up pickle
            pickler.dump(value)
    except Exception:
        return zlib.crc32(repr(value).encode()) if isinstance(value, Iterator) else 0
    return summing.checksum


class _Summing:
    checksum = 0

    def write(self, data: Any) -> None:
        self.checksum = zlib.crc32(data, self.checksum)


class _Stamper(pickle.Pickler):
    def __init__(self, file: _Summing, top: Any, known: Container[int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._top, self._known = top, known
        self.fast = True  # with no memo, the bytes do not depend on reference counts

    def reducer_override(self, value: Any) -> Any:
        if value is self._top or value is tuple:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            return tuple, ((id(value), writes_to(value)),)
        kind = kind_of(value)
        if id(value) in self._known or kind == Kind.HANDLE or callable(value):
            return tuple, ((id(value),),)
        if kind == Kind.VALUES:
            return tuple, ((stamp_of(value, self._known),),)
        is_of_a_table = kind == Kind.OPAQUE or type(value).__module__.startswith("pandas.")
        if kind == Kind.ATOM or is_of_a_table:
            return NotImplemented
        return tuple, ((attributes_of(value), items_of(value)),)


def fill(target: Any, saved: Any) -> None:
    """Give an object of the kind VALUES the content that `packing.content_of` took from one."""
    if isinstance(target, torch.Tensor):
        _fill_tensor(target, saved)
    elif isinstance(target, GENERATORS):
        set_state(target, saved)
    elif isinstance(target, bytearray | array):
        target[:] = saved
    elif target.flags.writeable:  # or else it is a view, and changes with its base
        if target.shape != saved.shape:
            target.resize(saved.shape, refcheck=False)
        target[...] = saved


def _fill_tensor(target: Any, saved: shards.Saved) -> None:
    if nn.parameter.is_lazy(target):
        target.materialize(saved.shape, dtype=saved.dtype)
    elif (target.shape, target.dtype) != (saved.shape, saved.dtype):
        target.data = torch.empty(saved.shape, dtype=saved.dtype, device=target.device)
    is_ordinary = target.layout == torch.strided
    if is_ordinary and any(
        not step and size > 1 for step, size in zip(target.stride(), target.shape, strict=True)
    ):
        return  # an expanded view changes with its base
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        if isinstance(saved, shards.Unread) or shards.is_sharded(target) > shards.is_sharded(saved):
            shards.fill(target, saved)
        else:
            target.copy_(saved)
