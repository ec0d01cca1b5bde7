"""Allocate pinned host memory of the exact size, which a GPU can copy to directly.

torch's `pin_memory=True` rounds each allocation up to a power of two, and never frees it.
"""

import mmap
import weakref
from contextlib import suppress

import torch

_SMALLEST = 1 << 20  # bytes; pinning less gains little, and a process may have only so many maps
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


def host_buffer(tensor: torch.Tensor) -> torch.Tensor:
    """Return an empty CPU tensor like this one, pinned if that is worthwhile and possible."""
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
