"""Everything that has state: restoring it as it is registered, and copying it for a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from snaplaunch.runs.failures import SetupError
from snaplaunch.runs.output import STATE_FILE, Manifest
from snaplaunch.training import checkpoints, weights, workers
from snaplaunch.training.group import Group
from snaplaunch.training.parallel import unwrap
from snaplaunch.training.snapshot import Snapshotter


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class Origin:
    """What a session starts from: nothing, the run's own checkpoint, or `init_from`."""

    shared: dict[str, Any] = field(default_factory=dict)
    per_rank: list[dict[str, Any]] = field(default_factory=list)
    manifest: Manifest | None = None  # None if only weights carry over
    is_own: bool = False

    @classmethod
    def checkpoint(cls, path: Path, *, is_own: bool, weights_only: bool = False) -> "Origin":
        manifest, state = checkpoints.read(path)
        if weights_only:
            return cls(state["shared"])
        return cls(state["shared"], state["per_rank"], manifest, is_own)

    @classmethod
    def initial(cls, folder: Path, weights_only: bool) -> "Origin":
        if (folder / STATE_FILE).exists():
            return cls.checkpoint(folder, is_own=False, weights_only=weights_only)
        return cls({"model": weights.read(next(folder.iterdir()))})


class Registry:
    def __init__(self, origin: Origin, group: Group, warn: Callable[[str], None]) -> None:
        self._origin: Origin | None = origin
        self._group, self._warn = group, warn
        self._shared: dict[str, Stateful] = {}
        self._per_rank: dict[str, Stateful] = {}
        self._snapshotter = Snapshotter()

    def add(self, name: str, thing: Stateful, per_rank: bool) -> None:
        origin = self._origin
        if origin is None:
            raise RuntimeError(f"Register {name} before the first step.")
        if name in self._shared or name in self._per_rank:
            raise ValueError(f"{name} is already registered.")
        thing = unwrap(thing)
        if not hasattr(thing, "state_dict") or not hasattr(thing, "load_state_dict"):
            raise TypeError(f"Cannot register {name}: it needs state_dict and load_state_dict.")
        if isinstance(thing, DataLoader):
            per_rank = True
            thing.worker_init_fn = workers.IgnoreStopSignals(thing.worker_init_fn)
        (self._per_rank if per_rank else self._shared)[name] = thing

        saved = origin.shared
        if per_rank and origin.per_rank:
            if len(origin.per_rank) != self._group.size:
                raise SetupError(
                    f"{name} was saved on each of {len(origin.per_rank)} ranks, and needs as many."
                )
            saved = origin.per_rank[self._group.rank]
        if origin.is_own:
            if name not in saved:
                raise SetupError(f"The checkpoint has nothing called {name}.")
            thing.load_state_dict(saved[name])
        elif origin.manifest or isinstance(thing, nn.Module):
            self._take_over(name, thing, saved, origin)

    def _take_over(self, name: str, thing: Stateful, saved: dict[str, Any], origin: Origin) -> None:
        """Load another run's state, but keep this run's optimizer settings and schedule."""
        if isinstance(thing, LRScheduler):
            if origin.manifest and not isinstance(thing, ReduceLROnPlateau):
                thing.optimizer._opt_called = True  # type: ignore[attr-defined]  # or torch warns
                for _ in range(saved.get(name, {}).get("last_epoch", origin.manifest.step)):
                    thing.step()
        elif name not in saved:
            if saved:
                self._warn(f"init_from has nothing called {name}, which starts afresh.")
        elif isinstance(thing, Optimizer):
            settings = [dict(group) for group in thing.param_groups]
            thing.load_state_dict(saved[name])
            for group, ours in zip(thing.param_groups, settings, strict=True):
                group.clear()
                group.update(ours)
        else:
            thing.load_state_dict(saved[name])

    def seal(self) -> None:
        """Training begins, so let go of the loaded state."""
        origin, self._origin = self._origin, None
        things = [*self._shared.values(), *self._per_rank.values()]
        if origin and not any(isinstance(thing, nn.Module) for thing in things):
            self._warn("no model is registered, so checkpoints hold no weights. See `register`.")
        if origin and origin.shared and not origin.shared.keys() & self._shared.keys():
            raise SetupError(
                f"Nothing was registered to take the saved {', '.join(origin.shared)}."
            )

    def reserve(self) -> list[torch.Tensor]:
        """The buffers that rank 0's snapshots will use."""
        states = {name: thing.state_dict() for name, thing in self._shared.items()}
        return list(self._snapshotter.reserve(states, ()))

    def snapshot(self, step: int) -> tuple[dict[str, Any], list[torch.Tensor]]:
        """The state and, among it, the parameters. All ranks call this; rank 0 gets the result."""
        mine = self._copy(self._per_rank)
        shared = self._copy(self._shared) if self._group.rank == 0 else {}
        if self._group.device.type == "cuda":
            torch.cuda.synchronize()
        parameters = [
            shared[name][key]
            for name, thing in self._shared.items()
            if name in shared and isinstance(thing, nn.Module)
            for key, _ in thing.named_parameters()
            if key in shared[name]
        ]
        per_rank = self._group.gather(mine) if self._per_rank else []
        return {"step": step, "shared": shared, "per_rank": per_rank}, parameters

    def _copy(self, things: dict[str, Stateful]) -> dict[str, Any]:
        return {
            name: self._snapshotter.copy(thing.state_dict(), (name,))
            for name, thing in things.items()
        }

    def close(self) -> None:
        for thing in self._per_rank.values():
            workers.shut_down(getattr(thing, "_iterator", None))
