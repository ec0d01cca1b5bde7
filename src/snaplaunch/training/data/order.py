"""The order of samples: a function of the seed and the position in one endless stream."""

import numpy as np
from numpy.typing import NDArray

from snaplaunch.ranks import seeding

_BLOCK = 4096
_ROUNDS = 8

Numbers = NDArray[np.uint64]


class SampleOrder:
    """Each epoch is a permutation that is computed piecewise, so its size costs no memory."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._half_bits = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
        self._start = 0
        self._cached: list[int] = []

    def indices(self, start: int, count: int) -> list[int]:
        """Return the sample indices at these positions, whose epoch is `position // size`."""
        offset = start - self._start
        if offset < 0 or offset + count > len(self._cached):
            self._start, offset = start, 0
            positions = np.arange(start, start + max(count, _BLOCK), dtype=np.uint64)
            self._cached = self._permute(positions).tolist()
        return self._cached[offset : offset + count]

    def _permute(self, positions: Numbers) -> Numbers:
        epochs, values = np.divmod(positions, np.uint64(self._size))
        keys = _scramble(epochs + np.uint64(seeding.mix(seeding.ORDER, self._seed)))
        # A Feistel network permutes a power of two. Repeating it leads back into range.
        outside = np.arange(len(values))
        while len(outside):
            values[outside] = self._feistel(values[outside], keys[outside])
            outside = outside[values[outside] >= self._size]
        return values

    def _feistel(self, values: Numbers, keys: Numbers) -> Numbers:
        bits = self._half_bits
        mask = (np.uint64(1) << bits) - np.uint64(1)
        left, right = values >> bits, values & mask
        for number in range(_ROUNDS):
            noise = _scramble(keys + (right << np.uint64(8)) + np.uint64(number))
            left, right = right, (left + noise) & mask
        return np.asarray(left << bits | right, np.uint64)


def _scramble(values: Numbers) -> Numbers:
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
