"""Compare a restored state_dict with the one that was saved."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from snaplaunch.checkpoints import shards
from snaplaunch.ranks.capture.entries import is_clock
from snaplaunch.ranks.capture.values import digest_of
from snaplaunch.ranks.digests import Sketch
from snaplaunch.runs.checks import Finding, Result


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield what nested containers hold, under names such as `model/0.weight`."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}/{key}".lstrip("/"))
    else:
        yield name, value


def differences(now: Any, saved: Any) -> Iterator[Finding]:
    """Name the saved tensors and numbers that have not come back. A number may be a duration."""
    found = dict(leaves(now))
    for name, value in leaves(saved):
        if isinstance(value, shards.Saved | np.ndarray):
            result = _against(found.get(name), value)
        else:
            is_number = isinstance(value, int | float) and not is_clock(value)
            result = (
                Result.CLOSE
                if is_number and repr(found.get(name)) != repr(value)
                else Result.MATCHED
            )
        if result != Result.MATCHED:
            yield Finding(result, f"{name} is not as it was saved")


def _against(now: Any, saved: Any) -> Result:
    if not isinstance(now, torch.Tensor | np.ndarray) or now.shape != saved.shape:
        return Result.DIFFERS
    if shards.is_sharded(now) or isinstance(saved, shards.Unread):
        saved = shards.fill(torch.empty_like(now), saved)  # type: ignore[arg-type]
    if now is saved or digest_of(now) == digest_of(saved):
        return Result.MATCHED
    sketches = [Sketch().with_(value, on_gpu=True) for value in (now, saved)]
    is_cast = now.dtype != saved.dtype and sketches[0].against(sketches[1]) != Result.DIFFERS
    return Result.CLOSE if is_cast else Result.DIFFERS
