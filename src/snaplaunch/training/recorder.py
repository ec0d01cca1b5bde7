"""A session's dealings with the output folder. Every rank has a recorder; only rank 0 writes."""

import math
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import nn

from snaplaunch.checkpoints import single_file, store, weights
from snaplaunch.checkpoints.manifest import Manifest
from snaplaunch.config.schema import Settings, as_list
from snaplaunch.job.trackers import Trackers
from snaplaunch.runs.claim import Claim
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.metrics import MetricLog
from snaplaunch.runs.output import Output
from snaplaunch.training.context import RankContext
from snaplaunch.training.group import Group
from snaplaunch.training.registry import Origin, Registry


class Recorder:
    def __init__(
        self,
        context: RankContext,
        settings: Settings,
        group: Group,
        checkpoint_every: int | None,
    ) -> None:
        training, run = settings.training, context.run
        self._group = group
        self._warnings: set[str] = set()
        every = training.checkpoint_every if checkpoint_every is None else checkpoint_every
        self._intervals = [each for each in (every, training.milestone_every) if each]
        self._seconds = 60 * (training.checkpoint_minutes or math.inf)
        self._saved_at = time.monotonic()

        self.output = Output(group.gather(context.output)[0])
        self._claim: Claim | None = None
        checkpoint = group.chosen_by_first(lambda: self._choose_checkpoint(context))
        origin = Origin()
        if checkpoint:
            origin = Origin.checkpoint(checkpoint, is_own=True)
        elif run and run.init.is_dir():
            origin = Origin.initial(run.init, settings.init_weights_only)
        self._note_layout(origin.manifest)
        self.resumed = origin.is_own
        self.saved_step = origin.manifest.step if origin.manifest else 0
        self.resumed_at_end = bool(origin.manifest and origin.manifest.final)
        self.registry = Registry(origin, group, self.warn)

        retention = store.Retention(training.keep_checkpoints, training.milestone_every)
        self._writer = store.Writer(self.output, retention, self._check_claim)
        self.metrics: MetricLog | None = None
        self._trackers: Trackers | None = None
        if group.rank == 0:
            kept = self.saved_step if self.resumed else None
            self.metrics = MetricLog(self.output, kept)
            if run and settings.logger:
                self._trackers = Trackers(
                    as_list(settings.logger), run, -1 if kept is None else kept
                )
                self.metrics.listener = self._trackers.send
            if run is None:
                print(f"snaplaunch: writing to {self.output.path}", flush=True)

    def _choose_checkpoint(self, context: RankContext) -> Path | None:
        self._claim = context.claim()
        self._check_claim()
        self.output.path.mkdir(parents=True, exist_ok=True)
        return store.newest_whole(self.output, self.warn)

    def _check_claim(self) -> None:
        if self._claim:
            self._claim.check()

    def warn(self, text: str) -> None:
        """Have rank 0 print a warning, once."""
        if self._group.rank == 0 and text not in self._warnings:
            self._warnings.add(text)
            print(f"snaplaunch: warning: {text}", file=sys.stderr, flush=True)

    def _note_layout(self, saved: Manifest | None) -> None:
        threads = torch.get_num_threads()
        if saved and saved.ranks != self._group.size:
            change = f"{saved.ranks} ranks to {self._group.size}"
        elif saved and saved.threads != threads and self._group.device.type == "cpu":
            change = f"{saved.threads} threads a rank to {threads}"
        else:
            return
        self.warn(
            f"the layout changed from {change}. The sample order holds, but rounding differs."
        )

    def begin(self) -> None:
        """There are steps to take, so the final weights of a run that was extended step aside."""
        final = self.output.weights("final")
        if self._group.rank == 0 and self.resumed and final.exists():
            final.rename(self.output.weights(f"final_at_{self.saved_step}"))

    def prepare(self) -> None:
        """Get ready for the first checkpoint. An optimizer has its state only after a step."""
        if self._group.rank == 0:
            self._writer.warm(self.registry.reserve())

    def end_step(self) -> bool:
        """Write the step's metrics, and say whether the clock calls for a checkpoint."""
        if self.metrics is None:
            return False
        self.metrics.flush()
        self._writer.raise_if_failed()
        return time.monotonic() > self._saved_at + self._seconds

    def is_due(self, step: int) -> bool:
        return any(step % interval == 0 for interval in self._intervals)

    def save(self, step: int, *, final: bool, wait: bool) -> None:
        self.settle()  # the last checkpoint must be out of the buffers before they are reused
        if step != self.saved_step:
            state, parameters = self.registry.snapshot(step)
            if self._group.rank == 0:
                manifest = Manifest(step, self._group.size, torch.get_num_threads(), 0, 0, final)
                self._writer.start(partial(single_file.for_any_reader, state), manifest, parameters)
        elif final and self._group.rank == 0 and self.output.checkpoint(step).is_dir():
            self._writer.mark_final(step)
        self.saved_step, self._saved_at = step, time.monotonic()
        if wait:
            self._writer.wait()
            self._group.barrier()  # no rank leaves before the checkpoint is safe

    def save_weights(self, model: nn.Module, name: str) -> None:
        if self._group.rank == 0:
            weights.write(model, self.output.weights(name), self._check_claim)

    def settle(self) -> None:
        if self.metrics:
            self.metrics.flush()
        self._writer.wait()

    def close(self, outcome: Outcome) -> None:
        with suppress(Exception):  # after a failure, the first error is the one to report
            self._writer.wait()
        with suppress(Exception):
            self.settle()
            if self.metrics:
                self.metrics.close()
        self.registry.close()
        if self._trackers:
            self._trackers.close(outcome)
