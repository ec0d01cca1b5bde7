"""Build the built-in loop's data, model, optimizer and schedule from their `_target_` nodes."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hydra.utils import get_object
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, ReduceLROnPlateau, SequentialLR

from snaplaunch.common.errors import Warn
from snaplaunch.config.instantiate import build
from snaplaunch.config.schema import Training
from snaplaunch.config.tree import Tree, is_target
from snaplaunch.ranks.torch_private import is_batch_norm, use_sync_forward
from snaplaunch.training.data import datasets

_TORCHS_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True)
class Data:
    train: Any
    validation: Any | None
    augment: Callable[[Any], Any] | None


def build_data(node: Tree) -> Data:
    ours = ("name", "path_for_slurm_job", "augment", *(["path"] if node["path"] is None else []))
    built = build({key: value for key, value in node.items() if key not in ours})
    train, validation = map(datasets.see_through, datasets.split(built))
    return Data(train, validation, build(node["augment"]) if node["augment"] else None)


def build_model(node: Tree, dataset: Any) -> nn.Module:
    factory = build({key: value for key, value in node.items() if key != "name"}, partial=True)
    wants_dataset = "dataset" in inspect.signature(factory).parameters and "dataset" not in node
    model = factory(dataset=dataset) if wants_dataset else factory()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model._target_ must give a torch.nn.Module, not {type(model).__name__}")
    return model


def build_function(node: Tree) -> Callable[..., Any]:
    """Build a loss or a metric: an instance of a class, or a function with arguments bound."""
    partial = build(node, partial=True)
    return partial() if inspect.isclass(partial.func) and not node.get("_partial_") else partial  # type: ignore[no-any-return]


def build_optimizer(training: Training, model: nn.Module) -> Optimizer:
    factory = build({"lr": training.lr, **training.optimizer}, plain=True, partial=True)
    wants_model = next(iter(inspect.signature(factory).parameters), None) == "model"
    optimizer: Optimizer = factory(model if wants_model else model.parameters())
    return optimizer


def build_scheduler(node: Tree, optimizer: Optimizer) -> Any:
    """Build a scheduler. Members of SequentialLR and ChainedScheduler get the optimizer too."""
    if get_object(node["_target_"]) not in (SequentialLR, ChainedScheduler):
        return build(node, plain=True, partial=True)(optimizer)
    inner = node.get("schedulers")
    if not isinstance(inner, list) or not all(map(is_target, inner)):
        raise TypeError(f"{node['_target_']} needs `schedulers`, a list of `_target_` nodes.")
    schedulers = [build_scheduler(member, optimizer) for member in inner]
    factory = build({**node, "schedulers": None}, plain=True, partial=True)
    return factory(optimizer=optimizer, schedulers=schedulers)


def rate_factor(step: int, training: Training) -> float:
    """Return the factor on `training.lr` at a step, from 1: linear warm-up, then cosine decay."""
    warmup, horizon, floor = training.warmup_steps, training.decay_steps, training.min_lr_ratio
    if step <= warmup:
        return step / warmup
    if not horizon:
        return 1.0
    fallen = min(1.0, (step - warmup) / max(1, horizon - warmup))
    return floor + (1 - floor) * (1 + math.cos(math.pi * fallen)) / 2


class Schedule:
    """The learning-rate schedule: built-in warm-up and decay, or a torch scheduler."""

    def __init__(self, training: Training, optimizer: Optimizer) -> None:
        self._training, self._optimizer = training, optimizer
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        node = training.schedule
        self.scheduler = build_scheduler(node, optimizer) if node else None

    def before_step(self, step: int) -> float:
        groups = self._optimizer.param_groups
        if self.scheduler is None:
            factor = rate_factor(step, self._training)
            for group, peak in zip(groups, self._peaks, strict=True):
                group["lr"] = peak * factor
        return float(groups[0]["lr"])

    def after_step(self) -> None:
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def after_validation(self, monitored: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(monitored)


def synchronize_batch_norm(model: nn.Module, warn: Warn) -> None:
    """Make torch's own BatchNorm layers compute as SyncBatchNorm, and name those that are left.

    Each layer keeps its class, so code that sorts layers by type, as for weight decay, gives the
    same result on any number of GPUs. torch's converter would also drop a subclass's `forward`.
    """
    left: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        if type(layer) in _TORCHS_BATCH_NORMS:
            use_sync_forward(layer)
        elif is_batch_norm(layer) and not isinstance(layer, nn.SyncBatchNorm):
            left.setdefault(type(layer).__name__, []).append(name or "the model")
    for kind, names in left.items():
        warn(
            f"training.sync_batch_norm converts only BatchNorm1d, 2d and 3d, so {kind} "
            f"({', '.join(names)}) uses the statistics of each rank's own samples."
        )
