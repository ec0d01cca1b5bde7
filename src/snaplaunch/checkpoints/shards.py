"""Tensors of which each rank holds a region, in memory and on disk.

In memory they are torch's DTensors. Importing that class is slow, so we test for `device_mesh`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Dims = list[int | None]  # for each dimension of a mesh, the tensor's dimension that it splits
WAS_ON_GPU = "was_on_gpu"  # an attribute of a saved tensor, which torch.save keeps


class Region(NamedTuple):
    offsets: torch.Size
    sizes: torch.Size


@dataclass(frozen=True)
class Shard:
    """A copy of this rank's region of a tensor, for a checkpoint."""

    values: torch.Tensor
    region: Region
    shape: torch.Size  # of the whole tensor
    path: tuple[str, ...]  # the keys that lead to it


@dataclass(frozen=True, eq=False)
class Unread:
    """A tensor of a sharded checkpoint, of which any region can be read."""

    shape: torch.Size
    dtype: torch.dtype
    dims: Dims | None  # None if it was an ordinary tensor
    read_into: Callable[[torch.Tensor, Region], None]
    was_on_gpu: bool = False


Saved = torch.Tensor | Unread


def is_sharded(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "device_mesh")


def is_partial(value: Any) -> bool:
    return is_sharded(value) and any(placement.is_partial() for placement in value.placements)


def mesh_of(values: Iterable[Any]) -> Any:
    """Return the mesh of the first sharded tensor among the values, or None."""
    return next((value.device_mesh for value in values if is_sharded(value)), None)


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a tensor, without a copy."""
    with torch.no_grad():
        numbers: torch.Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return numbers


def whole(value: Any) -> Any:
    """Gather a sharded tensor, which all ranks must do together. Return anything else as it is."""
    return value.detach().full_tensor() if is_sharded(value) else value


def region_of(tensor: Any) -> Region:
    if not is_sharded(tensor):
        return Region(torch.Size([0] * tensor.ndim), tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    return Region(chunk.offsets, chunk.sizes)


def dims_of(tensor: Any) -> Dims | None:
    return (
        [getattr(placement, "dim", None) for placement in tensor.placements]
        if is_sharded(tensor)
        else None
    )


def fill(target: torch.Tensor, source: Saved) -> torch.Tensor:
    """Copy this rank's region of `source` into `target`, and read no more than that."""
    numbers, region = local(target).detach(), region_of(target)
    if isinstance(source, Unread):
        source.read_into(numbers, region)
    else:
        numbers.copy_(source[tuple(slice(at, at + size) for at, size in zip(*region, strict=True))])
    return target


def holds(tensor: Any, saved: Any) -> bool:
    """Whether a tensor's numbers on this rank are the saved ones."""
    if not (isinstance(tensor, torch.Tensor) and isinstance(saved, Saved)):
        return False
    if (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
        return False
    return torch.equal(local(tensor), local(fill(torch.empty_like(tensor), saved)))
