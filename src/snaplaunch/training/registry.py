"""The objects whose state a session saves. Each is restored as it is registered."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader

from snaplaunch.checkpoints import weights
from snaplaunch.checkpoints.encoding import (
    Encoder,
    Factories,
    as_stored,
    own_factories,
    same,
    untagged,
)
from snaplaunch.checkpoints.restoring import restored
from snaplaunch.checkpoints.shards import is_sharded, mesh_of
from snaplaunch.common.errors import Warn
from snaplaunch.ranks import seeding, workers
from snaplaunch.ranks.check.state import differences
from snaplaunch.ranks.ddp import unwrap
from snaplaunch.ranks.group import Group
from snaplaunch.ranks.torch_private import (
    allow_scheduler_first,
    batches_given,
    chained_schedulers,
    end_workers,
    iterator_of,
)
from snaplaunch.runs.checks import Finding
from snaplaunch.runs.failures import SetupError
from snaplaunch.training.gradients import Gradients
from snaplaunch.training.origin import Origin
from snaplaunch.training.parallel.shard_checks import (
    parameters_of,
    refuse_foreign_parameters,
    refuse_old_fsdp,
    warn_of_unsharded_parameters,
)


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class _Generator:
    generator: Any

    def state_dict(self) -> dict[str, bytes]:
        return {"state": seeding.state_of(self.generator)}

    def load_state_dict(self, state: dict[str, bytes]) -> None:
        seeding.set_state(self.generator, state["state"])


class Registry:
    def __init__(self, origin: Origin, group: Group, warn: Warn) -> None:
        self._origin: Origin | None = origin
        self._group, self._warn = group, warn
        self.shared: dict[str, Stateful] = {}
        self.per_rank: dict[str, Stateful] = {}
        self.gradients = Gradients(group)
        self.factories: dict[str, Any] = {}
        self._is_set_up = False
        self.mesh: Any = None  # the device mesh of the sharded objects, if there are any

    def add(self, name: str, thing: Stateful, per_rank: bool) -> None:
        origin = self._origin
        if origin is None or self._is_set_up:
            raise RuntimeError(f"Register {name} before the first step.")
        if name in self.shared or name in self.per_rank:
            raise ValueError(f"{name} is already registered.")
        thing = _Generator(thing) if isinstance(thing, seeding.GENERATORS) else unwrap(thing)
        if not hasattr(thing, "state_dict") or not hasattr(thing, "load_state_dict"):
            raise TypeError(f"Cannot register {name}: it needs state_dict and load_state_dict.")
        if isinstance(thing, DataLoader):
            per_rank = True
            thing.worker_init_fn = workers.IgnoreStopSignals(thing.worker_init_fn)
        (self.per_rank if per_rank else self.shared)[name] = thing
        refuse_old_fsdp(name, thing)
        now = _early_state(thing)
        self.factories |= own_factories(now, (name,))
        if self.mesh is None:
            self.mesh = mesh_of([*_tensors(now, name, self.factories), *parameters_of(thing)])
            if self.mesh is not None and origin.is_own:  # what came before it got whole tensors
                for other in self.shared.keys() - {name}:
                    _load_in_place(self.shared[other], self._restored(other, origin.shared[other]))

        saved = self._saved(name, origin)
        if origin.is_own:
            if name not in saved:
                raise SetupError(f"The checkpoint has nothing called {name}.")
            thing.load_state_dict(self._restored(name, saved[name]))
        elif origin.manifest or isinstance(thing, nn.Module):
            self._take_over(name, thing, saved, origin)

    def _restored(self, name: str, stored: Any) -> Any:
        thing, mesh = self.things[name], self.mesh if name in self.shared else None
        now = _early_state(thing)
        return restored(stored, thing, now, self.factories, mesh, self._group.device)

    def _saved(self, name: str, origin: Origin) -> dict[str, Any]:
        """Return the saved states in which to find `name`: the shared ones, or this rank's."""
        if name not in self.per_rank or not origin.per_rank:
            return origin.shared
        if len(origin.per_rank) != self._group.size:
            raise SetupError(
                f"{name} was saved on each of {len(origin.per_rank)} ranks, and needs as many."
            )
        return origin.per_rank[self._group.rank]

    def _take_over(self, name: str, thing: Stateful, saved: dict[str, Any], origin: Origin) -> None:
        """Load another run's state, but keep this run's optimizer settings and schedule."""
        if isinstance(thing, LRScheduler):
            if origin.manifest and not isinstance(thing, ReduceLROnPlateau):
                allow_scheduler_first(thing.optimizer)
                for _ in range(_steps_taken(untagged(saved.get(name, {})), origin.manifest.step)):
                    thing.step()
        elif name not in saved:
            if saved:
                self._warn(f"init_from has nothing called {name}, which starts afresh.")
        elif isinstance(thing, Optimizer):
            settings = [dict(group) for group in thing.param_groups]
            state = self._restored(name, saved[name])
            # torch puts each `step` on the device that the loaded settings call for.
            for group, ours in zip(state.get("param_groups", ()), settings, strict=False):
                group.update({key: ours[key] for key in ("fused", "capturable") if key in ours})
            thing.load_state_dict(state)
            for group, ours in zip(thing.param_groups, settings, strict=True):
                group.clear()
                group.update(ours)
        elif isinstance(thing, nn.Module):
            weights.take(thing, saved[name], self.factories, self._warn)
        else:
            thing.load_state_dict(self._restored(name, saved[name]))

    @property
    def is_restoring(self) -> bool:
        """Whether the script is still on its way to where the run's own checkpoint was saved."""
        return self._origin is not None and self._origin.is_own

    @property
    def saves_here(self) -> bool:
        """Whether this rank writes a part of each checkpoint."""
        return self._group.rank == 0 or self.mesh is not None

    @property
    def things(self) -> dict[str, Stateful]:
        return self.shared | self.per_rank

    def end_set_up(self) -> None:
        """Close the registry, and refuse now what could not be saved later."""
        origin = self._origin
        if origin is None or self._is_set_up:
            return
        self._is_set_up = True
        if not any(isinstance(thing, nn.Module) for thing in self.things.values()):
            self._warn("no model is registered, so checkpoints hold no weights. See `register`.")
        if origin.shared and not origin.shared.keys() & self.shared.keys():
            raise SetupError(
                f"Nothing was registered to take the saved {', '.join(origin.shared)}."
            )
        if self.mesh is not None:
            refuse_foreign_parameters(self.things)
            warn_of_unsharded_parameters(self.shared, self._warn)
        for name, thing in self.per_rank.items():
            if mesh_of(_tensors(_early_state(thing), name, self.factories)) is not None:
                raise SetupError(f"{name} is sharded, so register it without per_rank.")
        for name, thing in self.things.items():
            as_stored(_early_state(thing), (name,), self.factories)
            if batches_given(iterator_of(thing)) and origin.manifest is None:
                self._warn(
                    f"{name} gave a batch before steps(), so a resume will skip one and not be "
                    "exact. Draw from it only inside the steps."
                )

    def restore_again(self) -> list[str]:
        """Undo what a resumed script's set-up has changed since `register`, and return the names.

        The checkpoint already has the effect of that code, from the first attempt.
        """
        origin = self._origin
        if origin is None or not origin.is_own:
            return []
        undone = []
        for name, thing in self.things.items():
            saved = self._saved(name, origin)[name]
            if isinstance(thing, DataLoader):  # loading would cut it off from a running iterator
                continue
            if not same(as_stored(_early_state(thing), (name,), self.factories), saved):
                _load_in_place(thing, self._restored(name, saved))
                undone.append(name)
        if origin.gradients is not None:
            self.gradients.restore(self.things, origin.gradients)
        return [name for name in undone if not name.startswith("batches/")]

    def unrestored(self, names: Iterable[str]) -> Iterator[Finding]:
        """Name what these objects hold differently from the run's own checkpoint."""
        assert self._origin
        for name in names:
            now = as_stored(_early_state(self.things[name]), (name,), self.factories)
            yield from differences({name: now}, {name: self._saved(name, self._origin)[name]})

    def states_here(self) -> dict[str, Any]:
        """Return the states that this rank saves."""
        saved = self.things if self.saves_here else self.per_rank
        states = {name: _early_state(thing) for name, thing in saved.items()}
        for name in self.shared.keys() & states.keys() if self._group.rank else ():
            states[name] = _sharded_part(states[name])
        return states

    def release(self) -> None:
        """Free the loaded checkpoint. From here on, `restore_again` undoes nothing."""
        self._origin = None

    def watch_gradients(self) -> None:
        self.gradients.watch(self.things)

    def close(self) -> None:
        self.gradients.close()
        for thing in self.per_rank.values():
            end_workers(iterator_of(thing))


def _early_state(thing: Stateful) -> Any:
    """Return the object's state, or None if it has none before the first step."""
    if isinstance(thing, DataLoader):  # asking would start its workers
        return None
    try:
        return thing.state_dict()
    except Exception:  # as from a sharded optimizer; a real fault shows after the first step
        return None


def _tensors(state: Any, name: str, factories: Factories) -> list[torch.Tensor]:
    """List the tensors in a state. Unsavable state is refused later, since it may yet change."""
    found: list[torch.Tensor] = []
    with suppress(TypeError):
        Encoder(lambda tensor, _: found.append(tensor), factories).encode(state, (name,))
    return found


def _sharded_part(state: Any) -> Any:
    if isinstance(state, Mapping | list | tuple):
        items = state.items() if isinstance(state, Mapping) else enumerate(state)
        return {key: _sharded_part(item) for key, item in items}
    return state if is_sharded(state) else {}


def _load_in_place(thing: Stateful, state: Any) -> None:
    """Load a state. An optimizer keeps its groups, which the script may be holding by now."""
    if not isinstance(thing, Optimizer):
        thing.load_state_dict(state)
        return
    held = list(thing.param_groups)
    thing.load_state_dict(state)
    for group, loaded in zip(held, thing.param_groups, strict=True):
        group.update(loaded)
    thing.param_groups[:] = held


def _steps_taken(scheduler: dict[str, Any], otherwise: int) -> int:
    """Return how often a saved scheduler was stepped. A chain leaves the count to its members."""
    if "last_epoch" not in scheduler and (members := chained_schedulers(scheduler)):
        return _steps_taken(members[0], otherwise)
    return int(scheduler.get("last_epoch", otherwise))
