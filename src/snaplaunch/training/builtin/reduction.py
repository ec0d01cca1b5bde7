"""How a loss over a whole batch follows from its values on the parts of that batch."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from snaplaunch.ranks.group import Group

_FORWARDS = (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)
_FUNCTIONS = (functional.cross_entropy, functional.nll_loss)
_IGNORED = -100  # torch's default `ignore_index`


@dataclass(frozen=True)
class TargetWeight:
    """What cross-entropy divides by: the weight of the targets that it does not ignore."""

    ignore_index: int
    of_class: NDArray[np.float64] | None

    def __call__(self, target: torch.Tensor) -> float:
        if target.is_floating_point():  # probabilities, whose mean is over positions
            return target.numel() / target.shape[min(1, target.ndim - 1)]
        if target.ndim == 1 and self.of_class is None:  # a tiny model would notice anything slower
            labels = target.tolist()
            return len(labels) - labels.count(self.ignore_index)
        classes = target.cpu().numpy()
        counted = classes != self.ignore_index
        if self.of_class is None:
            return int(np.count_nonzero(counted))
        return float(self.of_class[classes[counted]].sum())


class Reduced:
    """A loss or a metric of one batch, and what is known of how it reduces the samples' values.

    It is a sum, a mean by `weigh`, or else taken for a mean over the samples.
    """

    def __init__(self, function: Any) -> None:
        self._function = self._summed = function
        options = (
            function.keywords
            if isinstance(function, partial)
            else getattr(function, "__dict__", {})
        )
        self.ignore_index: int = options.get("ignore_index", _IGNORED)
        self.is_sum = options.get("reduction") == "sum"
        self.weigh: TargetWeight | None = None
        is_function = isinstance(function, partial) and function.func in _FUNCTIONS
        self._is_of_classes = is_function or getattr(type(function), "forward", None) in _FORWARDS
        if self.is_sum or not self._is_of_classes:
            return
        if is_function:
            self._summed, weight = partial(function, reduction="sum"), options.get("weight")
        else:
            self._summed, weight = copy.copy(function), function.weight
            self._summed.reduction = "sum"
        of_class = None if weight is None else weight.detach().cpu().double().numpy()
        self.weigh = TargetWeight(self.ignore_index, of_class)

    def __call__(self, output: Any, target: Any, weight: float) -> Any:
        """Compute the value on part of a batch. With no weight the mean is NaN, so use the sum."""
        if self._is_of_classes and torch.are_deterministic_algorithms_enabled():
            output, target = _by_position(output, target)
        return (self._function if weight else self._summed)(output, target)


def _by_position(logits: Any, target: Any) -> tuple[Any, Any]:
    """Reshape logits to (position, class), the only shape with a deterministic loss on CUDA.

    Probabilities need no such help, and shapes that do not fit are left for torch to refuse.
    """
    shape: Any = getattr(logits, "shape", ())
    if len(shape) < 3 or getattr(target, "shape", None) != (shape[0], *shape[2:]):
        return logits, target
    return logits.movedim(1, -1).flatten(0, -2), target.flatten()


class Accumulation:
    """Scales the passes of one step so that, averaged over the ranks, they are the whole batch's.

    The batch's weight is known only in the last pass. Until then gradients are kept in a unit of
    this rank's own, and are converted if that changes. With equal weights it never does. A sharded
    model averages in every pass, so there the ranks need one unit.
    """

    def __init__(
        self,
        loss: Reduced | None,
        passes: int,
        group: Group,
        parameters: Sequence[nn.Parameter],
        is_sharded: bool,
    ) -> None:
        self._is_sum, self._is_weighted = bool(loss and loss.is_sum), bool(loss and loss.weigh)
        self._passes, self._group = passes, group
        self._parameters, self._is_sharded = parameters, is_sharded
        self._weights: list[float] = []
        self._exchange: Callable[[], list[list[float]]] | None = None
        self._unit = 0.0
        self.loss: torch.Tensor | None = None  # its mean over the ranks is the batch's loss

    def announce(self, weight: float) -> None:
        """Record a pass's weight before its forward, during which the ranks exchange theirs."""
        self._weights.append(weight)
        is_needed = self._is_sharded or len(self._weights) == self._passes
        if self._is_weighted and self._group.size > 1 and is_needed:
            self._exchange = self._group.start_exchange(sum(self._weights), max(self._weights))

    def share(self, loss: torch.Tensor) -> torch.Tensor:
        """Scale this pass's loss to its share of the step's, and return it for backward."""
        unit = self._next_unit()
        if self.loss is not None and unit != self._unit:
            self.loss = self.loss * (self._unit / unit)
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(self._unit / unit)
        self._unit = unit
        divisor = unit / (self._weights[-1] or 1)
        loss = loss if divisor == 1 else loss / divisor
        self.loss = loss.detach() if self.loss is None else self.loss + loss.detach()
        return loss

    def _next_unit(self) -> float:
        if self._is_sum:
            return 1 / self._group.size
        own = [[sum(self._weights), max(self._weights)]]
        sums, largest = zip(*(self._exchange() if self._exchange else own), strict=True)
        if len(self._weights) < self._passes or not self._is_weighted:
            return float(self._passes * (max(largest) or 1))  # no pass outgrows fp16's range
        return float((sum(sums) or 1) / len(sums))
