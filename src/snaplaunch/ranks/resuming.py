"""What every loop's checkpoint holds beside its own state, and the check of a resume from it."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from snaplaunch.checkpoints.manifest import Manifest
from snaplaunch.ranks.capture.changes import Capture
from snaplaunch.ranks.capture.packing import as_bytes, as_tensor
from snaplaunch.ranks.check.checker import Checker, softened
from snaplaunch.ranks.check.set_up import SetUp
from snaplaunch.ranks.loading.loaders import Loaders
from snaplaunch.runs.checks import Finding

Part = dict[str, Any]


class Resuming:
    """One rank's capture, loaders and check. Every rank calls each method at the same step."""

    capture: Capture  # these two exist from the end of set-up
    set_up: SetUp

    def __init__(self, checker: Checker) -> None:
        self.checker, self.loaders = checker, Loaders()
        self.loaders.findings = checker.late
        self._step: int | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self.loaders.watched(), self.checker.recording():
            yield

    def note_set_up(self, capture: Capture, data: Sequence[Any], *, is_whole: bool) -> None:
        """`is_whole` says that no restored state has gone into what set-up has built."""
        self.capture = capture
        self.set_up = SetUp(capture.baseline, only_models_and_data=not is_whole)
        self.set_up.note(*data)

    def between_steps(self, step: int) -> None:
        self.capture.notice_imports()
        self.loaders.is_in_step = False
        if self._step not in (None, step):
            self.checker.end_step(step)
        self._step = step

    def begin_step(self) -> None:
        self.loaders.steps += 1
        self.loaders.is_in_step = True

    def save(self, *, with_loaders: bool = True) -> Part:
        """Return this rank's part of a checkpoint. Let the capture find its changes first."""
        return {
            "set_up": as_tensor(pickle.dumps(self.set_up.save(self.capture.dropped))),
            "loaders": self.loaders.save() if with_loaders else None,
            "mark": self.checker.mark(),
        }

    def restore_loaders(self, part: Part) -> Part:
        """Restore the script's own loaders, and return what was saved of a trainer's."""
        if part["loaders"] is None:
            return {"batches": 0, "sources": []}
        return self.loaders.restore(part["loaders"], self.capture.baseline.instances_of(DataLoader))

    def check(
        self,
        saved: Manifest,
        now: Manifest,
        part: Part,
        findings: Sequence[Finding],
        restored: int,
        *,
        is_extended: bool = False,
    ) -> None:
        """Judge a resume. `findings` are those about the `restored` tensors and values.

        A run that `is_extended` may have built other tables, such as that of its learning rates.
        """
        of_data, of_tensors, compared = self.set_up.compare(pickle.loads(as_bytes(part["set_up"])))
        late, self.checker.late[:] = list(self.checker.late), []
        findings = [
            *of_data,
            *(softened(of_tensors) if is_extended else of_tensors),
            *findings,
            *late,
        ]
        if saved.ranks != now.ranks:  # each rank has another share of all that it keeps
            findings = softened(findings)
        change = now.change_from(saved) if self.checker.is_first else None
        if any(map(_draws_in_cudnn, self.capture.baseline.instances_of(nn.RNNBase))):
            change = change or "one state of cuDNN's RNN dropout to another, as that cannot be read"
        compared["restored value"] = restored
        self.checker.resumed(saved.step, part["mark"], findings, compared, change)


def _draws_in_cudnn(layer: nn.RNNBase) -> bool:
    if not (layer.dropout and layer.num_layers > 1):
        return False
    return bool(torch.backends.cudnn.enabled and next(layer.parameters()).is_cuda)
