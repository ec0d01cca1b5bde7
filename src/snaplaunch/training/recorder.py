"""A session's dealings with the output folder. Rank 0 writes all but the others' shards."""

import math
import shutil
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import nn

from snaplaunch.checkpoints import store, weights
from snaplaunch.checkpoints.manifest import Manifest
from snaplaunch.checkpoints.team import Team
from snaplaunch.common.records import publishing
from snaplaunch.config.schema import Settings, as_list
from snaplaunch.job.init_copy import newest_checkpoint
from snaplaunch.job.trackers import Trackers
from snaplaunch.ranks.ddp import is_of_shards
from snaplaunch.ranks.group import Group
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.lock import Lock
from snaplaunch.runs.metrics.log import MetricLog
from snaplaunch.runs.output import Output
from snaplaunch.training.context import RankContext
from snaplaunch.training.origin import Origin
from snaplaunch.training.registry import Registry
from snaplaunch.training.saving import Saver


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
        self._lock: Lock | None = None
        group.on_first(lambda: self._open_output(context))
        checkpoint = store.newest_whole(self.output, self.warn, group)
        origin = Origin()
        if checkpoint:
            origin = Origin.checkpoint(checkpoint, group, is_own=True)
        elif context.visited and Output(context.visited.output).checkpoint_steps():
            newest = group.on_first(partial(newest_checkpoint, context.visited))
            origin = Origin.checkpoint(newest, group, is_own=False)
        elif context.visited:
            self.warn(f"{context.visited.path.name} has no checkpoint yet, so nothing is restored.")
        elif run and run.init.is_dir():
            origin = Origin.initial(run.init, group, settings.init_weights_only)
        self._last_layout = origin.manifest
        self.resumed = origin.is_own
        self.saved_step = origin.manifest.step if origin.manifest else 0
        self.resumed_at_end = bool(origin.manifest and origin.manifest.final)
        self.registry = Registry(origin, group, self.warn)
        self._saver = Saver(self.registry, group)

        retention = store.Retention(training.keep_checkpoints, training.milestone_every)
        self._writer = store.Writer(self.output, retention, self._check_lock)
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

    def _open_output(self, context: RankContext) -> None:
        self._lock = context.lock()
        self._check_lock()
        self.output.path.mkdir(parents=True, exist_ok=True)
        if not self.output.own_metrics.exists() and self.output.newest_step():
            self._adopt()

    def _adopt(self) -> None:
        """Take over an `output_dir` that a version before 0.3 has written."""
        self.output.own.mkdir(exist_ok=True)
        for path in self.output.weight_files():
            self.output.note_weights(path)
        if self.output.public_metrics.is_file():
            with publishing(self.output.own_metrics) as draft:
                shutil.copyfile(self.output.public_metrics, draft)

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def warn(self, text: str) -> None:
        """Have rank 0 print a warning, once."""
        if self._group.rank == 0 and text not in self._warnings:
            self._warnings.add(text)
            print(f"snaplaunch: warning: {text}", file=sys.stderr, flush=True)

    def seal(self) -> None:
        """All is registered, so it is known how the state is laid out."""
        self.registry.seal()
        if self._last_layout and (change := self._change_from(self._last_layout)):
            self.warn(
                f"the layout changed from {change}. The sample order holds, but rounding differs."
            )
        if self.registry.mesh is not None and self._writer.team.size < self._group.size:
            # A save goes on beside training, so it cannot share a channel with that.
            self._writer.team = Team(self._group.new_channel())

    def _manifest(self, step: int, final: bool = False) -> Manifest:
        mesh = [] if self.registry.mesh is None else list(self.registry.mesh.shape)
        return Manifest(step, self._group.size, torch.get_num_threads(), final=final, mesh=mesh)

    def _change_from(self, saved: Manifest) -> str | None:
        now = self._manifest(saved.step)
        if saved.ranks != now.ranks:
            return f"{saved.ranks} ranks to {now.ranks}"
        if saved.mesh != now.mesh:
            return f"{saved.strategy} to {now.strategy}"
        if saved.threads != now.threads and self._group.device.type == "cpu":
            return f"{saved.threads} threads a rank to {now.threads}"
        return None

    def begin(self) -> None:
        """There are steps to take, so the final weights of a run that was extended step aside."""
        final = self.output.weights("final")
        if self._group.rank == 0 and self.resumed and final.exists():
            final.rename(self._place(f"final_at_{self.saved_step}"))

    def prepare(self) -> None:
        """Get ready for the first checkpoint. An optimizer has its state only after a step."""
        if self.registry.saves_here:
            self._writer.warm(self._saver.reserve())

    def end_step(self) -> bool:
        """Write the step's metrics, and say whether the clock calls for a checkpoint."""
        if self.metrics:
            self.metrics.flush()
        self._writer.raise_if_failed()
        return self._group.rank == 0 and time.monotonic() > self._saved_at + self._seconds

    def is_due(self, step: int) -> bool:
        return any(step % interval == 0 for interval in self._intervals)

    def save(self, step: int, *, final: bool, wait: bool) -> None:
        self.settle()  # the last checkpoint must be out of the buffers before they are reused
        if step != self.saved_step:
            self.seal()  # a script need not have called `steps`
            snapshot = self._saver.snapshot(step)
            if self.registry.saves_here:
                manifest = self._manifest(step, final)
                self._writer.start(snapshot.contents, manifest, snapshot.parameters)
        elif final and self._group.rank == 0 and self.output.checkpoint(step).is_dir():
            self._writer.mark_final(step)
        self.saved_step, self._saved_at = step, time.monotonic()
        if wait:
            self._writer.wait()
            self._group.barrier()  # no rank leaves before the checkpoint is safe

    def save_weights(self, model: nn.Module, name: str) -> None:
        if self._group.rank == 0 or is_of_shards(model):
            weights.write(model, self._place(name), self._note_weights, self._group.rank == 0)

    def _place(self, name: str) -> Path:
        path = self.output.weights(name)
        if path.is_relative_to(self.output.own):
            self.warn(f"the output has a {path.name} that we did not write, so ours is {path}")
        return path

    def _note_weights(self, file: Path) -> None:
        self._check_lock()
        self.output.note_weights(file)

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
