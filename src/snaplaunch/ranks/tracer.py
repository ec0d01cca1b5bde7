"""A rank's part in a rehearsal: record its state after each step, and say when to save and stop."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snaplaunch.ranks.capture.entries import Entry
from snaplaunch.ranks.capture.values import digest_of
from snaplaunch.ranks.check.state import leaves
from snaplaunch.runs import variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.traces import Moment

EPOCH, EPOCHS = 4, 4  # an adapter shortens an epoch to so many steps, and allows so many epochs


class Tracer:
    """The first attempt saves once, halfway. The later ones resume from there, and save nothing."""

    @staticmethod
    @functools.cache
    def of_this_rank() -> "Tracer | None":
        """Return this process's tracer, or None outside a rehearsal."""
        return Tracer() if variables.REHEARSED_STEPS in os.environ else None

    def __init__(self) -> None:
        environment = os.environ
        number = int(environment[variables.SUPERVISED])
        attempt = Run(Path(environment[variables.RUN_DIR])).attempt(number)
        self._file = attempt.trace_file(int(variables.own_rank()))
        self._wanted = int(environment[variables.REHEARSED_STEPS])
        self._steps: list[int] = []
        self._passed: list[str] = []
        self.has_saved = number > 0

    def has_noted(self, step: int) -> bool:
        return step in self._steps

    def note(
        self,
        step: int,
        state: Mapping[str, Any],
        captured: Iterable[Entry] = (),
        unsaved: Mapping[str, tuple[bool, Sequence[Entry]]] = {},
    ) -> None:
        """Record a loop's own `state`, what the capture saves, and the names of what is lost."""
        moment = Moment(step, passed=self._passed)
        for name, (is_sure, entries) in unsaved.items():
            moment.unsaved.extend([name] if entries else [])
            moment.stopping.extend([name] if is_sure else [])
        for name, value in leaves(state):
            if isinstance(value, torch.Tensor | np.ndarray):
                moment.tensors[name] = str(digest_of(value))
            else:
                moment.values[name] = repr(value)[:200]
        # Each attempt makes its own handles when it needs them, as FSDP does its hooks.
        stateful = (entry for entry in captured if entry.has_state or not entry.handles)
        moment.captured.update({entry.name: str(entry.digest) for entry in stateful})
        with self._file.open("a") as file:
            print(json.dumps(dataclasses.asdict(moment)), file=file)
        self._steps, self._passed = [*self._steps, step], []

    def is_halfway(self, last_step: int) -> bool:
        """Whether to save now. `last_step` is that of the loop, or 0 if it is not known."""
        first, *later = self._steps
        if self.has_saved or not later:
            return False
        is_short = last_step and later[-1] >= (first + last_step) // 2
        return bool(is_short) or len(later) >= self._wanted // 2

    @property
    def is_over(self) -> bool:
        return len(self._steps) > self._wanted

    @classmethod
    def passed(cls, event: str) -> None:
        """Note, in a rehearsal, that the loop has gone through something more than a step."""
        if tracer := cls.of_this_rank():
            tracer._passed.append(event)
