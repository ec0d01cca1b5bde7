"""From a batch to its loss and metrics, keeping note of whose code is running."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from snaplaunch.config.schema import Training
from snaplaunch.runs.failures import DataError
from snaplaunch.training.parts import build_function

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Phase:
    """The kind of failure that an exception would be just now."""

    name = "setup"


class Objective:
    def __init__(self, training: Training, device: torch.device, phase: Phase) -> None:
        self._phase = phase
        phase.name = "training"
        self._loss = _on(device, build_function(training.loss)) if training.loss else None
        phase.name = "metric"
        nodes = training.metrics.items()
        self._metrics = {name: _on(device, build_function(node)) for name, node in nodes if node}
        dtype = _TYPES.get(training.precision)
        self._precision = torch.autocast(device.type, dtype) if dtype else nullcontext()

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        loss: torch.Tensor = self._forward(model, batch)[1]["loss"]
        return loss

    def scores(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        """The batch's mean loss and metrics."""
        arguments, values = self._forward(model, batch)
        self._phase.name = "metric"
        values |= {name: metric(*arguments) for name, metric in self._metrics.items()}
        return {
            name: torch.as_tensor(value).detach().double().reshape(())
            for name, value in values.items()
        }

    def _forward(self, model: nn.Module, batch: Any) -> tuple[tuple[Any, Any], dict[str, Any]]:
        self._phase.name = "model"
        with self._precision:
            if self._loss is None:
                output = model(batch)
                values = output if isinstance(output, Mapping) else {"loss": output}
                scalars = {name: v for name, v in values.items() if getattr(v, "ndim", 0) == 0}
                return (output, batch), {**scalars, "loss": values["loss"]}
            if not isinstance(batch, list | tuple) or len(batch) != 2:
                raise DataError(
                    "A sample must be a pair (input, target), unless training.loss=null."
                )
            output = model(batch[0])
            self._phase.name = "training"
            return (output, batch[1]), {"loss": self._loss(output, batch[1])}


def _on(device: torch.device, function: Any) -> Any:
    return function.to(device) if isinstance(function, nn.Module) else function
