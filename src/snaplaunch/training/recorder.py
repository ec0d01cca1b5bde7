"""Read and write a session's output folder. Rank 0 writes all but the other ranks' shards."""

import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from torch import nn

from snaplaunch.checkpoints import store, weights
from snaplaunch.checkpoints.manifest import Manifest
from snaplaunch.client import Client
from snaplaunch.common.records import publishing
from snaplaunch.config.schema import Settings, as_list
from snaplaunch.job.init_copy import newest_checkpoint
from snaplaunch.job.trackers import Trackers
from snaplaunch.ranks.check.checker import Checker
from snaplaunch.ranks.check.state import leaves
from snaplaunch.ranks.checkpointer import Checkpointer, Policy, layout_at
from snaplaunch.ranks.ddp import is_of_shards
from snaplaunch.ranks.group import Group
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.lock import Lock
from snaplaunch.runs.metrics.log import MetricLog
from snaplaunch.runs.output import Output
from snaplaunch.training.beside import Beside
from snaplaunch.training.context import RankContext
from snaplaunch.training.origin import Origin
from snaplaunch.training.registry import Registry
from snaplaunch.training.saving import SessionState


class Recorder:
    def __init__(
        self,
        context: RankContext,
        settings: Settings,
        group: Group,
        client: Client,
        checkpoint_every: int | None,
    ) -> None:
        training, run = settings.training, context.run
        self._group = group
        self._warnings: set[str] = set()

        self.output = Output(group.gather(context.output)[0])
        self._lock: Lock | None = None
        group.on_first(lambda: self._open_output(context))
        checkpoint = store.newest_intact(self.output, self.warn, group)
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
        self.resumed_at_end = bool(origin.manifest and origin.manifest.final)
        self.registry = Registry(origin, group, self.warn)
        client.start_step = client.step = origin.manifest.step if origin.manifest else 0
        every = training.checkpoint_every if checkpoint_every is None else checkpoint_every
        policy = Policy(
            training.checkpoint_minutes, every, training.milestone_every, training.keep_checkpoints
        )
        checker = Checker(group, run, training.on_mismatch, self._say)
        self.beside = Beside(group, checker, self.warn, self._say)
        self._saved_beside = origin.beside if origin.is_own else None
        for part in self._saved_beside["ranks"] if self._saved_beside else ():
            self.beside.compiled_at |= part.get("compiled_at", {})
        state = SessionState(self.registry, self.beside, group, self.output)
        self.checkpointer = Checkpointer(
            state, policy, client, group, self.output, self._check_lock
        )
        self.metrics: MetricLog | None = None
        self._trackers: Trackers | None = None
        if group.rank == 0:
            kept = client.step if self.resumed else None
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
        if text not in self._warnings:
            self._warnings.add(text)
            self._say(f"warning: {text}")

    def _say(self, text: str) -> None:
        if self._group.rank == 0:
            print(f"snaplaunch: {text}", file=sys.stderr, flush=True)

    def end_set_up(self) -> None:
        """Close the registry, warn of a changed layout, and switch to sharded saves if needed."""
        self.registry.end_set_up()
        if self._last_layout and (change := self._layout().change_from(self._last_layout)):
            self.warn(
                f"the layout changed from {change}. The sample order holds, but rounding differs."
            )
        if self.registry.mesh is not None:
            self.checkpointer.write_on_all_ranks()

    def _layout(self) -> Manifest:
        return layout_at(0, self._group, self.registry.mesh)

    def arrive(self, undone: Sequence[str] = (), *, checks: bool = True) -> None:
        """Finish a resume, where the script has come to the place of its checkpoint.

        `undone` are the registered objects that had to be restored a second time.
        """
        saved, self._saved_beside = self._saved_beside, None
        if saved and self._last_layout:
            findings, count = self.beside.restore(saved)
            if checks:
                findings += self.registry.unrestored(undone)
                count += sum(1 for _ in leaves(self.registry.states_here()))
                self.beside.check(saved, self._last_layout, self._layout(), findings, count)
        self.registry.release()

    def begin(self) -> None:
        """Rename the final weights of a run that was extended. Call this before the first step."""
        final = self.output.weights("final")
        if self._group.rank == 0 and self.resumed and final.exists():
            final.rename(self._place(f"final_at_{self.checkpointer.saved_step}"))

    def flush_metrics(self) -> None:
        if self.metrics:
            self.metrics.flush()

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

    def wait(self) -> None:
        """Return once the metrics and the checkpoint in flight are written."""
        self.flush_metrics()
        self.checkpointer.wait()

    def close(self, outcome: Outcome) -> None:
        with suppress(Exception):  # after a failure, the first error is the one to report
            self.checkpointer.wait()
        with suppress(Exception):
            self.flush_metrics()
            if self.metrics:
                self.metrics.close()
        self.registry.close()
        if self._trackers:
            self._trackers.close(outcome)
