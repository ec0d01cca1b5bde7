"""Metrics with `update` and `compute`, which are one figure for a whole set, such as AUROC."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class SetMetric:
    """Runs such a metric through one validation after another.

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
