"""Wrap a model for DDP so that it adds up gradients in the same order in every attempt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from snaplaunch.checkpoints.shards import is_sharded
from snaplaunch.ranks.group import Group
from snaplaunch.ranks.torch_private import fix_buckets, uncompiled


def distribute(model: nn.Module, group: Group, **options: Any) -> nn.Module:
    model.to(group.device)
    if group.size == 1:
        return model
    if any(getattr(layer, "sparse", False) is True for layer in model.modules()):
        options["find_unused_parameters"] = True  # with it, DDP keeps its first buckets
    device_ids = [group.device] if group.device.type == "cuda" else None
    wrapped = DistributedDataParallel(model, device_ids=device_ids, **options)
    if options.get("static_graph"):
        fix_buckets(wrapped)
    elif not options.get("find_unused_parameters"):
        warm_up_buckets(wrapped, list(model.parameters())[::-1])  # roughly as in training
    return wrapped


def warm_up_buckets(wrapped: DistributedDataParallel, arrivals: Sequence[nn.Parameter]) -> None:
    """Have DDP regroup its buckets as if the gradients arrived in this order.

    It does that after the first backward pass, which changes the rounding. A resumed run would
    therefore take its first step differently from an unbroken one. So trigger it now, with a
    warm-up pass that needs no data and touches no buffer and no generator.
    """
    model, was_syncing = wrapped.module, wrapped.require_backward_grad_sync
    wrapped.module, wrapped.require_backward_grad_sync = _SumOfParameters(model, arrivals), True
    try:
        wrapped(0).backward()
    finally:
        wrapped.module, wrapped.require_backward_grad_sync = model, was_syncing
    model.zero_grad(set_to_none=True)


class _SumOfParameters(nn.Module):
    def __init__(self, model: nn.Module, arrivals: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.model, self._arrivals = model, arrivals

    def forward(self, _: int) -> torch.Tensor:
        last_first = (
            parameter for parameter in reversed(self._arrivals) if parameter.requires_grad
        )
        return torch.stack([parameter.sum().real.float() for parameter in last_first]).sum()


def unwrap(model: Any) -> Any:
    """Return the module inside DDP and `torch.compile`, whose keys a checkpoint uses."""
    model = uncompiled(model)
    return unwrap(model.module) if isinstance(model, DistributedDataParallel) else model


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this very module. Importing its class is slow."""
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def is_of_shards(model: nn.Module) -> bool:
    """Whether any part is sharded. Between forward and backward, the parameters would not tell."""
    return any(map(is_fully_sharded, model.modules())) or any(map(is_sharded, model.parameters()))
