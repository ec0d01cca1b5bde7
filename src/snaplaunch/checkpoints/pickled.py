"""Copy and read a framework's own checkpoint, which is a pickle and may hold any object."""

import io
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch


class Pickled:
    """A value, pickled without its tensors, so that it can be rebuilt around copies of them."""

    def __init__(self, value: Any) -> None:
        pickler = _WithoutTensors(file := io.BytesIO())
        pickler.dump(value)
        self.tensors, self._content = pickler.tensors, file.getvalue()

    def rebuilt(self, tensors: Mapping[int, torch.Tensor]) -> Any:
        return _WithTensors(io.BytesIO(self._content), tensors).load()


class _WithoutTensors(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}
        self._numbers: dict[object, int] = {}  # by memory, so that tied weights share one

    def persistent_id(self, value: Any) -> tuple[int, bool] | None:
        if type(value) is not torch.Tensor or value.is_meta or value.is_nested:
            return None
        number = self._numbers.setdefault(_memory_of(value), len(self._numbers))
        self.tensors.setdefault(number, value.detach())
        return number, value.requires_grad


class _WithTensors(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Mapping[int, torch.Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, key: tuple[int, bool]) -> torch.Tensor:
        number, requires_grad = key
        return self._tensors[number].detach().requires_grad_(requires_grad)


def _memory_of(tensor: torch.Tensor) -> object:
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
