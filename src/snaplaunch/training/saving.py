"""Copy the registered state for a checkpoint: whole on rank 0, or in shards on every rank."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from snaplaunch.checkpoints import single_file
from snaplaunch.checkpoints.encoding import as_stored
from snaplaunch.checkpoints.manifest import Manifest
from snaplaunch.checkpoints.models import describe
from snaplaunch.checkpoints.shards import Shard
from snaplaunch.checkpoints.snapshot import Snapshotter
from snaplaunch.ranks.checkpointer import Snapshot
from snaplaunch.ranks.group import Group
from snaplaunch.ranks.tracer import Tracer
from snaplaunch.runs.output import Output
from snaplaunch.training.beside import Beside
from snaplaunch.training.parallel import buffers
from snaplaunch.training.parallel.shard_checks import refuse_unsharded_state
from snaplaunch.training.registry import Registry, Stateful

_GRADIENTS = "snaplaunch/gradients"


class SessionState:
    """The checkpointer's state provider for a `Session`."""

    def __init__(self, registry: Registry, beside: Beside, group: Group, output: Output) -> None:
        self._registry, self._beside, self._group = registry, beside, group
        self._undescribed = [output] if group.rank == 0 else []
        self._snapshotter = Snapshotter()

    def reserve(self) -> list[torch.Tensor]:
        states = self._shared_states() if self._registry.saves_here else {}
        self._beside.changes()
        self._beside.unsaved()
        for name, state in states.items():  # the first step may have added what cannot be saved
            as_stored(state, (name,), self._registry.factories)
        return list(self._snapshotter.reserve(states, (), self._group.rank == 0))

    def snapshot(self, manifest: Manifest) -> Snapshot | None:
        registry = self._registry
        if self._undescribed:
            models = {k: v for k, v in registry.shared.items() if isinstance(v, nn.Module)}
            describe(models, self._undescribed.pop())
        mine = self._copy(registry.per_rank)
        state = {"step": manifest.step, "per_rank": self._group.gather(mine) if mine else []}
        if registry.mesh is not None:
            snapshot = self._in_shards(state, replace(manifest, mesh=list(registry.mesh.shape)))
        else:
            snapshot = self._whole(state, manifest)
        state["beside"] = self._beside.save()  # now that a sharded model shows its shards
        return snapshot if registry.saves_here else None

    def trace(self, tracer: Tracer, step: int) -> None:
        states, beside = self._registry.states_here(), self._beside
        tracer.note(step, states, beside.captured(), beside.unsaved())

    def _whole(self, state: dict[str, Any], manifest: Manifest) -> Snapshot:
        registry = self._registry
        shared = self._copy(registry.shared) if registry.saves_here else {}
        state |= {"shared": shared, "gradients": registry.gradients.save(registry.things)}
        copies = (shared[name].get(key) for name, key in self._parameter_keys()) if shared else ()
        parameters = [copy for copy in copies if isinstance(copy, torch.Tensor)]
        return Snapshot(partial(single_file.write, state), manifest, parameters)

    def _in_shards(self, state: dict[str, Any], manifest: Manifest) -> Snapshot:
        from snaplaunch.checkpoints import sharded

        registry, states, shards = self._registry, self._shared_states(), dict[str, Shard]()

        def split(name: str, value: Any) -> Any:
            is_first = self._group.rank == 0
            return self._snapshotter.split(value, (name,), registry.factories, shards, is_first)

        state["shared"] = {name: split(name, value) for name, value in states.items()}
        state["buffers"] = buffers.differing(registry.shared, states, self._group)
        left = split(_GRADIENTS, registry.gradients.left(registry.things, sharded=True))
        state["gradients"] = [
            of_rank | left for of_rank in registry.gradients.save(registry.things)
        ]
        keys = {*self._parameter_keys()}
        parameters = [shard.values for shard in shards.values() if shard.path in keys]
        return Snapshot(partial(sharded.write, state, shards), manifest, parameters)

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
