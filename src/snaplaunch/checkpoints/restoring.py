"""Bring saved state into the form that its object has now, on any layout.

A saved tensor is copied once, to where it will stay, and a rank reads only its own region.
"""

import itertools
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from snaplaunch.checkpoints.encoding import Encoder, Factories, Place, decode, with_items
from snaplaunch.checkpoints.shards import WAS_ON_GPU, Dims, Saved, Unread, fill, is_sharded

_CPU = torch.device("cpu")


def restored(
    stored: Any, thing: Any, now: Any, factories: Factories, mesh: Any, device: torch.device = _CPU
) -> Any:
    """Return the state for `thing.load_state_dict`. `now` is its present state, or None.

    `mesh` is that of the sharded model. Without one, every tensor comes back whole.
    `device` is this rank's, for tensors that were on a GPU and have no counterpart on one now.
    """
    models = None
    with suppress(TypeError):  # state that cannot be saved is refused later, as it may yet change
        models = Encoder(partial(_model_tensor, mesh), factories).encode(now, ())
    if isinstance(thing, Optimizer) and isinstance(stored, dict):
        models = {**(models or {}), "state": _parameters(thing, stored, mesh is not None)}
    weights = _weights(thing, stored, now) if isinstance(thing, nn.Module) else set()
    may_lend = bool(weights) and type(thing).load_state_dict is nn.Module.load_state_dict

    def place(value: Any, model: Any) -> Any:
        if id(value) in weights:  # they stay off the GPU, which may lack room for a second model
            return value if may_lend and isinstance(value, torch.Tensor) else _whole(value, _CPU)
        if isinstance(value, Saved):
            return copy_of(value, model, mesh, device)
        if type(value) in (list, tuple):
            return type(value)(place(item, _part(model, at)) for at, item in enumerate(value))
        if not isinstance(value, dict):
            return value
        keys = iter(value)
        return with_items(value, lambda item: place(item, _part(model, next(keys, None))))

    return decode(place(stored, models), factories)


def _model_tensor(mesh: Any, tensor: torch.Tensor, place: Place) -> torch.Tensor | None:
    return None if mesh is None and is_sharded(tensor) else tensor


def _part(model: Any, key: Any) -> Any:
    """Return the counterpart of `key` in `model`. A parameter stands for all of its state."""
    if isinstance(model, dict):
        return model.get(key)
    if isinstance(model, list | tuple):
        return model[key] if isinstance(key, int) and key < len(model) else None
    return model


def _parameters(optimizer: Optimizer, stored: dict[str, Any], may_shard: bool) -> dict[Any, Any]:
    """Map the numbers in an optimizer's saved state to the parameters it must be placed like."""
    moves_state = type(optimizer).load_state_dict is Optimizer.load_state_dict
    groups = zip(stored.get("param_groups", ()), optimizer.param_groups, strict=False)
    return {
        number: parameter
        for saved, group in groups
        for number, parameter in zip(saved.get("params", ()), group["params"], strict=False)
        if (may_shard if is_sharded(parameter) else moves_state)
    }


def _weights(module: nn.Module, stored: Any, now: Any) -> set[int]:
    """Return the ids of the saved tensors that the module will copy into its unsharded ones."""
    if not (isinstance(stored, dict) and isinstance(now, dict)):
        return set()
    if type(module).state_dict is nn.Module.state_dict:
        keys = [key for key in now if not key.endswith("_extra_state")]
    else:
        own = itertools.chain(
            module.named_parameters(remove_duplicate=False),
            module.named_buffers(remove_duplicate=False),
        )
        keys = [key for key, _ in own]
    return {
        id(saved)
        for key in keys
        if isinstance(saved := stored.get(key), Saved)
        and isinstance(tensor := now.get(key), torch.Tensor)
        and not (is_sharded(tensor) or nn.parameter.is_lazy(tensor))
        and saved.shape == tensor.shape
    }


def copy_of(saved: Saved, model: Any, mesh: Any, device: torch.device = _CPU) -> torch.Tensor:
    """Copy a saved tensor, placed like `model`: its present counterpart, its parameter, or None."""
    is_alike = isinstance(model, torch.Tensor) and model.shape == saved.shape
    if is_sharded(model) and is_alike:
        return fill(torch.empty_like(model, dtype=saved.dtype), saved)
    dims = saved.dims if isinstance(saved, Unread) else None
    if is_sharded(model) and (dims is not None or saved.shape.numel() > 1):
        return fill(_empty(saved, dims or [], model.device_mesh), saved)
    if isinstance(model, nn.Parameter):  # torch moves the rest, and knows where `step` belongs
        return _whole(saved, model.device if is_alike and model.ndim else _CPU)
    if dims is not None and mesh is not None:
        return fill(_empty(saved, dims, mesh), saved)
    if isinstance(model, torch.Tensor) and not model.is_cpu:
        return _whole(saved, model.device)
    return _whole(saved, device if getattr(saved, WAS_ON_GPU, False) else _CPU)


def _whole(saved: Saved, device: torch.device) -> torch.Tensor:
    if isinstance(saved, Unread):
        return fill(torch.empty(saved.shape, dtype=saved.dtype, device=device), saved)
    return saved.to(device, copy=True)


def _empty(saved: Saved, dims: Dims, mesh: Any) -> torch.Tensor:
    """Allocate a DTensor for `saved`. A mesh's last dimension shards, under HSDP too."""
    from torch.distributed import tensor

    dims = [*[None] * mesh.ndim, *dims][-mesh.ndim :]
    placements = [tensor.Replicate() if dim is None else tensor.Shard(dim) for dim in dims]
    return tensor.empty(saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=placements)
