"""Gradients that one step leaves for a later one, as when several steps make one update."""

import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from snaplaunch.checkpoints.restoring import copy_of
from snaplaunch.checkpoints.shards import is_sharded, local
from snaplaunch.ranks.group import Group
from snaplaunch.ranks.torch_private import writes_to
from snaplaunch.training.parallel.shard_checks import parameters_of

Saved = list[dict[str, Any]]  # one mapping for each rank, or one for all if they agree


class _Use(NamedTuple):
    """A gradient as an optimizer's step left it."""

    gradient: "weakref.ref[Any]"
    version: int
    is_fresh: bool  # the script had dropped the gradient of the update before


class Gradients:
    """Saves the gradients that a later step still needs. The others would swell a checkpoint.

    A gradient is left out if an optimizer has used it, nothing was added to it since, and the
    script dropped the one before it.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._uses: dict[int, _Use] = {}
        self._hook: RemovableHandle | None = None

    def watch(self, things: Mapping[str, object]) -> None:
        """Start to track optimizer steps if the first step left gradients. Call this after it."""
        left = [parameter for _, parameter in _parameters(things) if parameter.grad is not None]
        if left and self._hook is None:
            self._hook = register_optimizer_step_post_hook(self._note_use)
            self._uses = {
                id(parameter): _Use(weakref.ref(parameter.grad), 0, False) for parameter in left
            }

    def _note_use(self, optimizer: Optimizer, *_: Any) -> None:
        uses = self._uses
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    last = uses.get(id(parameter))
                    is_fresh = last is not None and last.gradient() is not gradient
                    uses[id(parameter)] = _Use(weakref.ref(gradient), _version(gradient), is_fresh)

    def _is_spent(self, parameter: torch.Tensor, gradient: torch.Tensor) -> bool:
        use = self._uses.get(id(parameter))
        if use is None or not use.is_fresh:
            return False
        return use.gradient() is gradient and use.version == _version(gradient)

    def left(self, things: Mapping[str, object], *, sharded: bool) -> dict[str, torch.Tensor]:
        """Return the gradients that are still needed: the sharded ones, or the others."""
        return {
            name: gradient
            for name, parameter in _parameters(things)
            if (gradient := parameter.grad) is not None
            and is_sharded(gradient) == sharded
            and not self._is_spent(parameter, gradient)
        }

    def save(self, things: Mapping[str, object]) -> Saved:
        """Copy the needed gradients that are not sharded to the CPU. All ranks call this."""
        left = self.left(things, sharded=False)
        mine = {name: gradient.detach().to("cpu", copy=True) for name, gradient in left.items()}
        if self._group.size == 1:
            return [mine]
        sums = self._group.gather({name: _checksum(gradient) for name, gradient in mine.items()})
        return [mine] if all(of_rank == sums[0] for of_rank in sums) else self._group.gather(mine)

    def restore(self, things: Mapping[str, object], saved: Saved) -> None:
        """Restore the gradients. On another number of ranks each gets the mean, as under DDP."""
        sources = [saved[self._group.rank]] if len(saved) == self._group.size else saved
        for name, parameter in _parameters(things):
            parameter.grad = None
            if parts := [
                copy_of(source[name], parameter, None) for source in sources if name in source
            ]:
                mean = sum(parts[1:], parts[0]) / len(sources)
                parameter.grad = mean.to(parameter.device)

    def close(self) -> None:
        if self._hook:
            self._hook.remove()


def _parameters(things: Mapping[str, object]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each parameter of these modules and optimizers once, with a name."""
    names: dict[torch.Tensor, str] = {}
    for name, thing in sorted(things.items()):
        if isinstance(thing, nn.Module):
            for key, parameter in thing.named_parameters(name):
                names.setdefault(parameter, key)
        else:
            for index, tensor in enumerate(parameters_of(thing)):
                names.setdefault(tensor, f"{name}.{index}")
    return ((name, parameter) for parameter, name in names.items())


def _version(gradient: torch.Tensor) -> int:
    """Count a gradient's in-place writes, with FSDP's to the local part, which DTensor misses."""
    return writes_to(gradient) + (writes_to(local(gradient)) if is_sharded(gradient) else 0)


def _checksum(gradient: torch.Tensor) -> int:
    return zlib.crc32(gradient.to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
