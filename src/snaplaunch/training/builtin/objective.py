"""Compute a batch's loss and metrics, and attribute an error to the phase that raised it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import default_collate

from snaplaunch.config.schema import Target, Training
from snaplaunch.runs.failures import DataError
from snaplaunch.training.builtin.parts import build_function
from snaplaunch.training.builtin.reduction import Reduced, TargetWeight
from snaplaunch.training.diagnosis import METRIC, MODEL, TRAINING

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class SetMetric:
    """Runs a metric that has `update` and `compute` through one validation after another.

    Those of torchmetrics add up the ranks' states by themselves. There is no common way to do that
    for the others, so each rank's copy has to be shown the outputs of all ranks.
    """

    def __init__(self, metric: Any, rebuild: Callable[[], Any], device: torch.device) -> None:
        self._metric, self._rebuild, self._device = metric, rebuild, device
        self.needs_all_outputs = True

    def begin(self, every_rank_has_samples: bool) -> None:
        """Reset the metric for a new validation."""
        if hasattr(self._metric, "reset"):
            self._metric.reset()
        else:
            self._metric = self._rebuild()
        metric = self._metric
        if hasattr(metric, "to"):
            metric.to(self._device)
        parts: list[Any] = list(metric.modules()) if isinstance(metric, nn.Module) else []
        syncing = [part for part in parts if hasattr(part, "sync_on_compute")]
        syncs_itself = hasattr(metric, "sync_on_compute") and all(
            part.sync_on_compute for part in syncing
        )
        self.needs_all_outputs = not (syncs_itself and every_rank_has_samples)
        if self.needs_all_outputs:
            for part in syncing:  # or each sample would count once for every rank
                part.distributed_available_fn = lambda: False

    def update(self, output: Any, target: Any) -> None:
        self._metric.update(output, target)

    def compute(self) -> float:
        """Return the metric's value. All ranks call this."""
        return float(self._metric.compute())


@dataclass(frozen=True)
class Weighing:
    """Collates a batch and computes its weight on the CPU, where that needs no GPU sync."""

    collate: Callable[[list[Any]], Any] | None
    weigh: TargetWeight | None

    @property
    def draws_nothing(self) -> bool:
        """Whether a batch needs no seed for its collation."""
        return self.collate is None

    def __call__(self, samples: list[Any]) -> tuple[Any, float]:
        batch = (self.collate or default_collate)(samples)
        if self.weigh and _is_pair(batch) and isinstance(batch[1], torch.Tensor):
            return batch, self.weigh(batch[1])
        return batch, 1


class Score(NamedTuple):
    """A sum over batches and ranks. The result is `total / weight`, or `total` with no weight."""

    total: Any
    weight: float | None


class Objective:
    def __init__(self, training: Training, device: torch.device) -> None:
        with TRAINING:
            loss = training.loss
            self.criterion = Reduced(_on(device, build_function(loss))) if loss else None
        self._batch_metrics: dict[str, Reduced] = {}
        self.set_metrics: dict[str, SetMetric] = {}
        with METRIC:
            for name, node in training.metrics.items():
                if node:
                    self._add_metric(name, node, device)
        dtype = TYPES.get(training.precision)
        self._precision = torch.autocast(device.type, dtype) if dtype else nullcontext()

    def _add_metric(self, name: str, node: Target, device: torch.device) -> None:
        metric = build_function(node)
        if hasattr(metric, "update") and hasattr(metric, "compute"):
            self.set_metrics[name] = SetMetric(metric, partial(build_function, node), device)
        else:
            self._batch_metrics[name] = Reduced(_on(device, metric))

    def weighing(self, collate: Callable[[list[Any]], Any] | None) -> Weighing:
        return Weighing(collate, self.criterion.weigh if self.criterion else None)

    def hides_padding(self, batch: Any) -> bool:
        """Whether the targets look padded, for a loss whose way of counting them is unknown."""
        loss = self.criterion
        if loss is None or loss.is_sum or loss.weigh or not _is_pair(batch):
            return False
        target = batch[1]
        if not isinstance(target, torch.Tensor) or target.dtype != torch.long:
            return False
        return isinstance(loss.ignore_index, int) and bool((target == loss.ignore_index).any())

    def loss(self, model: nn.Module, batch: Any, weight: float) -> torch.Tensor:
        loss: torch.Tensor = self._forward(model, batch, weight)[1]["loss"]
        return loss

    def scores(
        self, model: nn.Module, batch: Any, weight: float, samples: int
    ) -> tuple[tuple[Any, Any], dict[str, Score]]:
        """Return the output and target, and the batch's share of the loss and of each metric."""
        (output, target), values = self._forward(model, batch, weight)
        scores = {name: _score(value, samples) for name, value in values.items()}
        if self.criterion:
            scores["loss"] = _score(values["loss"], _counted(self.criterion, weight, samples))
        for name, metric in self._batch_metrics.items():
            weight = metric.weigh(target) if metric.weigh else 1
            scores[name] = _score(metric(output, target, weight), _counted(metric, weight, samples))
        return (output, target), scores

    def _forward(
        self, model: nn.Module, batch: Any, weight: float
    ) -> tuple[tuple[Any, Any], dict[str, Any]]:
        with MODEL, self._precision:
            if self.criterion is None:
                output = model(batch)
                values = output if isinstance(output, Mapping) else {"loss": output}
                scalars = {
                    name: value for name, value in values.items() if getattr(value, "ndim", 0) == 0
                }
                return (output, batch), {**scalars, "loss": values["loss"]}
            if not _is_pair(batch):
                raise DataError(
                    "A sample must be a pair (input, target), unless training.loss=null."
                )
            output = model(batch[0])
            with TRAINING:
                return (output, batch[1]), {"loss": self.criterion(output, batch[1], weight)}


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, (list, tuple)) and len(batch) == 2


def _counted(function: Reduced, weight: float, samples: int) -> float | None:
    if function.is_sum:
        return None
    return weight if function.weigh else samples


def _score(value: Any, weight: float | None) -> Score:
    return Score(torch.as_tensor(value).detach().double().reshape(()) * (weight or 1), weight)


def _on(device: torch.device, function: Any) -> Any:
    return function.to(device) if isinstance(function, nn.Module) else function
