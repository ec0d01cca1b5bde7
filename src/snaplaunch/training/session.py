"""The session: what a training loop needs from snaplaunch to be stopped and resumed exactly."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, SupportsFloat

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from snaplaunch import client as clients
from snaplaunch.checkpoints.shards import is_partial, whole
from snaplaunch.client import OUTSIDE, SAVING, TRAINING, VALIDATION, Client, Stopped
from snaplaunch.config.schema import typed
from snaplaunch.ranks import ddp, seeding
from snaplaunch.ranks.group import Group
from snaplaunch.ranks.torch_private import uncompiled
from snaplaunch.ranks.tracer import Tracer
from snaplaunch.runs.attempts import RankRecord
from snaplaunch.runs.failures import MetricError
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.metrics.training_names import TrainingNames
from snaplaunch.runs.traces import VALIDATED
from snaplaunch.training import diagnosis
from snaplaunch.training.context import RankContext
from snaplaunch.training.data.batches import Batches, BatchMaker
from snaplaunch.training.parallel.blocks import Names
from snaplaunch.training.parallel.strategies import Models
from snaplaunch.training.recorder import Recorder
from snaplaunch.training.registry import Stateful


class Session:
    """Use it as `with Session() as session:`, once, in the main thread of every rank.

    Arguments that are left out come from the run's `training.*` keys. `output_dir` is for use
    without the launcher, which otherwise gets a fresh folder.

    `group`, `recorder` and `end_set_up` are for the built-in loop, and are not public.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        checkpoint_every: int | None = None,
        output_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._client = Client()
        self._client.beat(busy=True)
        self._client.catch_stop_signals()
        self._in_step = self._has_looped = self.failure_recorded = False
        self._looping = self._exhausted = self._saw_stop = self._saw_resumed = False
        self._cleanup = ExitStack()
        # The other signals may come again, and must not kill.
        self._cleanup.callback(self._client.release_signals, signal.SIGINT)

        seeding.warm_up_mkl()
        self._context = RankContext.find(output_dir)
        self.config = self._context.config
        self._settings = settings = typed(self.config)
        self._seed = settings.training.seed if seed is None else seed
        if settings.training.deterministic or Tracer.of_this_rank():
            seeding.use_deterministic_kernels(strictly=settings.training.deterministic)
        if settings.training.tf32:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True

        # The runner's watchdog must notice a hang before a collective's time-out does.
        timeout = 2 * max(settings.recovery.busy_seconds, settings.recovery.step_seconds)
        self.group = Group(settings.device if self._context.run else None, timeout)
        self.group.make_first_contact(self._client)
        self.rank, self.world_size = self.group.rank, self.group.size
        self.device = self.group.device
        self.recorder = Recorder(
            self._context, settings, self.group, self._client, checkpoint_every
        )
        self._cleanup.callback(self.recorder.beside.close)
        self._cleanup.enter_context(self.recorder.beside.resuming.watching())
        self._models = Models(settings.training, self._seed, self.group, self.recorder.warn)
        self.output_dir: Path = self.recorder.output.path
        self._streams: list[Batches] = []
        self._names = TrainingNames(self.recorder.output)
        clients.keeper = self.log
        self._cleanup.callback(setattr, clients, "keeper", None)
        seeding.seed_all(self._seed, self.device)

    @property
    def step(self) -> int:
        return self._client.step

    @step.setter
    def step(self, step: int) -> None:
        self._client.step = step

    @property
    def resumed(self) -> bool:
        """Whether this attempt started from the run's own checkpoint."""
        self._saw_resumed = True
        return self.recorder.resumed

    def parallel(
        self,
        model: nn.Module,
        *,
        strategy: str | None = None,
        blocks: Names | None = None,
        weights: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> nn.Module:
        """Move a model to the device and, on several ranks, wrap it in DDP or shard it.

        A model on the meta device is filled from the seed, and any model from `weights`.
        """
        return self._models.prepare(model, strategy, blocks, weights, options)

    def accumulating(self, model: nn.Module, *, sync: bool) -> AbstractContextManager[Any]:
        """Wrap forward and backward. Under DDP, gradients cross ranks only if `sync` is true.

        Those of a sharded model always do, since a rank has no room to keep them whole.
        """
        if sync:
            return nullcontext()
        model = uncompiled(model)
        return model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext()

    def register(self, *, per_rank: bool = False, **things: Stateful) -> None:
        """Save these in every checkpoint and, when resuming, restore them now."""
        for name, thing in things.items():
            self.recorder.registry.add(name, thing, per_rank)

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        *,
        num_workers: int = 0,
        augment: Callable[[Any], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
    ) -> Iterator[Any]:
        """Return endless shuffled batches on the device. `batch_size` counts all ranks' samples."""
        maker = BatchMaker(dataset, self._seed + (len(self._streams) << 32), augment, collate)
        stream = Batches(maker, batch_size, num_workers, self.group, self.recorder.warn)
        self.recorder.registry.add(f"batches/{len(self._streams)}", stream, per_rank=False)
        self.recorder.beside.data[f"batches_{len(self._streams)}"] = dataset
        self._streams.append(stream)
        self._cleanup.callback(stream.close)
        return stream

    def end_set_up(self) -> None:
        """End the set-up, and refuse now what could not be trained or saved."""
        self._models.check()
        self.recorder.end_set_up()
        if not self.recorder.beside.is_set_up:
            # When the script lets go of an early batch tells what the batch is for.
            has_drawn = any(stream.has_drawn for stream in self._streams)
            things = self.recorder.registry.things
            self.recorder.beside.watch_script(things, may_hold_batches=not has_drawn)

    def steps(
        self, max_steps: int | None = None, *, until: Callable[[], bool] | None = None
    ) -> Iterator[int]:
        """Yield the remaining step numbers, counted from 1. Saves and stops happen between them."""
        recorder, client = self.recorder, self._client
        client.max_steps = self._settings.training.max_steps if max_steps is None else max_steps
        self.end_set_up()
        undone = recorder.registry.restore_again()
        if undone and self._saw_resumed:  # the script may have meant that for a resume alone
            recorder.warn(
                f"what the script did to {', '.join(undone)} since `register` is undone, as the "
                "checkpoint has its effect. To change it for good, do so inside a step."
            )
        self._exhausted, self._has_looped = False, True
        recorder.checkpointer.begin_loop()
        client.status_block.turn_to(TRAINING)
        while True:
            done = client.step >= client.max_steps or (until is not None and until())
            is_past = done and self._checkpoint_is_of_a_later_loop()
            if not is_past:
                recorder.arrive(undone, checks=not done)
                recorder.beside.resuming.between_steps(client.step)
            if done or client.status_block.stop_signal():
                client.status_block.promise_to_stop()
            if done:
                recorder.beside.resuming.loaders.end_loop()
            recorder.flush_metrics()
            stop = recorder.checkpointer.between_steps(final=done and not is_past, leaving=is_past)
            if client.step == client.start_step + 1:
                recorder.registry.watch_gradients()
            if done:
                client.status_block.turn_to(OUTSIDE)
                client.beat(busy=True)
                self._exhausted = True
                after = seeding.mix(seeding.AFTER_LOOP, self._seed, self.rank, client.step)
                seeding.seed_all(after, self.device)  # the same whether or not a step was left
                return
            if stop:
                raise Stopped(stop)
            if not client.training:
                client.training = True
                recorder.begin()
            client.beat(busy=client.step == client.start_step)  # the first step may compile
            client.step += 1
            recorder.beside.resuming.begin_step()
            seeding.seed_step(self._seed, self.rank, client.step, self.device)
            self._in_step = self._looping = True
            for batches in self._streams:
                batches.begin_step()
            try:
                yield client.step
            except GeneratorExit:
                client.status_block.turn_to(OUTSIDE)
                raise
            finally:  # also after a `break`
                self._looping = False
                for batches in self._streams:
                    batches.end_step()
            self._in_step = False

    def _checkpoint_is_of_a_later_loop(self) -> bool:
        """For a loop that has no steps left: whether an earlier attempt went on past its end."""
        if not self.recorder.registry.is_restoring or self.step == self._client.max_steps:
            return False
        return self.step > self._client.max_steps or not self.recorder.resumed_at_end

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Add rank 0's values to this step's line of metrics.jsonl, and to the trackers."""
        if not self._looping:  # a loop of the script's own is alive, and has work to lose
            self._client.keep_alive()
        values = {
            name: whole(value) if is_partial(value) else value for name, value in values.items()
        }
        if metrics := self.recorder.metrics:
            numbers = {name: _number(name, value) for name, value in values.items()}
            if self._looping:
                self._names.note(numbers)
                metrics.add(self.step, numbers)
            else:
                apart = self._names.set_apart(numbers) if self._has_looped else numbers
                metrics.add_apart(self.step, apart)

    def save_weights(self, model: nn.Module, name: str = "final") -> None:
        """Write `<name>.safetensors` to the output folder. A sharded model needs all ranks."""
        with self._client.busy(SAVING):
            self.recorder.save_weights(ddp.unwrap(model), name)

    def busy(self) -> AbstractContextManager[None]:
        """Mark long work, such as an evaluation, so that it is not taken for a hang.

        Once the loop has begun, its time counts as validation.
        """
        if self._looping:
            Tracer.passed(VALIDATED)
        return self._client.busy(VALIDATION if self._has_looped else OUTSIDE)

    @property
    def stop_requested(self) -> bool:
        """Whether this rank has been asked to stop; a reason to cut an evaluation short."""
        self._saw_stop = self._client.poll_stop() != 0
        return self._saw_stop

    def check_stop(self) -> None:
        """If any rank was asked to stop, save this step as complete and exit. All ranks call it."""
        (stop,) = self.group.highest(self._client.poll_stop())
        if stop:
            self.recorder.flush_metrics()
            if self.step != self.recorder.checkpointer.saved_step:
                self.end_set_up()  # a script need not have called `steps`
            self.recorder.checkpointer.save()
            raise Stopped(stop)

    def __enter__(self) -> "Session":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._client.beat(busy=True)
        self._client.status_block.turn_to(OUTSIDE)
        clean_exit = isinstance(error, SystemExit) and not error.code and not self._in_step
        gave_way = self._saw_stop and not self._exhausted and self._is_orderly(error)
        if isinstance(error, Stopped):
            outcome, failure = Outcome.INTERRUPTED, None
        elif error is None or clean_exit or gave_way:
            outcome, failure = Outcome.INTERRUPTED if gave_way else Outcome.FINISHED, None
            try:
                with self._client.status_block.doing(SAVING):
                    self.recorder.wait()
            except Exception as late:
                self.__exit__(type(late), late, late.__traceback__)
                raise
        else:
            outcome, failure = Outcome.FAILED, diagnosis.describe(error, self.rank)
        record = RankRecord(outcome, self.step, time.time(), failure)
        is_recorded = self._context.report(self.rank, record, self._client.status_block)
        self.failure_recorded = is_recorded and failure is not None
        if failure:  # once a checkpoint in flight is safe, the agent may end what still hangs
            with suppress(Exception):
                self.recorder.wait()
            self._client.beat(busy=False)
        self.recorder.close(outcome)
        self._cleanup.close()
        if failure is None:
            self.group.close()
        sys.stdout.flush()

    def _is_orderly(self, error: BaseException | None) -> bool:
        """Whether a script that was asked to stop is leaving for that reason, and no fault."""
        if isinstance(error, SystemExit):
            return error.code in (None, 0, 128 + self._client.status_block.stop_signal())
        return error is None


def _number(name: str, value: SupportsFloat) -> float:
    try:
        return clients.number(name, value)
    except TypeError as error:
        raise MetricError(str(error)) from error
