"""Short checksums of tensors and of the states of random generators."""

import random
import zlib
from typing import Any

import numpy as np
import torch

from snaplaunch.checkpoints.shards import local

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)

_MOST_BYTES = 1 << 22  # of a tensor that is copied to the CPU


def generator_digest(value: Any) -> int | None:
    """Return a checksum of a random generator's state, or None for anything else."""
    if isinstance(value, torch.Generator):
        return zlib.crc32(value.get_state().numpy().data)
    if isinstance(value, np.random.RandomState):
        _, keys, *rest = value.get_state()
        return zlib.crc32(repr([np.asarray(keys).tolist(), rest]).encode())
    if isinstance(value, np.random.Generator):
        return zlib.crc32(repr(value.bit_generator.state).encode())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return zlib.crc32(repr(value.getstate()).encode())
    return None


def tensor_digest(tensor: torch.Tensor) -> int:
    """Return a checksum of a tensor's values. Of a sharded tensor, it covers this rank's part."""
    numbers = local(tensor).detach().to_dense().resolve_conj().reshape(-1)
    if not numbers.numel():
        return 0
    if numbers.stride(0) != 1:
        numbers = numbers.clone(memory_format=torch.contiguous_format)
    raw = numbers.view(torch.uint8)
    if len(raw) > _MOST_BYTES:  # reduce it on its device, as integers
        rows = len(raw) // 4096
        sums = raw[: 4096 * rows].clone().view(torch.int32).view(rows, -1).sum(0, dtype=torch.int32)
        raw = torch.cat([sums.view(torch.uint8), raw[4096 * rows :]])
    return zlib.crc32(raw.cpu().numpy().data)
