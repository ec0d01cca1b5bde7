"""What an adapter saves and restores: the framework's own checkpoint, and our part beside it.

Our part holds what the framework forgets: each rank's generators, its place in the data, all else
that has changed since set-up, and the order of DDP's buckets.

A resumed call sets up as the first attempt's did, and knows nothing of the checkpoint until then.
`restore_early` gives the hooks that begin an epoch the state that they expect. They have had their
effect on that state already, so `restore` undoes what they do.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from snaplaunch.adapters import fit_files, old_checkpoints
from snaplaunch.adapters.adapted_state import OURS, AdaptedState
from snaplaunch.adapters.buckets import Buckets
from snaplaunch.adapters.fit_checkpoints import ResumePoint, weights_digest
from snaplaunch.adapters.fit_files import State as State
from snaplaunch.adapters.new_options import options_of
from snaplaunch.adapters.rank import AdaptedRank
from snaplaunch.checkpoints.encoding import as_stored
from snaplaunch.checkpoints.manifest import SHARDED, SINGLE_FILE, Manifest
from snaplaunch.checkpoints.restoring import copy_of, restored
from snaplaunch.checkpoints.shards import is_sharded, local, mesh_of
from snaplaunch.checkpoints.store import is_finite
from snaplaunch.checkpoints.team import Team
from snaplaunch.ranks import schedulers
from snaplaunch.ranks.capture.baseline import Views
from snaplaunch.ranks.capture.changes import Capture
from snaplaunch.ranks.capture.entries import Changes
from snaplaunch.ranks.check import state as state_check
from snaplaunch.ranks.checkpointer import Snapshot, layout_at
from snaplaunch.ranks.ddp import is_fully_sharded
from snaplaunch.ranks.seeding import Generators, generators_restored
from snaplaunch.ranks.torch_private import uncompiled
from snaplaunch.ranks.tracer import Tracer
from snaplaunch.runs.checks import Finding

_LOADERS = "train_loaders"  # the root of the capture that a reload replaces


class FitState(AdaptedState):
    """The state provider for one call of a framework's training loop."""

    framework: str
    weights_key: str  # these three are keys of `shared_state`
    optimizers_key: str
    schedulers_key: str

    def __init__(self, rank: AdaptedRank) -> None:
        super().__init__(rank)
        self._reload: State | None = None  # the state from which the loaders were last made

    @abstractmethod
    def model(self) -> nn.Module: ...

    def models(self) -> dict[str, nn.Module]:
        return {"": self.model()}

    @abstractmethod
    def device(self) -> torch.device:
        """Return the device on which the model will train."""

    @abstractmethod
    def wrapped_model(self) -> nn.Module:
        """Return the model with the wrappers that the framework has put around it, such as DDP."""

    @abstractmethod
    def schedulers_state(self) -> Any:
        """Return what `shared_state` has under `schedulers_key`."""

    @abstractmethod
    def roots(self) -> tuple[dict[str, Any], Views]:
        """Return the capture's roots but the model, and what counts of the framework's objects."""

    @abstractmethod
    def train_loaders(self) -> Sequence[Any]: ...

    def other_data(self) -> Sequence[Any]:
        """Return the data sets under the roots that are in no DataLoader, and are no Dataset."""
        return ()

    @abstractmethod
    def shared_state(self) -> State:
        """Return the framework's checkpoint. Every rank calls this, and rank 0's is saved."""

    @abstractmethod
    def own_state(self) -> State:
        """Return, as plain data, the framework's state that differs between the ranks."""

    def waiting_gradients(self) -> State:
        """Return, by name, the gradients that a later step may still use."""
        return {}

    @abstractmethod
    def load_early(self, shared: State, own: State) -> None:
        """Restore the framework's counters, and let the script's hooks see the checkpoint."""

    @abstractmethod
    def load(self, shared: State, own: State) -> None:
        """Restore all of the framework's state but the weights."""

    @abstractmethod
    def load_weights(self, shared: State) -> None: ...

    def load_extra_state(self, shared: State) -> None:
        """Load what the capture cannot reach: that of `get_extra_state`, and packed weights."""
        model, saved = self.model(), shared.get(self.weights_key, {})
        packed = {name for name, weight in model.named_parameters() if not _is_plain(weight)}
        trained = {name for name in packed if model.get_parameter(name).requires_grad}
        rest = {
            name: saved[name] for name in saved if name in trained or name.endswith("_extra_state")
        }
        if rest:
            model.load_state_dict(fit_files.with_tensors(rest, self._unmapped), strict=False)

    @property
    def mesh(self) -> Any:
        """The device mesh of the model if it is sharded, or else None."""
        return mesh_of(self.model().state_dict().values())

    def take_weights(self, origin: ResumePoint) -> None:
        """Load only the weights of another run's checkpoint, and run none of its code."""
        key = self.weights_key
        state = fit_files.read_weights(origin.path, origin.manifest, key)
        if origin.manifest.format == SHARDED or self.mesh is not None:
            state[key] = restored(
                state[key], self.model(), self.model().state_dict(), {}, self.mesh
            )
        self.load_weights(state)

    def _own_from(self, part: Any) -> State:
        assert self.saved
        return (
            old_checkpoints.upgraded(self.saved, part) if self._is_old else super()._own_from(part)
        )

    @property
    def _is_old(self) -> bool:
        return self.origin is not None and self.origin.manifest.format == SINGLE_FILE

    @property
    def loads_schedulers(self) -> bool:
        """True for `init_from`, whose settings apply too. Otherwise the capture restores them."""
        is_captured = self.origin is None or self.origin.is_own
        return not (is_captured or (self.starts_a_fork and not self._is_old))

    def note_set_up(self) -> None:
        """Take the present state as the one that every attempt starts from."""
        model, self._mesh = self.model(), self.mesh
        self._first_schedulers = self.schedulers_state()
        self._first_options = options_of(self.optimizers())
        self._buckets = Buckets(model, self._ddp(), self.team.size, self._rank.caveat)
        # A parameter may hold infinities by design, as a mask does.
        self._finite = {name for name, weight in model.named_parameters() if _may_diverge(weight)}
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self._trained = set(map(id, trained))
        roots, views = self.roots()
        saved_apart = [(optimizer, is_no_state) for optimizer in self.optimizers()]
        capture = Capture({"model": model, **roots}, [*saved_apart, *views], trained)
        capture.baseline.add(self._loader_roots())
        self.resuming.note_set_up(capture, self.other_data(), is_whole=True)

    def _loader_roots(self) -> dict[str, Any]:
        loaders = [getattr(loader, "base_dataloader", loader) for loader in self.train_loaders()]
        return {_LOADERS: loaders}

    @contextmanager
    def reloading(self) -> Iterator[None]:
        """Wrap the making of new training loaders, which a resume does again from this state."""
        capture = self.resuming.capture
        capture.baseline.remove(_LOADERS)
        if self.saved and (reload := self.own.get("reload")):
            capture.restore(Changes.of_rank([reload["changes"]], 0))
            Generators(**reload["generators"]).restore()
        (changes,) = capture.save().on_cpu().gathered(Team())
        self._reload = {"changes": changes, "generators": Generators.now(with_gpu=True).as_dict()}
        yield
        capture.baseline.add(self._loader_roots())
        self.resuming.set_up.note(*self.other_data())

    def restore_early(self) -> None:
        assert self.saved
        shared = self.saved
        self._buckets.restore(shared[OURS]["arrivals"])
        for key in shared.keys() - {self.weights_key, self.optimizers_key, OURS}:
            shared[key] = fit_files.with_tensors(shared[key], self._unmapped)
        self._restore_changes()
        self.load_early(shared, self.own["framework"])

    def _unmapped(self, saved: Any) -> torch.Tensor:
        """Copy a tensor that the framework would keep, since its file will be pruned."""
        return copy_of(saved, None, self._mesh)

    def _restore_changes(self) -> tuple[list[Finding], Changes | None]:
        """Restore the weights, and all that the capture has found."""
        assert self.saved
        self._reshard()
        if self._is_old:
            self.load_weights(self.saved)
            old_checkpoints.restore(self.own, self.saved[OURS], self.model(), self.roots()[0])
            return [], None
        ours = self.saved[OURS]
        changes = Changes.of_rank(ours["changes"], self.team.rank)
        changes.sharded = list(map(self._unmapped, ours["sharded"]))
        return self.resuming.capture.restore(changes, ours["weights"]), changes

    def restore(self, open_epoch: Callable[[Sequence[State]], Iterator[Any]] | None) -> None:
        """Restore the checkpoint, and check the result unless the call had ended.

        `open_epoch` makes the framework's iterator, given the places of its loaders.
        """
        assert self.saved
        assert self.origin
        shared, own, loaders = self.saved, self.own, self.resuming.loaders
        findings, changes = self._restore_changes()
        if open_epoch:
            place = own.get("old_place") or self.resuming.restore_loaders(own["resuming"])
            if self.starts_a_fork and not place["sources"]:
                place = place | self._place_without_loaders()
            loaders.catch_up(open_epoch(place["sources"]), place["batches"])
            capture = self.resuming.capture
            if not changes or capture.differing(capture.restored):  # by a sampler or a stream
                self._restore_changes()
        self._load_the_rest(shared, own)
        if open_epoch and changes and self.origin.is_own:
            self._check(findings, changes)
        elif self.starts_a_fork:
            self._adjust_fork(findings)
        loaders.findings.clear()
        Generators(**own["generators"]).restore()
        self.saved, self.own = None, {}

    def _place_without_loaders(self) -> State:
        """Return where in its epoch a fork goes on, if no loader's place is saved: at the start."""
        return {}

    def _load_the_rest(self, shared: State, own: State) -> None:
        ours, parameters = shared[OURS], dict(self.model().named_parameters())
        optimizers, key = self.optimizers(), self.optimizers_key
        for optimizer, groups in zip(optimizers, ours["groups"], strict=False):
            _regroup(optimizer, groups, parameters)
        states = list(map(self._for_optimizer, self._optimizer_states(shared), optimizers))
        schedulers.put_back_functions(shared[self.schedulers_key], self._first_schedulers)
        held = [list(optimizer.param_groups) for optimizer in optimizers]
        self.load(
            shared | {key: states if isinstance(shared[key], list) else states[0]}, own["framework"]
        )
        for optimizer, groups in zip(optimizers, held, strict=True):  # the script may hold these
            for place, (group, loaded) in enumerate(
                zip(groups, optimizer.param_groups, strict=False)
            ):
                group.update(loaded)
                optimizer.param_groups[place] = group
        sharded = {name: self._unmapped(saved) for name, saved in ours.get("gradients", {}).items()}
        for name, gradient in (own["gradients"] | sharded).items():
            parameters[name].grad = gradient
        if ddp := self._ddp():
            ddp.require_forward_param_sync = own["syncs_buffers"]

    def _optimizer_states(self, shared: State) -> list[State]:
        saved = shared[self.optimizers_key]
        return saved if isinstance(saved, list) else [saved]

    def _for_optimizer(self, saved: State, optimizer: Optimizer) -> Any:
        assert self.origin
        if self.origin.manifest.format == SHARDED or self._mesh is not None:
            return restored(saved, optimizer, None, {}, self._mesh)
        # What goes to a GPU stays mapped until then, so that the ranks of a node share it.
        stays = self.device().type != "cpu"
        return fit_files.with_tensors(saved, lambda t: t if stays and t.ndim else t.clone())

    def _check(self, findings: list[Finding], changes: Changes) -> None:
        assert self.saved
        assert self.origin
        states = self._optimizer_states(self.saved)
        before = {"model": self.saved[OURS]["weights"], "optimizer": states}
        findings = [
            *findings,
            *self.resuming.capture.unfaithful(),
            *state_check.differences(self._own_tensors(), before),
        ]
        self.resuming.check(
            self.origin.manifest,
            layout_at(self.saved_step, self.team, self._mesh),
            self.own["resuming"],
            findings,
            len(changes.entries) + sum(1 for _ in state_check.leaves(states)),
            is_extended=self.origin.mark.end != self.mark.end,
        )

    def _own_tensors(self) -> State:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers()]
        return {"model": dict(self.model().named_parameters()), "optimizer": optimizers}

    def watch_first_step(self) -> None:
        self._buckets.watch(self.hooks)

    def reserve(self) -> list[torch.Tensor]:
        with generators_restored(with_gpu=True):  # the script's hooks may draw numbers
            shared = self._shared()
            as_stored(self._own_part(), (OURS,), {})
            self.resuming.loaders.save()
            self._changes(self._weights(shared))
            if not self._rank.is_first and self._mesh is None:
                return []
            return self._reserve(shared)

    def snapshot(self, manifest: Manifest) -> Snapshot | None:
        manifest, team = replace(manifest, fit=self.mark), self.team
        with generators_restored(with_gpu=True) as generators:
            shared = self._shared()
            if self._mesh is not None:
                self.resuming.capture.baseline.agree_on_shards(team)
            changes = self._changes(weights := self._weights(shared))
            own = self._own_part() | {
                "generators": generators.as_dict(),
                "resuming": self.resuming.save(with_loaders=not manifest.final),
                "reload": self._reload,
            }
            ours = self._our_part(weights, changes)
            ours["ranks"] = team.gather(self._snapshotter.copy(own, (OURS,), {}))
            has_copies = self._mesh is None and team.size > 1
            if has_copies and len(set(team.gather(weights_digest(self.model())))) > 1:
                self._rank.caveat(
                    "its ranks hold different weights, and only rank 0's are saved. A scheduler "
                    "may follow a metric that is not synced across them."
                )
            state = shared | {OURS: ours}
            finite = [weight for name, weight in weights.items() if name in self._finite]
            if self._mesh is not None:
                manifest = replace(manifest, mesh=list(self._mesh.shape))
                named = shared[self.weights_key]
                copy = fit_files.in_shards(
                    state, named, finite, self._snapshotter, manifest, not team.rank
                )
            elif self._rank.is_first:
                copy = fit_files.whole(state, finite, self._snapshotter, manifest)
            else:
                return None
        return self._after_metrics(copy)

    def trace(self, tracer: Tracer, step: int) -> None:
        self._reshard()
        entries = self.resuming.capture.entries()
        parts = (
            entry for part, entry in entries.items() if id(part.node.value) not in self._trained
        )
        tracer.note(step, self._own_tensors(), parts)

    def _reshard(self) -> None:
        """Put the shards back. A forward pass with no backward leaves whole weights in place."""
        for module in filter(is_fully_sharded, self.model().modules()):
            module.reshard()  # type: ignore[operator]

    def _shared(self) -> State:
        self._reshard()
        state, key = self.shared_state(), self.schedulers_key
        return state | {key: schedulers.without_functions(state.get(key), self._first_schedulers)}

    def _weights(self, shared: State) -> dict[str, nn.Parameter]:
        """Return the parameters that are trained, or that the framework saves in any case."""
        theirs = shared.get(self.weights_key, {})
        return {
            name: weight
            for name, weight in self.model().named_parameters()
            if _is_plain(weight) and (id(weight) in self._trained or name in theirs)
        }

    def _changes(self, weights: dict[str, nn.Parameter]) -> Changes:
        changes = self.resuming.capture.save(weights)
        self._warn_of(changes.lost)
        return changes

    def _own_part(self) -> State:
        ddp, gradients = self._ddp(), self.waiting_gradients().items()
        return {
            "framework": self.own_state(),
            "gradients": {name: value for name, value in gradients if not is_sharded(value)},
            "syncs_buffers": not ddp or ddp.require_forward_param_sync,
        }

    def _our_part(self, weights: dict[str, nn.Parameter], changes: Changes) -> State:
        names = {parameter: name for name, parameter in self.model().named_parameters()}
        gradients = self.waiting_gradients().items()
        return {
            "step": self._rank.step,
            "options": self._options(),
            "weights": {name: weight.detach() for name, weight in weights.items()},
            "changes": changes.gathered(self.team),
            "sharded": changes.sharded,
            "gradients": {name: value for name, value in gradients if is_sharded(value)},
            "arrivals": list(self._buckets.arrivals),
            "groups": [
                [list(map(names.get, group["params"])) for group in optimizer.param_groups]
                for optimizer in self.optimizers()
            ],
        }

    def _ddp(self) -> DistributedDataParallel | None:
        model = uncompiled(self.wrapped_model())
        return model if isinstance(model, DistributedDataParallel) else None


def by_class(things: Sequence[Any]) -> dict[str, Any]:
    """Name callbacks by their classes, since one attempt may have some that another lacks."""
    named: dict[str, Any] = {}
    for thing in things:
        name = type(thing).__name__
        while name in named:
            name += "'"
        named[name] = thing
    return named


def is_no_state(name: str) -> bool:
    return name not in ("state", "param_groups")


def _is_plain(weight: nn.Parameter) -> bool:
    """False for lazy, quantized and offloaded weights."""
    return (type(weight) is nn.Parameter or is_sharded(weight)) and not weight.is_meta


def _may_diverge(weight: nn.Parameter) -> bool:
    if nn.parameter.is_lazy(weight):
        return True
    return _is_plain(weight) and weight.element_size() > 1 and is_finite(local(weight).detach())


def _regroup(optimizer: Optimizer, groups: list[list[Any]], parameters: State) -> None:
    """Give an optimizer the groups that it had, since a script may change them as it trains."""
    if not all(name in parameters for names in groups for name in names):
        return
    wanted = [[parameters[name] for name in names] for names in groups]
    if len(wanted) != len(optimizer.param_groups):
        optimizer.param_groups[:] = [{**optimizer.defaults, "params": []} for _ in wanted]
    for group, members in zip(optimizer.param_groups, wanted, strict=True):
        group["params"] = members
