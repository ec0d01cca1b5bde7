"""Copy and read a framework's own checkpoint, which is a pickle and may hold any object."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from snaplaunch.checkpoints.shards import Unread, is_sharded, local

Key = int | str  # text for a sharded tensor. Those are counted apart, so that all ranks agree


class Pickled(pickle.Pickler):
    """A value, pickled without its tensors, so that it can be rebuilt around copies of them."""

    def __init__(self, value: Any) -> None:
        super().__init__(file := io.BytesIO())
        self.tensors: dict[Key, Any] = {}
        self._keys: dict[object, Key] = {}  # by memory, so that tied weights share one
        self._sharded = 0
        self.dump(value)
        self.content = file.getvalue()

    def persistent_id(self, value: Any) -> tuple[Key, bool] | None:
        is_shared_out = type(value) is Unread or (
            isinstance(value, torch.Tensor) and is_sharded(value)
        )
        if not is_shared_out and (
            type(value) is not torch.Tensor or value.is_meta or value.is_nested
        ):
            return None
        if (key := self.key_of(value)) is None:
            key = f"sharded {self._sharded}" if is_shared_out else len(self.tensors)
            self._sharded += is_shared_out
            self._keys[_memory_of(value)] = key
            self.tensors[key] = value if type(value) is Unread else value.detach()
        return key, getattr(value, "requires_grad", False)

    def key_of(self, tensor: Any) -> Key | None:
        return self._keys.get(_memory_of(tensor))

    def rebuilt(self, tensors: Mapping[Key, Any]) -> Any:
        return rebuilt(self.content, tensors)


def rebuilt(content: bytes, tensors: Mapping[Key, Any]) -> Any:
    return _WithTensors(io.BytesIO(content), tensors).load()


class _WithTensors(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Mapping[Key, Any]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, reference: tuple[Key, bool]) -> Any:
        tensor = self._tensors[reference[0]]
        return tensor if type(tensor) is Unread else tensor.detach().requires_grad_(reference[1])


def _memory_of(tensor: Any) -> object:
    if not isinstance(tensor, torch.Tensor):
        return id(tensor)
    if is_sharded(tensor):  # an empty shard has no address
        return local(tensor).untyped_storage(), local(tensor).storage_offset(), tensor.shape
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return object()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def unpicklable(value: Any, place: str = "") -> str | None:
    """Name the innermost part of a value that does not survive pickling, and say why."""
    try:
        pickled = Pickled(value)
        pickled.rebuilt(pickled.tensors)
    except Exception as error:
        items = enumerate(value) if isinstance(value, list | tuple) else ()
        parts = value.items() if isinstance(value, dict) else items
        inner = (unpicklable(part, f"{place}.{key}") for key, part in parts)
        return next(filter(None, inner), f"{place.lstrip('.')} ({error})")
    return None


def read(path: Path) -> dict[str, Any]:
    """Map a checkpoint into memory. Unpickling it can run any code."""
    state: dict[str, Any] = torch.load(str(path), "cpu", weights_only=False, mmap=True)
    return state
