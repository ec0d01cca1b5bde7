"""Refuse set-ups in which a sharded model would silently not train, or lose state."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from snaplaunch.checkpoints.shards import is_sharded
from snaplaunch.common.errors import Warn
from snaplaunch.common.wording import count, some
from snaplaunch.ranks.ddp import is_fully_sharded
from snaplaunch.ranks.torch_private import tensors_in
from snaplaunch.runs.failures import SetupError


def parameters_of(thing: object) -> Iterator[torch.Tensor]:
    """Yield an optimizer's parameters, and nothing for any other object."""
    for group in thing.param_groups if isinstance(thing, Optimizer) else ():
        yield from group["params"]


def refuse_old_fsdp(name: str, thing: object) -> None:
    layers = thing.modules() if isinstance(thing, nn.Module) else ()
    if any(type(layer).__name__ == "FullyShardedDataParallel" for layer in layers):
        raise SetupError(
            f"{name} is wrapped in FullyShardedDataParallel, which a session cannot save. "
            'Use fully_shard, or session.parallel(model, strategy="fsdp").'
        )


def refuse_foreign_parameters(things: Mapping[str, object]) -> None:
    """Refuse an optimizer that was built before sharding replaced the model's parameters."""
    models = [thing for thing in things.values() if isinstance(thing, nn.Module)]
    for model in models:
        model.state_dict()  # after a forward pass, this has FSDP put the sharded parameters back
    own = {id(parameter) for model in models for parameter in model.parameters()}
    for name, thing in things.items():
        if foreign := sum(id(parameter) not in own for parameter in parameters_of(thing)):
            raise SetupError(
                f"{name} holds {count(foreign, 'parameter')} that no registered model has. "
                "Build it after the model is sharded and before its first forward pass, and "
                "register every module that it trains."
            )


def warn_of_unsharded_parameters(shared: Mapping[str, object], warn: Warn) -> None:
    for name, thing in shared.items():
        if isinstance(thing, nn.Module) and any(map(is_fully_sharded, thing.modules())):
            trained = (
                (key, parameter)
                for key, parameter in thing.named_parameters()
                if parameter.requires_grad
            )
            if left := [key for key, parameter in trained if not is_sharded(parameter)]:
                warn(
                    f"{some(left)} of {name} is not sharded, so FSDP does not average its gradient "
                    "and the ranks drift apart. Call fully_shard on the whole model too."
                )


def refuse_unsharded_state(shared: Mapping[str, object]) -> None:
    """Refuse unsharded optimizer state for a sharded parameter: only rank 0's would be saved."""
    for name, thing in shared.items():
        for parameter in filter(is_sharded, parameters_of(thing)):
            state = tensors_in(getattr(thing, "state", {}).get(parameter))
            if any(tensor.numel() > 1 and not is_sharded(tensor) for tensor in state):
                raise SetupError(
                    f"{name} keeps ordinary tensors for a sharded parameter, which differ between "
                    "ranks. Register it with per_rank=True, or use an optimizer of torch.optim."
                )
