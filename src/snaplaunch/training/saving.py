"""Copy the registered state for a checkpoint: whole on rank 0, or in shards on every rank."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from snaplaunch.checkpoints import single_file
from snaplaunch.checkpoints.encoding import as_stored
from snaplaunch.checkpoints.shards import Shard
from snaplaunch.checkpoints.snapshot import Snapshotter
from snaplaunch.checkpoints.store import Contents
from snaplaunch.ranks.group import Group
from snaplaunch.training.parallel import buffers
from snaplaunch.training.parallel.shard_checks import refuse_unsharded_state
from snaplaunch.training.registry import Registry, Stateful

_GRADIENTS = "snaplaunch/gradients"


@dataclass(frozen=True)
class Snapshot:
    contents: Contents
    parameters: list[torch.Tensor]  # this rank's copies, which must be finite


class Saver:
    def __init__(self, registry: Registry, group: Group) -> None:
        self._registry, self._group = registry, group
        self._snapshotter = Snapshotter()

    def reserve(self) -> list[torch.Tensor]:
        """The buffers that this rank's snapshots will use."""
        states = self._shared_states()
        for name, state in states.items():  # the first step may have added what cannot be saved
            as_stored(state, (name,), self._registry.factories)
        return list(self._snapshotter.reserve(states, (), self._group.rank == 0))

    def snapshot(self, step: int) -> Snapshot:
        """All ranks call this."""
        mine = self._copy(self._registry.per_rank)
        state = {"step": step, "per_rank": self._group.gather(mine) if mine else []}
        return self._whole(state) if self._registry.mesh is None else self._in_shards(state)

    def _whole(self, state: dict[str, Any]) -> Snapshot:
        registry = self._registry
        shared = self._copy(registry.shared) if registry.saves_here else {}
        state |= {"shared": shared, "gradients": registry.gradients.save(registry.things)}
        copies = (shared[name].get(key) for name, key in self._parameter_keys()) if shared else ()
        parameters = [each for each in copies if isinstance(each, torch.Tensor)]
        return Snapshot(partial(single_file.write, state), parameters)

    def _in_shards(self, state: dict[str, Any]) -> Snapshot:
        from snaplaunch.checkpoints import sharded

        registry, states, shards = self._registry, self._shared_states(), dict[str, Shard]()

        def split(name: str, value: Any) -> Any:
            is_first = self._group.rank == 0
            return self._snapshotter.split(value, (name,), registry.factories, shards, is_first)

        state["shared"] = {name: split(name, each) for name, each in states.items()}
        state["buffers"] = buffers.differing(registry.shared, states, self._group)
        left = split(_GRADIENTS, registry.gradients.left(registry.things, sharded=True))
        state["gradients"] = [each | left for each in registry.gradients.save(registry.things)]
        keys = {*self._parameter_keys()}
        parameters = [each.values for each in shards.values() if each.path in keys]
        return Snapshot(partial(sharded.write, state, shards), parameters)

    def _shared_states(self) -> dict[str, Any]:
        if self._registry.mesh is not None:
            refuse_unsharded_state(self._registry.shared)
        return {name: thing.state_dict() for name, thing in self._registry.shared.items()}

    def _parameter_keys(self) -> Iterator[tuple[str, str]]:
        for name, thing in self._registry.shared.items():
            if isinstance(thing, nn.Module):
                yield from ((name, key) for key, _ in thing.named_parameters())

    def _copy(self, things: Mapping[str, Stateful]) -> dict[str, Any]:
        return {
            name: self._snapshotter.copy(thing.state_dict(), (name,), self._registry.factories)
            for name, thing in things.items()
        }
