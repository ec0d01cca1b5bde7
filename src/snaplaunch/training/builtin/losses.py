"""Watch the training loss without making each step wait for the GPU."""

import math

import torch

from snaplaunch.runs.failures import DivergedError

_LONGEST_UNREAD = 50
_OVERFLOWS_IN_A_ROW = 10  # fp16's scaler skips such steps, so a few are no divergence


class LossWatch:
    def __init__(self, precision: str) -> None:
        self._tolerance = _OVERFLOWS_IN_A_ROW if precision == "fp16" else 1
        self._unread: list[torch.Tensor] = []
        self._bad_in_a_row = 0
        self._latest = math.nan

    def add(self, step: int, loss: torch.Tensor) -> None:
        self._unread.append(loss)
        if loss.is_cpu or len(self._unread) >= _LONGEST_UNREAD:
            self.read(step)

    def read(self, step: int) -> float:
        """Check all unread losses for divergence, and return the latest."""
        unread, self._unread = self._unread, []
        values = (
            torch.stack(unread).flatten().tolist()
            if len(unread) > 1
            else [loss.item() for loss in unread]
        )
        for at, value in enumerate(values, start=step - len(values) + 1):
            self._latest = value
            self._bad_in_a_row = 0 if math.isfinite(value) else self._bad_in_a_row + 1
            if self._bad_in_a_row >= self._tolerance:
                raise DivergedError(f"the loss is {value} at step {at}")
        return self._latest
