"""Copy state so that it can be written while training goes on."""

import mmap
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from snaplaunch.checkpoints.encoding import Encoder, Factories, Place
from snaplaunch.checkpoints.shards import WAS_ON_GPU, Shard, dims_of, is_sharded, local, region_of

SHARD_KEY = "__shard__"
_SMALLEST = 1 << 20  # bytes; pinning less gains little, and a process may have only so many maps
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


class Snapshotter:
    """Copies state to the CPU. It reuses its buffers, so a copy is valid until the next one."""

    def __init__(self) -> None:
        self._buffers: dict[Place, torch.Tensor] = {}
        self._copying: set[torch.device] = set()  # the GPUs whose copies may not have arrived

    def reserve(self, value: Any, place: Place, is_first: bool) -> Iterator[torch.Tensor]:
        """Allocate the buffers for a copy of `value`, without touching their memory."""
        if is_sharded(value) or (is_first and _is_ordinary(value)):
            yield self._buffer(local(value), place)
        elif isinstance(value, Mapping):
            for key, item in value.items():
                yield from self.reserve(item, (*place, key), is_first)

    def copy(self, value: Any, place: Place, factories: Factories) -> Any:
        """Return the value in its stored form, with its tensors copied to the CPU."""
        return self._encode(self._tensor, value, place, factories)

    def split(
        self,
        value: Any,
        place: Place,
        factories: Factories,
        shards: dict[str, Shard],
        is_first: bool,
    ) -> Any:
        """Return the stored form with keys for its tensors, and put this rank's into `shards`."""
        return self._encode(partial(self._shard, shards, set(), is_first), value, place, factories)

    def _encode(
        self, copy_tensor: Callable[..., Any], value: Any, place: Place, factories: Factories
    ) -> Any:
        stored = Encoder(copy_tensor, factories).encode(value, place)
        while self._copying:
            torch.cuda.synchronize(self._copying.pop())
        return stored

    def _shard(
        self,
        shards: dict[str, Shard],
        taken: set[str],
        is_first: bool,
        tensor: Any,
        place: Place,
    ) -> Any:
        if is_sharded(tensor) and not tensor.numel():
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if not (is_sharded(tensor) or is_first):
            return None
        if not (is_sharded(tensor) or (_is_ordinary(tensor) and tensor.numel())):
            return self._tensor(tensor, place)
        path = tuple(map(str, place))
        while (key := ".".join(path)) in taken:  # as for the keys 1 and "1"
            path = (*path[:-1], f"{path[-1]}'")
        taken.add(key)
        if (numbers := local(tensor)).numel():
            shards[key] = Shard(self._tensor(numbers, place), region_of(tensor), tensor.shape, path)
        return {SHARD_KEY: key, "dims": dims_of(tensor), WAS_ON_GPU: tensor.is_cuda}

    def _tensor(self, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        if is_sharded(tensor):
            raise TypeError(
                f"Cannot checkpoint {'.'.join(map(str, place))}, which is sharded. Register it "
                "without per_rank, together with the sharded model."
            )
        if tensor.layout == torch.strided:
            copy = self._buffer(tensor, place).copy_(tensor, non_blocking=tensor.is_cuda)
        else:
            copy = tensor.to("cpu", copy=True)
        vars(copy).pop(WAS_ON_GPU, None)
        if tensor.is_cuda:
            self._copying.add(tensor.device)
            setattr(copy, WAS_ON_GPU, True)
        return copy

    def _buffer(self, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        buffer = self._buffers.get(place)
        if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
            buffer = host_buffer(tensor)
            self._buffers[place] = buffer
        return buffer


def _is_ordinary(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized


def host_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """Return an empty CPU tensor like this one, pinned if that is worthwhile and possible.

    torch's `pin_memory=True` would round the size up to a power of two, and never free it.
    """
    if not tensor.is_cuda or tensor.is_quantized or tensor.nbytes < _SMALLEST:
        return torch.empty_like(tensor, device="cpu")
    memory = mmap.mmap(-1, tensor.nbytes)  # whole pages, which no other buffer shares
    buffer = torch.frombuffer(memory, dtype=torch.uint8).view(tensor.dtype)
    if _pin(buffer, tensor.device):
        weakref.finalize(memory, _unpin, buffer.data_ptr(), tensor.device).atexit = False
    return buffer.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())


def _pin(buffer: torch.Tensor, device: torch.device) -> bool:
    with torch.cuda.device(device):
        runtime = torch.cuda.cudart()
        error = int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, _FOR_EVERY_GPU))
        if error:
            with suppress(RuntimeError):  # CUDA keeps the error for the next kernel to report
                torch.ones(1, device=device)
    return not error


def _unpin(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):  # or another thread would open a context on the first GPU
        torch.cuda.cudart().cudaHostUnregister(address)
