"""Notice whether some code uses the global generators, so that code which does not needs no seed.

Seeding three generators for each sample would double the step of a small model. Their public
states are slow to read too, so this reads the memory that holds them.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch

from snaplaunch.ranks import seeding

_TWISTER_BYTES = 4 * 625  # 624 words and a position, in Python's generator and in NumPy's
_HEADER_BYTES = object.__basicsize__
_LOOKS = {"initial_seed", "get_rng_state", "get_state", "getstate"}
_numpy: Any = np.random


class Snapshot:
    """The global generators on the CPU, each with the Gaussian that it may be holding back."""

    def __init__(self) -> None:
        self._bits = _numpy.get_bit_generator()  # which keeps its memory in use
        self._places = (
            (id(seeding.PYTHONS) + _HEADER_BYTES, _TWISTER_BYTES),
            (self._bits.ctypes.state_address, _TWISTER_BYTES),
            (
                id(seeding.NUMPYS) + _HEADER_BYTES,
                type(seeding.NUMPYS).__basicsize__ - _HEADER_BYTES,
            ),
        )
        self._memory, self._gaussian = self._read(), seeding.PYTHONS.gauss_next
        self._torchs = torch.default_generator.get_state()

    @staticmethod
    def is_possible() -> bool:
        return type(_numpy.get_bit_generator()) is np.random.MT19937

    def _read(self) -> list[bytes]:
        return [ctypes.string_at(*place) for place in self._places]

    def is_current(self) -> bool:
        is_same = (self._read(), seeding.PYTHONS.gauss_next) == (self._memory, self._gaussian)
        return is_same and torch.equal(torch.default_generator.get_state(), self._torchs)

    def restore(self) -> None:
        _numpy.set_bit_generator(self._bits)
        for (address, size), content in zip(self._places, self._memory, strict=True):
            ctypes.memmove(address, content, size)
        seeding.PYTHONS.gauss_next = self._gaussian
        torch.default_generator.set_state(self._torchs)


@contextmanager
def uses_noted(uses: list[str]) -> Iterator[None]:
    """Add to `uses` if the block draws, or looks at a state as if to seed another generator."""
    if sys.getprofile() or not Snapshot.is_possible():
        uses.append("it cannot be told")
        yield
        return

    def note(frame: FrameType, event: str, function: Any) -> None:
        names = {function.__name__} if event == "c_call" else {*frame.f_code.co_names}
        if event in ("call", "c_call") and frame.f_globals is not globals():
            uses.extend(names & _LOOKS)

    before = Snapshot()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
    if not before.is_current():
        uses.append("a draw")
