"""The adapters' state for this rank, which lasts across all trainers and calls of a script."""

import functools
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snaplaunch import client
from snaplaunch.adapters.scalars import numbers_in
from snaplaunch.client import VALIDATION, Client, Role, StatusBlock, Stopped
from snaplaunch.ranks.loading import loaders
from snaplaunch.ranks.patching import Call
from snaplaunch.ranks.tracer import Tracer
from snaplaunch.runs import variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.metrics.training_names import TrainingNames
from snaplaunch.runs.output import Output
from snaplaunch.runs.traces import VALIDATED

_RECEIPT_SECONDS = 30


def adapted_rank(*, for_trainer: bool = True) -> "AdaptedRank | None":
    """Return this rank, or None if nothing is to be adapted, as in a script with a session."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or multiprocessing.parent_process() or variables.RUN_DIR not in os.environ:
        return None
    rank = _adapted_rank()
    if rank and rank.stopped_by:  # the script caught the first `Stopped`, and went on
        raise Stopped(rank.stopped_by)
    if rank and for_trainer and not rank.has_trainer:
        rank.has_trainer, client.keeper = True, rank.log
    return rank


def follow_loaders() -> None:
    """Begin before any call of the training loop, as the script may open a loader for it."""
    if variables.ADAPTED in os.environ:
        loaders.install()


def validating(original: Call, *args: Any, **options: Any) -> Any:
    """Wrap a whole validation, so that its time counts as validation."""
    if (rank := adapted_rank()) is None:
        return original(*args, **options)
    Tracer.passed(VALIDATED)
    with rank.status_block.doing(VALIDATION):
        return original(*args, **options)


@functools.cache
def _adapted_rank() -> "AdaptedRank | None":
    status_block, run = StatusBlock.inherited(), Run(Path(os.environ[variables.RUN_DIR]))
    if run.spec().script.adapter is None or status_block.read().role == Role.SESSION:
        return None
    if status_block.descriptor < 0:
        client.send(
            caveat="another program starts the trainer, which is therefore not adapted. Launch "
            "its script itself, or by srun, torchrun or accelerate in a shell script."
        )
        return None
    return AdaptedRank(run)


class AdaptedRank(Client):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.spec, self.output = run, run.spec(), Output(run.output)
        assert self.spec.script.adapter
        self.settings = self.spec.script.adapter
        self.forked = run.identity().forked  # the folder of the run that this one continues
        self.is_first = variables.own_rank() == "0"
        before = self.status_block.read()  # of an earlier program of the same shell script
        self.start_step, self.step, self.training = before.start_step, before.step, before.training
        self.fits, self.saving = before.fits, before.saving
        self._recorded = self.output.newest_step()
        self.stopped_by = 0  # the number of the stop signal, once the ranks have stopped
        self._caveats: set[str] = set()
        self.in_fit = False  # anywhere in a call of the framework's training loop
        self.in_own_loop = False  # whether that loop is one that was written by hand
        self.in_loop = False  # from the first step of such a call to its end
        self._names = TrainingNames(self.output)
        self._evaluated: dict[str, int] = {}  # the step of each score from outside such a call
        self.has_trainer = False  # which logs the metrics

    @property
    def role(self) -> Role:
        if not self.in_loop:
            return Role.FRAMEWORK
        return Role.SAVED_LOOP if self.saving else Role.WATCHED_LOOP

    def log(self, values: Mapping[str, Any], *, is_evaluation: bool = False) -> None:
        """Record rank 0's metrics, except from code that is rerun before the checkpoint's step."""
        if not self.is_first or self.step < self._recorded:
            return
        numbers = dict(numbers_in(values))
        if self.in_fit:
            self._names.note(numbers)
        elif self.fits:
            taken = [name for name in numbers if self._evaluated.get(name) == self.step]
            if is_evaluation:  # a second one of the same weights is of other data
                self._evaluated |= dict.fromkeys(numbers, self.step)
            numbers = self._names.set_apart(numbers, taken)
        client.send(values=numbers, step=self.step)

    def rewind_metrics(self) -> None:
        self._recorded = 0
        client.send(step=self.step)  # with no values

    def wait_for_metrics(self) -> None:
        """Wait until the agent has written the metrics, since a resume will not log them again."""
        before, deadline = self.status_block.receipts(), time.monotonic() + _RECEIPT_SECONDS
        client.send(receipt=True)
        while self.status_block.receipts() == before and time.monotonic() < deadline:
            time.sleep(0.002)

    def say(self, text: str) -> None:
        if self.is_first:
            print(f"snaplaunch: {text}", file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def caveat(self, text: str) -> None:
        """Tell the log and `status` why a resume may not be exact."""
        if text not in self._caveats:
            self._caveats.add(text)
            self.warn(f"a resume may be inexact: {text}")
            client.send(caveat=text)

    def cannot_save(self, reason: str) -> None:
        self.saving = False
        self.caveat(f"{reason}, so it is not saved by us, and must find its own checkpoint.")
