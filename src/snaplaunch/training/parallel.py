"""Wrap a model for DDP so that it adds up gradients in the same order in every attempt."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from snaplaunch.training.group import Group
from snaplaunch.training.torch_private import fix_buckets, uncompiled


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
        _settle_buckets(wrapped)
    return wrapped


def _settle_buckets(wrapped: DistributedDataParallel) -> None:
    """DDP regroups its buckets after the first backward pass, which changes the rounding.

    A resumed run would therefore take its first step differently from an unbroken one. So spend
    that pass now, on a stand-in that needs no data and touches no buffer and no generator.
    """
    model = wrapped.module
    wrapped.module = _SumOfParameters(model)
    try:
        wrapped(0).backward()
    finally:
        wrapped.module = model
    model.zero_grad(set_to_none=True)


class _SumOfParameters(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, _: int) -> torch.Tensor:
        # Gradients arrive last parameter first, as they roughly do in training.
        sums = [each.sum().real.float() for each in self.model.parameters() if each.requires_grad]
        return torch.stack(sums).sum()


def unwrap(model: Any) -> Any:
    """The module inside DDP and `torch.compile`, whose keys a checkpoint uses."""
    model = uncompiled(model)
    return unwrap(model.module) if isinstance(model, DistributedDataParallel) else model
