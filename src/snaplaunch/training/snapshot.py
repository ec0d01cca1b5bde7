"""Copy state so that it can be written while training goes on, and read with `weights_only`."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_ARRAY = "__ndarray__"


class Snapshotter:
    """Reuses its buffers, so a copy is valid until the next one is taken."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[Any, ...], torch.Tensor] = {}

    def reserve(self, value: Any, path: tuple[Any, ...]) -> Iterator[torch.Tensor]:
        """Allocate the buffers for a copy of `value`, without touching their memory."""
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            yield self._buffer(value, path)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                yield from self.reserve(item, (*path, key))

    def copy(self, value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach(), path)
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            return {_ARRAY: value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
        if isinstance(value, Mapping):  # OmegaConf's containers become plain ones here
            items = {key: self.copy(item, (*path, key)) for key, item in value.items()}
            if isinstance(value, OrderedDict):
                ordered = OrderedDict(items)
                vars(ordered).update(vars(value))  # the layers' versions
                return ordered
            return Counter(items) if isinstance(value, Counter) else items
        if isinstance(value, Sequence | set):
            copies = [self.copy(item, (*path, index)) for index, item in enumerate(value)]
            return (
                tuple(copies)
                if isinstance(value, tuple)
                else set(copies)
                if isinstance(value, set)
                else copies
            )
        raise TypeError(
            f"Cannot checkpoint {'.'.join(map(str, path))}, which is a {type(value).__name__}. "
            "A state_dict may hold tensors, arrays, numbers, text, and lists and dicts of them."
        )

    def _tensor(self, tensor: torch.Tensor, path: tuple[Any, ...]) -> torch.Tensor:
        if tensor.layout != torch.strided:
            return tensor.to("cpu", copy=True)
        return self._buffer(tensor, path).copy_(tensor, non_blocking=tensor.is_cuda)

    def _buffer(self, tensor: torch.Tensor, path: tuple[Any, ...]) -> torch.Tensor:
        buffer = self._buffers.get(path)
        if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
            buffer = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            self._buffers[path] = buffer
        return buffer


def revive(value: Any) -> Any:
    """Turn the stand-ins for NumPy's arrays back into arrays."""
    if isinstance(value, dict):
        if _ARRAY in value:
            return np.frombuffer(value[_ARRAY], value["dtype"]).reshape(value["shape"]).copy()
        for key, item in value.items():
            value[key] = revive(item)
    elif type(value) in (list, tuple):
        return type(value)(map(revive, value))
    return value
