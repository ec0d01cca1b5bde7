"""What an adapter saves and restores: the framework's own checkpoint, and our part beside it.

Our part is plain data. It holds what the framework forgets: each rank's generators, attributes and
place in the data, and the order of DDP's buckets.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from snaplaunch.adapters import old_checkpoints
from snaplaunch.adapters.fit_checkpoints import ResumePoint, weights_digest
from snaplaunch.adapters.rank import AdaptedRank
from snaplaunch.checkpoints import pickled, untrusted
from snaplaunch.checkpoints.encoding import as_stored
from snaplaunch.checkpoints.manifest import ADAPTED, STATE_FILE, FitMark, Manifest
from snaplaunch.checkpoints.restoring import restored
from snaplaunch.checkpoints.snapshot import Snapshotter
from snaplaunch.checkpoints.store import in_one_file, is_finite
from snaplaunch.checkpoints.team import Team
from snaplaunch.ranks import schedulers
from snaplaunch.ranks.attributes import Attributes
from snaplaunch.ranks.checkpointer import Snapshot
from snaplaunch.ranks.ddp import warm_up_buckets
from snaplaunch.ranks.loaders import Loaders, Position
from snaplaunch.ranks.seeding import Generators, generators_restored
from snaplaunch.ranks.torch_private import uncompiled
from snaplaunch.ranks.tracer import Tracer

State = dict[str, Any]

_OURS = "snaplaunch"  # the key in state.pt beside the framework's own


class FitState(ABC):
    """The state provider for one call of a framework's training loop."""

    framework: str
    mark: FitMark  # which call this is; `Fit` sets it before the first step
    weights_key: str  # these three are keys of `shared_state`
    optimizers_key: str
    schedulers_key: str
    spared: Sequence[str] = ()
    """Attributes of the framework's own that must not be restored."""

    def __init__(self, rank: AdaptedRank) -> None:
        self._rank, self._team = rank, Team()
        self.loaders = Loaders(rank.settings.is_fast, rank.caveat)
        self.saved: State | None = None  # the checkpoint, from `open` until `begin`
        self._own: State = {}  # this rank's part of that
        self._snapshotter = Snapshotter()
        self._arrivals: dict[str, None] = {}  # parameters, in the order of their first gradients
        self.hooks = ExitStack()  # the gradient hooks that record that order

    @abstractmethod
    def model(self) -> nn.Module: ...

    @abstractmethod
    def device(self) -> torch.device:
        """Return the device on which the model will train."""

    @abstractmethod
    def wrapped_model(self) -> nn.Module:
        """Return the model with the wrappers that the framework has put around it, such as DDP."""

    @abstractmethod
    def optimizers(self) -> list[Optimizer]: ...

    @abstractmethod
    def schedulers_state(self) -> Any:
        """Return what `shared_state` has under `schedulers_key`."""

    @abstractmethod
    def helpers(self) -> dict[str, object]:
        """Return the callbacks and other objects whose changed attributes are to be saved."""

    @abstractmethod
    def shared_state(self) -> State:
        """Return the framework's checkpoint. Every rank calls this, and rank 0's is saved."""

    @abstractmethod
    def own_state(self) -> State:
        """Return, as plain data, the framework's state that differs between the ranks."""

    @abstractmethod
    def load(self, shared: State, own: State, *, had_ended: bool) -> None: ...

    @abstractmethod
    def load_weights(self, shared: State) -> None: ...

    def take_weights(self, origin: ResumePoint) -> None:
        """Load only the weights of another run's checkpoint, and run none of its code."""
        self.load_weights(untrusted.read(origin.path / STATE_FILE))

    def open(self, origin: ResumePoint, team: Team) -> None:
        """Read the checkpoint that `begin` will restore."""
        state = pickled.read(origin.path / STATE_FILE)
        ours = state.pop(_OURS)
        parts = ours.pop("ranks")
        if len(parts) != team.size:
            self._rank.caveat(f"it went from {len(parts)} ranks to {team.size}.")
        part = parts[team.rank % len(parts)]
        if origin.manifest.format < ADAPTED:
            old_checkpoints.upgrade_shared(state)
            self._own = old_checkpoints.own_part(part)
        else:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            self._own = restored(part, None, None, {}, None, device)
        if team.rank >= len(parts):  # a new rank keeps the random numbers that it has
            self._own["generators"] = Generators.now(with_gpu=True).as_dict()
        position = self._own["position"]
        self.loaders.wanted = position and Position.from_dict(position)
        self.saved = {key: self._unmapped(key, value) for key, value in state.items()}
        self.saved[_OURS] = ours

    def _unmapped(self, key: str, value: Any) -> Any:
        """Copy the tensors that the framework would keep, since their file will be pruned.

        The others stay mapped, so that the ranks of a node share them: it copies the weights into
        the model, and an optimizer's state to the GPU.
        """
        is_on_gpu = self.device().type != "cpu"
        stays_mapped = key == self.weights_key or (key == self.optimizers_key and is_on_gpu)
        parts = pickled.Pickled(value)
        return parts.rebuilt(
            {
                number: tensor if stays_mapped and tensor.ndim else tensor.clone()
                for number, tensor in parts.tensors.items()
            }
        )

    @property
    def saved_step(self) -> int:
        assert self.saved
        return int(self.saved[_OURS]["step"])

    def begin(self, team: Team, batches: Iterator[Any]) -> None:
        """Note the state that set-up has built, and then restore the checkpoint if one is open.

        `batches` is the framework's iterator over the epoch.
        """
        self._note_set_up(team)
        if self.saved:
            self.loaders.catch_up(batches)
            self._restore(had_ended=False)
        self._watch_gradients()
        # A parameter may hold infinities by design, as a mask does.
        self._finite = [
            name
            for name, parameter in self.model().named_parameters()
            if nn.parameter.is_lazy(parameter) or _is_finite_here(parameter)
        ]

    def restore_end(self, team: Team) -> None:
        """Restore the open checkpoint, which is of the call's end, in place of `begin`."""
        self._note_set_up(team)
        self._restore(had_ended=True)

    def _note_set_up(self, team: Team) -> None:
        self._team = team
        modules = {f"model.{name}": module for name, module in self.model().named_modules()}
        self._attributes = Attributes(modules | self.helpers(), self.spared)
        self._first_schedulers = self.schedulers_state()

    def _restore(self, had_ended: bool) -> None:
        assert self.saved
        shared, own, self.saved, self._own = self.saved, self._own, None, {}
        ours, parameters = shared[_OURS], dict(self.model().named_parameters())
        if not had_ended and (ddp := self._order_sensitive_ddp()) and ours["arrivals"]:
            self._arrivals = dict.fromkeys(ours["arrivals"])
            warm_up_buckets(ddp, [parameters[name] for name in self._arrivals])
        for optimizer, groups in zip(self.optimizers(), ours["groups"], strict=False):
            _regroup(optimizer, groups, parameters)
        schedulers.put_back_functions(shared[self.schedulers_key], self._first_schedulers)
        self.load(shared, own["framework"], had_ended=had_ended)
        self._attributes.restore(own["attributes"])
        for name, parameter in parameters.items():
            parameter.requires_grad_(name not in ours["frozen"])
        if ddp := self._ddp():
            ddp.require_forward_param_sync = own["syncs_buffers"]
        Generators(**own["generators"]).restore()

    def reserve(self) -> list[torch.Tensor]:
        with generators_restored(with_gpu=True):  # the script's hooks may draw numbers
            shared = self._shared()
            as_stored(self._own_part(final=False), (_OURS,), {})
            if not self._rank.is_first:
                return []
            with _naming_what_fails_to_pickle(shared):
                parts = pickled.Pickled(shared)
                parts.rebuilt(parts.tensors)
            return list(self._snapshotter.reserve(parts.tensors, (), True))

    def snapshot(self, manifest: Manifest) -> Snapshot | None:
        with generators_restored(with_gpu=True) as generators:
            shared = self._shared()
            own = self._own_part(manifest.final) | {"generators": generators.as_dict()}
            parts = self._team.gather(self._snapshotter.copy(own, (_OURS,), {}))
            if len(set(self._team.gather(weights_digest(self.model())))) > 1:
                self._rank.caveat(
                    "its ranks hold different weights, and only rank 0's are saved. A scheduler "
                    "may follow a metric that is not synced across them."
                )
            if not self._rank.is_first:
                return None
            state = self._copied(shared) | {_OURS: self._our_part(parts)}
        weights = map(state.get(self.weights_key, {}).get, self._finite)
        return Snapshot(
            partial(self._write, state),
            replace(manifest, fit=self.mark, format=ADAPTED),
            [tensor for tensor in weights if type(tensor) is torch.Tensor and not tensor.is_meta],
        )

    def _copied(self, shared: State) -> State:
        with _naming_what_fails_to_pickle(shared):
            parts = pickled.Pickled(shared)
        state: State = parts.rebuilt(self._snapshotter.copy(parts.tensors, (), {}))
        return state

    def _write(self, state: State, team: Team, folder: Path, manifest: Manifest) -> Manifest:
        self._rank.wait_for_metrics()
        return in_one_file(state, team, folder, manifest)

    def trace(self, tracer: Tracer, step: int) -> bool:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers()]
        state = {"model": self.model().state_dict(), "optimizer": optimizers}
        return tracer.note(step, state, self.loaders.parts.values())

    def _shared(self) -> State:
        state, key = self.shared_state(), self.schedulers_key
        return state | {key: schedulers.without_functions(state.get(key), self._first_schedulers)}

    def _own_part(self, final: bool) -> State:
        ddp = self._ddp()
        return {
            "framework": self.own_state(),
            "attributes": self._attributes.changed(),
            "position": None if final else self.loaders.position().as_dict(),
            "syncs_buffers": not ddp or ddp.require_forward_param_sync,
        }

    def _our_part(self, parts: Sequence[object]) -> State:
        names = {parameter: name for name, parameter in self.model().named_parameters()}
        return {
            "step": self._rank.step,
            "ranks": parts,
            "arrivals": list(self._arrivals),
            "frozen": {name for parameter, name in names.items() if not parameter.requires_grad},
            "groups": [
                [list(map(names.get, group["params"])) for group in optimizer.param_groups]
                for optimizer in self.optimizers()
            ],
        }

    def _ddp(self) -> DistributedDataParallel | None:
        model = uncompiled(self.wrapped_model())
        return model if isinstance(model, DistributedDataParallel) else None

    def _order_sensitive_ddp(self) -> DistributedDataParallel | None:
        """Return DDP if the order of its buckets decides the rounding, as above two ranks."""
        ddp = self._ddp()
        if ddp is None or self._team.size < 3 or ddp.find_unused_parameters:
            return None
        if ddp.static_graph:
            self._rank.caveat(
                "with static_graph, DDP rounds the first step of a resume differently."
            )
            return None
        return ddp

    def _watch_gradients(self) -> None:
        """Note the order in which gradients arrive in the first step, by which DDP groups them."""
        if self._arrivals or not self._order_sensitive_ddp():
            return
        for name, parameter in self.model().named_parameters():

            def arrived(_: torch.Tensor, name: str = name) -> None:
                self._arrivals[name] = self._arrivals.pop(name, None)

            if parameter.requires_grad:
                self.hooks.enter_context(parameter.register_post_accumulate_grad_hook(arrived))


def _is_finite_here(parameter: nn.Parameter) -> bool:
    """False too for quantized and offloaded weights, whose numbers cannot be added up."""
    is_plain = type(parameter) is nn.Parameter and not parameter.is_meta
    return is_plain and parameter.element_size() > 1 and is_finite(parameter.detach())


@contextmanager
def _naming_what_fails_to_pickle(shared: State) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TypeError(
            f"Cannot checkpoint {pickled.unpicklable(shared) or error}. Leave it out of the "
            "trainer's state, or launch with script_adapter=null to train without our checkpoints."
        ) from error


def _regroup(optimizer: Optimizer, groups: list[list[Any]], parameters: State) -> None:
    """Give an optimizer the groups that it had, since a script may add some as it trains."""
    is_known = all(name in parameters for names in groups for name in names)
    if is_known and len(groups) != len(optimizer.param_groups):
        optimizer.param_groups[:] = [
            {**optimizer.defaults, "params": [parameters[name] for name in names]}
            for names in groups
        ]
