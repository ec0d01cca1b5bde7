"""Get a model ready to train on all ranks, whole on each or in shards."""

import inspect
import os
from pathlib import Path
from typing import Any, get_args

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from snaplaunch.checkpoints import weights
from snaplaunch.common.errors import Warn
from snaplaunch.config.schema import Strategy, Training, as_list
from snaplaunch.ranks import ddp
from snaplaunch.ranks.group import Group
from snaplaunch.ranks.torch_private import uncompiled
from snaplaunch.training.parallel import blocks, meta, recomputing

_OF_DDP = {*inspect.signature(DistributedDataParallel).parameters}


class Models:
    """Prepares a session's models, and checks those that were built on the meta device."""

    def __init__(self, settings: Training, seed: int, group: Group, warn: Warn) -> None:
        self._settings, self._seed, self._group, self._warn = settings, seed, group, warn
        self._fillings: list[meta.Filling] = []

    def prepare(
        self,
        model: nn.Module,
        strategy: str | None,
        block_names: blocks.Names | None,
        source: str | os.PathLike[str] | None,
        options: dict[str, Any],
    ) -> nn.Module:
        settings, group, inner = self._settings, self._group, uncompiled(model)
        strategy = strategy or settings.strategy
        if strategy not in get_args(Strategy):
            raise ValueError(f"strategy must be ddp, fsdp or hsdp, not {strategy!r}.")
        if ddp.is_of_shards(inner):  # the script has sharded it
            self._load(inner, source)
            return model
        shards, is_empty = strategy != "ddp" and group.size > 1, meta.is_empty(inner)
        found = []
        if shards or is_empty or settings.activation_checkpointing:
            names = as_list(settings.blocks) if block_names is None else block_names
            found = blocks.find(inner, names)
        filling = meta.Filling(inner, found) if is_empty else None
        if settings.activation_checkpointing:
            recomputing.enable(inner, found)
        of_fsdp = _take_fsdps(options)
        if shards:
            from snaplaunch.training.parallel import sharding

            if not found:
                self._warn(
                    "the model has no list of repeated blocks, so each rank holds all of it "
                    "during a pass. Name its blocks with training.blocks."
                )
            is_sparing = bool(options.get("find_unused_parameters"))
            sharding.shard(inner, found, group, strategy, is_sparing, **of_fsdp)
        if filling:
            filling.fill(self._seed + (len(self._fillings) << 32), group.device)
            self._fillings.append(filling)
        self._load(inner, source)
        return model if shards else ddp.distribute(model, group, **options)

    def _load(self, model: nn.Module, source: str | os.PathLike[str] | None) -> None:
        if source is not None:
            weights.take(model, weights.read(Path(source)), {}, self._warn)

    def check(self) -> None:
        """Refuse to train a model that is still partly empty."""
        while self._fillings:
            self._fillings.pop(0).check(self._warn)


def _take_fsdps(options: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the options that are not DDP's, so one script serves every strategy."""
    others = {name: options.pop(name) for name in options.keys() - _OF_DDP}
    if others:
        from snaplaunch.training.parallel import sharding

        if unknown := others.keys() - sharding.OPTIONS:
            raise TypeError(f"Neither DDP nor fully_shard has an option {min(unknown)}.")
    return others
