"""The built-in training loop."""

import math
import os
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn

from snaplaunch.config.schema import Training, typed
from snaplaunch.ranks import seeding
from snaplaunch.ranks.ddp import is_of_shards
from snaplaunch.ranks.torch_private import graphs_compiled, prefer_oldest_graph
from snaplaunch.ranks.tracer import EPOCH, Tracer
from snaplaunch.runs import variables
from snaplaunch.runs.failures import DivergedError, MetricError
from snaplaunch.runs.metrics.metric_names import mode_of
from snaplaunch.training.builtin import parts
from snaplaunch.training.builtin.evaluation import Monitor, evaluate
from snaplaunch.training.builtin.objective import TYPES, Objective
from snaplaunch.training.builtin.reduction import Accumulation
from snaplaunch.training.data import datasets
from snaplaunch.training.data.batches import Batches, BatchMaker
from snaplaunch.training.diagnosis import DATA, METRIC, MODEL, OTHER, SETUP, TRAINING
from snaplaunch.training.parallel import meta
from snaplaunch.training.session import Session

_LONGEST_UNREAD = 50
_OVERFLOWS_IN_A_ROW = 10  # fp16's scaler skips such steps, so a few are no divergence


def train(session: Session) -> None:
    with SETUP:
        trainer = Trainer(session)
    with OTHER:
        trainer.run()


def _direction(settings: Training) -> str:
    """Return `min` or `max` for the monitored metric: as the launcher stored it, or by its name."""
    if mode := settings.monitor_mode or mode_of(settings.monitor):
        return mode
    raise MetricError(f"Set training.monitor_mode to min or max for {settings.monitor}.")


def _with_plateau_mode(settings: Training) -> Training:
    """Default the `mode` of ReduceLROnPlateau to the direction of the monitored metric."""
    node = settings.schedule
    if not node or not node["_target_"].endswith(".ReduceLROnPlateau"):
        return settings
    return replace(settings, schedule={"mode": _direction(settings), **node})


class Trainer:
    def __init__(self, session: Session) -> None:
        self.session, self.warn = session, session.recorder.warn
        self.settings = settings = typed(session.config).training
        if Tracer.of_this_rank() and settings.val_every:
            self.settings = settings = replace(settings, val_every=min(settings.val_every, EPOCH))
        share, remainder = divmod(settings.batch_size, session.world_size)
        self.micro_batch = int(
            os.environ.get(variables.MICRO_BATCH) or settings.micro_batch_size or share
        )
        if remainder or share % self.micro_batch:
            raise ValueError(f"Cannot split training.batch_size={settings.batch_size} evenly.")
        self.passes = share // self.micro_batch
        self.padding_unchecked = self.passes * session.world_size > 1

        with DATA:
            self.data = parts.build_data(session.config["dataset"])
        with MODEL:
            self.build_model()
        self.objective = Objective(settings, session.device)
        with DATA:
            batches = session.batches(
                self.data.train,
                self.micro_batch * session.world_size,
                num_workers=settings.num_workers,
                augment=self.data.augment,
                collate=self.objective.weighing(datasets.collate_of(self.data.train, self.warn)),
            )
            self.batches = cast(Batches, batches)
        with TRAINING:
            self.build_optimization()

    def build_model(self) -> None:
        session, settings = self.session, self.settings
        with meta.matrices_on_meta() if settings.build_on_meta else nullcontext():
            self.model = parts.build_model(session.config["model"], self.data.train)
        if settings.sync_batch_norm and session.device.type == "cuda" and session.world_size > 1:
            parts.synchronize_batch_norm(self.model, self.warn)
        options: dict[str, Any] = {"find_unused_parameters": settings.find_unused_parameters}
        if settings.strategy != "ddp" and settings.precision in TYPES:
            from snaplaunch.training.parallel.sharding import in_precision

            options["mp_policy"] = in_precision(TYPES[settings.precision])
        parallel = session.parallel(self.model, **options)
        # During a pass, a sharded model shows whole parameters in the place of these.
        self.parameters, self.is_sharded = list(self.model.parameters()), is_of_shards(self.model)
        self.parallel: Any = torch.compile(parallel) if settings.compile else parallel
        session.register(model=self.model)

    def build_optimization(self) -> None:
        session, settings = self.session, self.settings
        self.optimizer = parts.build_optimizer(settings, self.model)
        self.schedule = parts.Schedule(_with_plateau_mode(settings), self.optimizer)
        self.scaler = (
            torch.amp.GradScaler(session.device.type) if settings.precision == "fp16" else None
        )
        self.losses = LossWatch(settings.precision)
        self.monitor = Monitor()
        optional = {"schedule": self.schedule.scheduler, "scaler": self.scaler}
        session.register(optimizer=self.optimizer, monitor=self.monitor)
        session.register(per_rank=False, **{name: part for name, part in optional.items() if part})
        if not session.resumed:  # the best of an `init_from` source is not this run's
            self.monitor.load_state_dict(Monitor(validated_step=session.step).state_dict())

    def capture(self) -> None:
        """Have the checkpoints hold whatever changes in the user's objects."""
        beside, data = self.session.recorder.beside, self.data
        beside.data = {"train_set": data.train, "val_set": data.validation}
        parts = {"augment": data.augment, "loss": self.objective.criterion}
        beside.capture(self.model, beside.data | parts)
        beside.resuming.checker.setting = f"micro-batches of {self.micro_batch}"

    def run(self) -> None:
        session, settings = self.session, self.settings
        self.capture()
        session.end_set_up()
        prefer_oldest_graph()
        has_steps = session.step < settings.max_steps
        undone = self.compile_as_before() if has_steps else []
        # Or `steps` would undo the next line's work.
        session.recorder.arrive(undone, checks=has_steps)
        self.validate_if_due(session.step)  # one that a stop cut short
        for step in session.steps(until=self.out_of_patience):
            rate = self.schedule.before_step(step)
            with TRAINING:
                self.losses.add(step, self.take_step())
            if self.is_due(step, settings.log_every):
                loss = session.group.mean(self.losses.read(step))
                session.log({"train/loss": loss, "train/lr": rate})
            self.validate_if_due(step)
        if self.out_of_patience() and session.rank == 0:
            print(
                f"Stopping early: no better {settings.monitor} in {settings.patience} validations."
            )
        session.save_weights(self.model)

    def compile_as_before(self) -> list[str]:
        """Repeat the passes of the steps that compiled, and return what had to be restored again.

        What dynamo compiles depends on the shapes that it has seen, and each kernel rounds in its
        own way. The ranks repeat the same steps, since their passes communicate.
        """
        session = self.session
        steps = sorted(session.recorder.beside.compiled_at.items())
        for step, position in steps:
            with session.busy(), TRAINING:
                seeding.seed_step(self.settings.seed, session.rank, step, session.device)
                self.accumulate(self.batches.again_from(position))
                self.optimizer.zero_grad()
        return session.recorder.registry.restore_again() if steps else []

    def accumulate(self, batches: Iterator[Any]) -> torch.Tensor:
        """Run a step's forward and backward passes, and return its loss."""
        scaler, passes = self.scaler, self.passes
        accumulation = Accumulation(
            self.objective.criterion, passes, self.session.group, self.parameters, self.is_sharded
        )
        for number in range(1, passes + 1):
            with DATA:
                batch, weight = next(batches)
            if self.padding_unchecked:
                self.check_padding(batch, is_last=number == passes)
            accumulation.announce(weight)
            with self.session.accumulating(self.parallel, sync=number == passes):
                loss = self.objective.loss(self.parallel, batch, weight)
                loss = accumulation.share(loss)
                torch.autograd.backward(scaler.scale(loss) if scaler else loss)
        assert accumulation.loss is not None
        return accumulation.loss

    def take_step(self) -> torch.Tensor:
        scaler, beside = self.scaler, self.session.recorder.beside
        position, graphs = self.batches.position, graphs_compiled()
        loss = self.accumulate(self.batches)
        if graphs_compiled() != graphs:
            beside.compiled_at[self.session.step] = position

        if self.settings.clip_grad_norm:
            if scaler:
                scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.settings.clip_grad_norm)
        if scaler:
            scaler.step(self.optimizer)
            scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.after_step()
        return loss

    def check_padding(self, batch: Any, is_last: bool) -> None:
        """Warn of padding in the first step's batches that the split would weigh wrongly."""
        found = self.objective.hides_padding(batch)
        self.padding_unchecked = not (found or is_last)
        if found:
            self.warn(
                "the targets look padded, but training.loss is taken for a mean over samples, so "
                "the step depends on how the batch is split. Use torch.nn.CrossEntropyLoss or "
                "NLLLoss itself, whose targets are counted."
            )

    def is_due(self, step: int, every: int | None) -> bool:
        return step == self.settings.max_steps or bool(every and step % every == 0)

    def out_of_patience(self) -> bool:
        patience = self.settings.patience
        return patience is not None and self.monitor.rounds_since_best >= patience

    def validate_if_due(self, step: int) -> None:
        session, settings, dataset = self.session, self.settings, self.data.validation
        if (
            dataset is None
            or step <= self.monitor.validated_step
            or not self.is_due(step, settings.val_every)
        ):
            return
        self.losses.read(step)
        with DATA:
            collate = self.objective.weighing(datasets.collate_of(dataset, self.warn))
        maker = BatchMaker(dataset, settings.seed, collate=collate)
        with session.busy():
            with METRIC, session.recorder.beside.repeatable():
                size, workers = self.micro_batch, settings.num_workers
                scores = evaluate(session, self.model, self.objective, maker, size, workers)
            if metrics := session.recorder.metrics:  # one that is redone replaces its own values
                metrics.add(step, scores)
            if settings.monitor not in scores:
                found = ", ".join(scores) or "none, as its data set is empty"
                raise MetricError(
                    f"training.monitor={settings.monitor}, but validation gave {found}."
                )
            self.schedule.after_validation(scores[settings.monitor])
            if self.monitor.update(step, scores[settings.monitor], _direction(settings)):
                session.save_weights(self.model, "best")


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
