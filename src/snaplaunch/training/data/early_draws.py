"""Batches that a script draws outside `steps()`, and which ones a resumed script must get there.

A batch that is only looked at, or kept, must be the same batch in every attempt. But a script that
fetches ahead trains on it in its next step, and must get the batch that was waiting at the
checkpoint. The two differ in when the loop computes, which autograd's count of its nodes tells
without a hook on the model, and in when the script lets go of the batch.
"""

import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snaplaunch.ranks.torch_private import tensors_in, work_clock

_MOST_AHEAD = 256  # a script that never calls `steps()` makes all its draws early


class _Draw:
    """Records when the script drops its last reference to a batch."""

    def __init__(self, number: int, batch: Any) -> None:
        self.number = number
        self.released_at = work_clock()
        self._storages = [
            weakref.ref(leaf.untyped_storage(), self._note_release)
            for leaf in tensors_in(batch)
            if leaf.layout == torch.strided
        ]

    def _note_release(self, _: object) -> None:
        self.released_at = work_clock()

    @property
    def is_held(self) -> bool:
        return any(storage() is not None for storage in self._storages)


@dataclass
class _Loop:
    """What the steps after some early draws did. Times are by the clock `work_clock`."""

    draws: list[_Draw]
    all_held: bool  # as the first step began
    start: int
    steps: int = 0
    first_draw: int | None = None
    last_draw: int = 0
    trains_first: bool | None = None  # known at the end of the first step that draws

    def compare_work(self) -> None:
        """Note whether the loop computed more before its first draw than it has since its last."""
        if self.first_draw is not None and self.trains_first is None:
            self.trains_first = self.first_draw - self.start > work_clock() - self.last_draw

    def waiting(self) -> list[int]:
        """Return the numbers of the early draws that the loop trained on, and then replaced."""
        if self.first_draw is None:
            return []
        since = self.start if self.trains_first else self.first_draw
        released = [draw for draw in self.draws if not draw.is_held]
        outlasted = [draw.number for draw in released if draw.released_at > since]
        if outlasted or not self.trains_first:
            return outlasted
        # The script trained on a copy or, after one step, has yet to rebind the batch's parts.
        return [draw.number for draw in (released if self.steps > 1 else self.draws)[-1:]]

    def is_clear(self) -> bool:
        """Whether the draws were surely not fetched ahead. A copy of one would be out of sight."""
        if self.first_draw is None:
            return True
        return self.all_held and not self.trains_first and self.steps > len(self.draws)


class EarlyDraws:
    def __init__(self) -> None:
        self._positions: list[int] = []
        self._saved_positions: list[int] = []
        self._waiting: list[int] = []
        self._clear = True
        self._unwatched: deque[_Draw] = deque(maxlen=_MOST_AHEAD)
        self._loop: _Loop | None = None

    def position_to_repeat(self) -> int | None:
        """Return the position of the next early draw if an earlier attempt made it, else None."""
        number = len(self._positions)
        return self._saved_positions[number] if number < len(self._saved_positions) else None

    def doubt(self) -> str | None:
        """Return a warning for a resume's first early draw, if the resume may be inexact."""
        if self._positions or not self._saved_positions:
            return None
        if self._waiting:
            return (
                "the script seems to fetch ahead, so before steps() it gets the batch that was "
                "waiting at the checkpoint. The resume is not exact if it also derives something "
                "lasting from that batch, or changes it at random. Draw each step's batch inside "
                "the step to be sure."
            )
        if not self._clear:
            return (
                "the script gets the same batches before steps() as at its first start. The resume "
                "is not exact if a step trains on one that was fetched ahead. Draw each step's "
                "batch inside the step to be sure."
            )
        return None

    def drawn_outside(self, position: int, batch: Any) -> None:
        self._unwatched.append(_Draw(len(self._positions), batch))
        self._positions.append(position)

    def drawn_in_step(self) -> None:
        if loop := self._loop:
            loop.last_draw = work_clock()
            if loop.first_draw is None:
                loop.first_draw = loop.last_draw

    def begin_step(self) -> None:
        if self._unwatched:
            self._waiting, self._clear = self._verdict()
            draws = list(self._unwatched)
            self._unwatched.clear()
            self._loop = _Loop(draws, all(draw.is_held for draw in draws), work_clock())
        self._saved_positions = []

    def end_step(self) -> None:
        if loop := self._loop:
            loop.steps += 1
            loop.compare_work()

    def _verdict(self) -> tuple[list[int], bool]:
        if self._loop is None:
            return self._waiting, self._clear
        self._loop.compare_work()  # `check_stop` saves from within a step
        return self._loop.waiting() or self._waiting, self._loop.is_clear()

    def state(self, position: int, batch_size: int) -> dict[str, Any]:
        """Return the state to save, given that the stream has reached `position`."""
        if self._loop is None:
            return {}
        waiting, clear = self._verdict()
        positions = list(self._positions)
        waiting = [number for number in waiting if number < len(positions)]
        for back, number in enumerate(reversed(waiting), start=1):
            positions[number] = position - back * batch_size
        return {"early": positions, "waiting": waiting, "clear": clear}

    def load(self, state: Mapping[str, Any]) -> None:
        self._saved_positions = state.get("early", [])
        self._waiting, self._clear = state.get("waiting", []), state.get("clear", True)
