"""Shard a model over the ranks with torch's `fully_shard`."""

import functools
import inspect
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

from snaplaunch.checkpoints.shards import is_sharded
from snaplaunch.common.wording import some
from snaplaunch.ranks.ddp import is_fully_sharded
from snaplaunch.ranks.group import Group, place_from
from snaplaunch.ranks.torch_private import is_view, map_tensors, tensors_in
from snaplaunch.runs.failures import SetupError

OPTIONS = {*inspect.signature(fully_shard).parameters} - {"module", "mesh"}


def shard(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    group: Group,
    strategy: str,
    find_unused_parameters: bool,
    **options: Any,
) -> None:
    """Shard a model in place. Each block moves to the device only just before it is sharded."""
    ignored = options.get("ignored_params") or ()
    if scalars := [
        name
        for name, parameter in model.named_parameters()
        if not parameter.ndim and parameter not in set(ignored)
    ]:
        raise SetupError(
            f"FSDP cannot shard {some(scalars)}, which has no dimension. Give it the shape (1,)."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise SetupError("FSDP cannot shard lazy layers. Run the model once before it is sharded.")
    mesh = _mesh(group, strategy)
    if getattr(options.get("mp_policy"), "param_dtype", None):
        # That policy would cast their parameters and not their statistics.
        for layer in filter(_has_statistics, list(model.modules())):
            _shard(layer, group, mesh, options | {"mp_policy": MixedPrecisionPolicy()})
    for module in (*blocks, model):
        module.register_forward_hook(_without_views)
        _shard(module, group, mesh, options)
    if options.get("reshard_after_forward") is not False:
        _keep_no_stale_copy(model)
    if find_unused_parameters:
        if not (count_them := getattr(model, "set_reduce_scatter_unused_params", None)):
            raise SetupError(
                "Under FSDP, find_unused_parameters needs a newer torch, such as 2.13."
            )
        count_them(True)


def _shard(module: nn.Module, group: Group, mesh: DeviceMesh, options: dict[str, Any]) -> None:
    if is_fully_sharded(module):
        return
    for tensor in (*module.parameters(), *module.buffers()):
        if not (is_sharded(tensor) or tensor.is_meta):
            tensor.data = tensor.data.to(group.device).contiguous()
            dist.broadcast(tensor.data, src=0)  # all ranks start from one model, as under DDP
    fully_shard(module, mesh=mesh, **options)


def _has_statistics(layer: nn.Module) -> bool:
    has_parameters = any(True for _ in layer.parameters(recurse=False))
    return has_parameters and getattr(layer, "running_mean", None) is not None


def _without_views(_: nn.Module, inputs: Any, output: Any) -> Any:
    """Clone views in the output. If one were changed in place, FSDP would miss its backward."""
    if any(tensor.requires_grad and is_view(tensor) for tensor in tensors_in(output)):
        return map_tensors(lambda tensor: tensor.clone() if is_view(tensor) else tensor, output)
    return None


def _keep_no_stale_copy(model: Any) -> None:
    """Reshard the outermost parameters after a forward pass that has no backward pass.

    FSDP keeps them gathered until then, so the next forward pass would miss a change of weights.
    """

    def after_forward(model: Any, inputs: Any, output: Any) -> None:
        is_trained = model.training and any(
            parameter.requires_grad for parameter in model.parameters()
        )
        if not (is_trained and torch.is_grad_enabled()):
            model.reshard()

    def before_step(*_: Any) -> None:
        # Not for an optimizer that steps inside the backward pass.
        if torch.is_grad_enabled() and (alive := reference()) is not None:
            alive.reshard()

    reference = weakref.ref(model)
    model.register_forward_hook(after_forward)
    weakref.finalize(model, register_optimizer_step_pre_hook(before_step).remove)


@functools.lru_cache(maxsize=2)
def _mesh(group: Group, strategy: str) -> DeviceMesh:
    """Build the mesh from groups made here, since torch's would get a timeout of their own."""
    kind = group.device.type
    if strategy == "fsdp":
        assert dist.group.WORLD is not None
        return DeviceMesh.from_group(dist.group.WORLD, kind, mesh_dim_names=("shard",))
    local_ranks = group.gather(place_from(os.environ).local_rank)
    nodes = local_ranks.count(0)
    if not nodes or local_ranks != [*range(group.size // nodes)] * nodes:
        raise SetupError(
            "hsdp needs the same number of ranks on each node, numbered node by node, "
            f"but their local ranks are {local_ranks}."
        )
    ranks = torch.arange(group.size, dtype=torch.int, device="cpu").view(nodes, -1)
    groups = [
        dist.new_subgroups_by_enumeration(rows.tolist(), timeout=group.timeout)[0]
        for rows in (ranks.T, ranks)
    ]
    return DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=("replicate", "shard"))


def in_precision(dtype: torch.dtype) -> MixedPrecisionPolicy:
    """Return FSDP's policy for autocast, which alone keeps every cast weight until backward."""
    return MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
