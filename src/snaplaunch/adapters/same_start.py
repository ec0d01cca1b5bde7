"""Seed the global generators as a script imports them, alike in every attempt of a run.

So a script that sets no seed builds the same weights and the same split each time. One that sets a
seed overrides this. This file must stay valid for Python 3.8.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import zlib
from contextlib import suppress
from typing import Any

from snaplaunch.runs import variables

_given: list[str] = []


def take_seed() -> None:
    """Take the run's seed out of the environment, or this process's children would draw alike."""
    _given[:] = filter(None, [os.environ.pop(variables.SEED, "")])


def seed_variables() -> dict[str, str]:
    """Return what a launcher must give back, as the program that it starts is the rank."""
    return {variables.SEED: _given[0]} if _given else {}


@functools.lru_cache(maxsize=None)
def _seed() -> int:
    program = os.path.basename(sys.argv[0]) if sys.argv else ""
    text = f"{_given[0]} {variables.own_rank()} {program} {earlier_starts(program)}"
    return zlib.crc32(os.fsencode(text))


def earlier_starts(program: str) -> int:
    """Count the times that a shell script has started this program, so that each draws anew."""
    folder, number = os.environ.get(variables.PROGRAMS), 0
    with suppress(OSError):
        for number in itertools.count() if folder else ():
            with suppress(FileExistsError):
                os.makedirs(f"{folder}/{variables.own_rank()}-{program}-{number}")
                break
    return number


def seed(module: Any) -> None:
    """Seed `random`, `numpy.random` or `torch`."""
    if _given:
        # With one seed, the three would give the same bits.
        number = zlib.crc32(module.__name__.encode(), _seed())
        (module.manual_seed if module.__name__ == "torch" else module.seed)(number)
