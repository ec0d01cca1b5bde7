"""What is saved of a hand-written loop: all that has changed since it was entered.

The capture's roots are the project's modules and one dict, the scope. Before each use that is
filled with what only frames hold: their variables, and each open loop's iterator and item.
"""

import itertools
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path, PurePath
from types import GeneratorType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from snaplaunch.adapters import fit_checkpoints, fit_files
from snaplaunch.adapters.adapted_state import OURS, AdaptedState
from snaplaunch.adapters.buckets import Buckets
from snaplaunch.adapters.loops import variables
from snaplaunch.adapters.loops.files import Files
from snaplaunch.adapters.loops.following import Loop
from snaplaunch.adapters.loops.iterators import RANGE_ITERATOR, Iterators, Scope, rest_of
from snaplaunch.adapters.new_options import options_of
from snaplaunch.adapters.rank import AdaptedRank
from snaplaunch.checkpoints.manifest import HAND_WRITTEN, FitMark, Manifest
from snaplaunch.checkpoints.models import unwrapped
from snaplaunch.checkpoints.shards import is_sharded
from snaplaunch.checkpoints.store import is_finite
from snaplaunch.common.paths import with_paths_moved
from snaplaunch.ranks.capture import objects
from snaplaunch.ranks.capture.baseline import VALUES, Views
from snaplaunch.ranks.capture.changes import Capture, module_roots
from snaplaunch.ranks.capture.entries import Changes
from snaplaunch.ranks.capture.objects import Kind
from snaplaunch.ranks.capture.values import fill, has_plain_values
from snaplaunch.ranks.check.set_up import SetUp
from snaplaunch.ranks.checkpointer import Snapshot, layout_at
from snaplaunch.ranks.loading.passes import Feed, Pass
from snaplaunch.ranks.seeding import Generators, generators_restored
from snaplaunch.ranks.tracer import Tracer
from snaplaunch.runs.checks import Finding, Result
from snaplaunch.runs.failures import CANNOT_FORK, SetupError

_OF_A_LOADER = ("base_dataloader", "iteration", "end_of_dataloader", "remainder")
_WRAPPERS = {  # classes that the capture takes for handles, and the state that they hold
    "DistributedDataParallel": ("_modules", "training", "require_forward_param_sync"),
    "Accelerator": ("step", "scaler", "gradient_state", "_models", "_optimizers", "_schedulers"),
    "GradientState": ("sync_gradients",),
    "AcceleratedScheduler": ("scheduler",),
    "DataLoaderShard": _OF_A_LOADER,
    "DataLoaderDispatcher": _OF_A_LOADER,
    "Strategy": ("_precision",),  # these two are Fabric's
    "Precision": ("scaler",),
    "tqdm": ("n",),
}
_SHARDING = re.compile("FSDPModule|FullyShardedDataParallel|DeepSpeed(Engine|Strategy)")
_GRADIENTS, _RESULT = "the gradients", "the loop's result"
_SHORTEST_NAME = 4  # characters
_ITEMS_A_STEP = 1000  # that a generator may have given, on average


def cannot(reason: str) -> SetupError:
    return SetupError(f"script_adapter=loop cannot save this script: {reason}.")


def cannot_fork(reason: str) -> SetupError:
    return SetupError(f"{CANNOT_FORK}: {reason}.")


class LoopState(AdaptedState):
    def __init__(
        self, rank: AdaptedRank, files: Files, outermost: Loop, optimizers: Iterable[Optimizer]
    ) -> None:
        """Take the present state as the one that every attempt starts from."""
        super().__init__(rank)
        self.files, self.outermost, self._optimizers = files, outermost, optimizers
        self.loops: list[Loop] = []  # the open ones, from the outermost on
        self.has_ended = False
        self._scope: Scope = {}
        self._read_frames()
        self._iterators = Iterators(self._roots())
        roots = {"": self._scope, "passes": self._iterators.passes}
        self._capture = Capture(roots, _of_globals(outermost), wrappers=_WRAPPERS)
        tensors = self._capture.baseline.instances_of(torch.Tensor)
        self.weights = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        if self.weights:
            self._note_set_up()

    def _note_set_up(self) -> None:
        nodes = self._capture.baseline.nodes
        self._of_models = {
            unwrapped(f"{name}.{key}"): nodes[id(tensor)]
            for name, model in self.models().items()
            for key, tensor in (*model.named_parameters(), *model.named_buffers())
            if id(tensor) in nodes
        }
        self._unfit, self._first_options = "", options_of(self.optimizers())
        self._take_first_weights()
        self._set_up = SetUp(self._capture.baseline)
        self._set_up.note()
        plain = filter(has_plain_values, self.weights)
        self._finite = [w for w in plain if not is_sharded(w) and is_finite(w.detach())]
        self._buckets = [
            (Buckets(ddp.module, ddp, self._rank.spec.ranks, self._rank.caveat), ExitStack())
            for ddp in self._capture.baseline.instances_of(DistributedDataParallel)
        ]
        for buckets, hooks in self._buckets:
            buckets.watch(hooks)
        self._lost = list(self._out_of_reach())
        self._written, self._names = "", dict[str, str]()
        Pass.on_batch = self._keep_example

    def _out_of_reach(self) -> Iterator[Finding]:
        """Name the environments in C or in other processes. Few steps would show their loss."""
        for node in self._capture.baseline.nodes.values():
            cls = type(node.value)
            is_in_c = node.kind == Kind.HOLDER and objects.is_of_an_extension(cls)
            if issubclass(cls, Connection) or (is_in_c and not hasattr(cls, "__members__")):
                owners = (type(owner.value) for owner in node.line())
                if any(hasattr(owner, "step") and hasattr(owner, "reset") for owner in owners):
                    where = "in C" if is_in_c else "in another process"
                    yield Finding(Result.DIFFERS, f"{node.name} cannot be saved (it is {where})")

    def _take_first_weights(self) -> None:
        """Load the tensors of `init_from` into those of the same names, in the first training."""
        mark = FitMark(HAND_WRITTEN, self._rank.fits + 1, "", "", "")
        given, rank = fit_checkpoints.given(self._rank.run, mark), self._rank
        goes_on = rank.forked and not rank.settings.init_weights_only
        self.forked = given if goes_on else None  # the checkpoint that this training continues
        if given:
            saved = fit_files.read_weights(given.path, given.manifest, "model")["model"]
            for name, tensor in saved.items():
                if name in self._of_models and self._of_models[name].value.shape == tensor.shape:
                    fill(self._of_models[name].value, tensor)
                else:  # which matters only if this loop trains
                    self._unfit = (
                        f"init_from has {name}, {list(tensor.shape)}, and the script has not."
                    )

    def _keep_example(self, feed: Feed, number: int, batch: Any) -> None:
        feed.example = [batch.copy() if type(batch) in (list, dict) else batch]
        feed.longest = max(feed.longest, number)
        if not self._lost and threading.current_thread() is not threading.main_thread():
            self._lost = [Finding(Result.DIFFERS, "a thread of its own takes its loader's batches")]

    def join(self) -> None:
        """Call this once `resuming` exists."""
        self.resuming.capture, self.resuming.set_up = self._capture, self._set_up
        if self._unfit:
            raise SetupError(self._unfit)
        nodes = self._capture.baseline.nodes.values()
        classes = {cls.__name__ for node in nodes for cls in type(node.value).__mro__}
        if any(map(_SHARDING.fullmatch, classes)) or any(map(is_sharded, self.weights)):
            raise cannot("its model is sharded, as by FSDP or DeepSpeed")

    def close(self) -> None:
        Pass.on_batch = None
        for _, hooks in self._buckets:
            hooks.close()
        vars(self).update(_capture=None, _set_up=None, _scope={}, resuming=None)

    def watch_first_step(self) -> None:
        """The buckets are watched from the start, as a first step comes before the ranks join."""

    def _read_frames(self) -> None:
        """Fill the scope anew. Keys that it had keep their order, so that each is a part."""
        loops = self.loops or [self.outermost]
        frames = variables.functions_above(loops[-1].frame)
        scratch = {loop.frame: loop.scratch.split() for loop in loops}
        found = {
            f"{owner}.{name}": value
            for owner, frame in frames.items()
            for name, value in variables.read(frame).items()
            if name not in scratch.get(frame, ())
        }
        for depth, loop in enumerate(self.loops):
            found |= dict(zip(_keys(depth, loop), (loop.iterator, loop.item), strict=True))
        self._first_keys: list[str] = vars(self).get("_first_keys", list(found))
        self._scope.clear()
        self._scope.update({key: found[key] for key in self._first_keys if key in found} | found)

    def _roots(self) -> Scope:
        """Return where to look for generators, the loops' own iterators first."""
        found = {
            f"{name.split()[-1]}.{key}".removeprefix("__main__."): value
            for name, module in module_roots().items()
            for key, value in objects.attributes_of(module).items()
        }
        iterators = {_keys(depth, loop)[0]: loop.iterator for depth, loop in enumerate(self.loops)}
        return iterators | dict(sorted((found | self._scope).items(), key=lambda pair: pair[0]))

    def _read(self) -> Scope:
        """Bring the scope up to date, and return the places of the generators."""
        self._read_frames()
        of_generators, named, places = self._iterators.read(self._roots())
        self._scope |= of_generators
        self._capture.named = named
        return places

    def _changes(self) -> tuple[Changes, Scope, list[Finding]]:
        places, scope = self._read(), self._scope
        self._keep_file_names()
        scope |= self._iterators.read_loaders(self._capture.named, with_examples=bool(places))
        scope[_GRADIENTS] = [(w, w.grad) for w in self._trained() if w.grad is not None]
        scope[_RESULT], self._unchanged_names = self.outermost.result, self._names_of_files()
        try:
            changes = self._capture.save()
            lost = [*self._lost, *changes.lost, *self._unsavable(places)]
        finally:
            self._forget()
        changes.index["lost"] = [(found.result.value, found.text) for found in lost]
        return changes, {k: v for k, v in places.items() if not isinstance(v, Exception)}, lost

    def _keep_file_names(self) -> None:
        """Save what set-up has put into the names of training's files, as a time or a random word.

        So a resumed script goes on with the same files, though its set-up has chosen new names.
        """
        written = "\n".join(self.files.journal.paths())
        if written != self._written:
            self._written = written
            for part, value in list(self._capture.baseline.plain_parts()):
                if len(text := _as_in_a_path(value)) >= _SHORTEST_NAME and text in written:
                    self._capture.baseline.keep(part)
                    self._names.setdefault(part.name, text)

    def _names_of_files(self) -> dict[str, str]:
        """Return the values that are saved only for being in those names, by their own names."""
        baseline = self._capture.baseline
        parts = (part for part, _ in baseline.plain_parts() if part[1:] in part.node.kept)
        now = {part.name: _as_in_a_path(baseline.value_of(part)) for part in parts}
        return {name: text for name, text in self._names.items() if now.get(name) == text}

    def _fork_moves(self) -> dict[str, str]:
        """Map the old run's folders to a fork's, which writes where its own set-up has chosen."""
        run, old = self._rank.run, self.own["names"]
        parts = self._capture.baseline.plain_parts()
        new = {old[part.name]: _as_in_a_path(value) for part, value in parts if part.name in old}
        paths = {before: now for before, now in new.items() if before != now and "/" in before}
        return {str(self._rank.forked): str(run.path), **paths}

    def _renamed(self) -> dict[str, str]:
        """Return, by this attempt's names, the restored ones that differ from them."""
        baseline = self._capture.baseline
        kept = (
            (value, part) for part, value in baseline.plain_parts() if part[1:] in part.node.kept
        )
        pairs = ((_as_in_a_path(own), _as_in_a_path(baseline.value_of(part))) for own, part in kept)
        return {own: old for own, old in pairs if own != old and len(own) >= _SHORTEST_NAME}

    def _forget(self) -> None:
        """Hold nothing that the script may drop."""
        self._scope.clear()
        self._capture.named = {}

    def _trained(self) -> Iterator[torch.Tensor]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        weights = (*self.weights, *(weight for group in groups for weight in group["params"]))
        return (w for w in {id(w): w for w in weights}.values() if has_plain_values(w))

    def _unsavable(self, places: Scope) -> Iterator[Finding]:
        for name, place in places.items():
            if isinstance(place, Exception):
                yield Finding(Result.DIFFERS, f"{name} cannot be saved ({place})")
        for loop in self.loops:
            is_handle = objects.kind_of(loop.iterator) == Kind.HANDLE
            if is_handle and not isinstance(loop.iterator, Pass | GeneratorType):
                name = f"the iterator of the loop at {loop.line}, a {type(loop.iterator).__name__},"
                yield Finding(Result.DIFFERS, f"{name} cannot be saved")
        for name, value in self._roots().items():
            is_wrapper = issubclass(type(value), DistributedDataParallel)
            if is_wrapper and id(value.module) not in self._capture.baseline.nodes:
                yield Finding(Result.DIFFERS, f"{name} cannot be saved (DDP made inside the loop)")

    def _models(self) -> dict[str, torch.Tensor]:
        """Return the parameters and buffers for other programs, but not a large frozen part."""
        plain = {
            name: node for name, node in self._of_models.items() if has_plain_values(node.value)
        }
        changed = {name for name, node in plain.items() if (VALUES, None) in node.kept}
        for model in self.models():
            own = {name: plain[name].value.nbytes for name in plain if name.startswith(f"{model}.")}
            if 2 * sum(own[name] for name in own.keys() & changed) > sum(own.values()):
                changed.update(own)
        return {name: node.value.detach() for name, node in plain.items() if name in changed}

    def optimizers(self) -> list[Optimizer]:
        nodes = self._capture.baseline.nodes
        own = (optimizer for optimizer in self._optimizers if id(optimizer) in nodes)
        return sorted(own, key=lambda optimizer: nodes[id(optimizer)].name)

    def models(self) -> dict[str, nn.Module]:
        modules = self._capture.baseline.nodes_of(nn.Module)
        inner = {id(child) for node in modules for child in node.value.children()}
        tops = [node for node in modules if id(node.value) not in inner]
        return {
            unwrapped(node.name): node.value
            for node in tops
            if next(node.value.parameters(), None) is not None
        }

    def reserve(self) -> list[torch.Tensor]:
        with generators_restored(with_gpu=True):
            changes, _, lost = self._changes()
        self._refuse_or_warn(lost)
        return (
            self._reserve({"tensors": [t.detach() for t in changes.tensors]})
            if self._rank.is_first
            else []
        )

    def _refuse_or_warn(self, lost: list[Finding]) -> None:
        """Refuse only at the first step. A run that has come further may end without a resume."""
        fatal = [found.text for found in lost if found.result == Result.DIFFERS]
        if fatal and self._rank.step == self.mark.offset + 1 and self.resuming.checker.stops:
            raise cannot(fatal[0])
        self._warn_of(lost)

    def snapshot(self, manifest: Manifest) -> Snapshot | None:
        with generators_restored(with_gpu=True) as generators:
            changes, places, lost = self._changes()
        self._refuse_or_warn(lost)
        for buckets, hooks in self._buckets:
            if buckets.arrivals:
                hooks.close()
        own = {
            "generators": generators.as_dict(),
            "resuming": self.resuming.save(with_loaders=False),
            "route": [(loop.site, loop.trail, loop.steps) for loop in self.loops],
            "has_run_out": self.outermost.has_run_out,
            "turns": self.outermost.turns,
            "names": self._unchanged_names,
            "places": places,
            "files": self.files.journal.existing(),
        }
        ours = {
            "step": self._rank.step,
            "options": self._options(),
            "changes": changes.gathered(self.team),
            "arrivals": [list(buckets.arrivals) for buckets, _ in self._buckets],
            "ranks": self.team.gather(self._snapshotter.copy(own, (OURS,), {})),
        }
        self.files.note_checkpoint(manifest.step, is_start=manifest.final)
        if not self._rank.is_first:
            return None
        state, manifest = {OURS: ours, "model": self._models()}, replace(manifest, fit=self.mark)
        return self._after_metrics(
            fit_files.whole(state, self._finite, self._snapshotter, manifest)
        )

    def trace(self, tracer: Tracer, step: int) -> None:
        self._read()
        parts, value_of = self._capture.entries().items(), self._capture.baseline.value_of
        models = [entry for part, entry in parts if issubclass(type(value_of(part)), nn.Module)]
        tensors = {name: node.value for name, node in self._of_models.items()}
        tracer.note(
            step, {"weights": tensors | {str(n): w for n, w in enumerate(self.weights)}}, models
        )
        self._forget()

    def open(self, origin: fit_checkpoints.ResumePoint) -> None:
        super().open(origin)
        assert self.saved
        for (buckets, hooks), order in zip(
            self._buckets, self.saved[OURS]["arrivals"], strict=False
        ):
            if order:
                hooks.close()
                buckets.restore(order)

    def _restore_objects(self) -> tuple[list[Finding], Changes]:
        assert self.saved
        changes = Changes.of_rank(self.saved[OURS]["changes"], self.team.rank)
        outermost, own = self.outermost, self.outermost.iterator
        self._read()
        self._capture.named = _Counterparts(self._capture.named)
        if self.starts_a_fork:
            self._capture.moves, self._capture.spared = self._fork_moves(), self.own["names"]
        else:
            self._names |= self.own["names"]
        findings, scope = self._capture.restore(changes), self._scope
        for owner, frame in variables.functions_above(self.loops[-1].frame).items():
            variables.restore(owner, frame, scope)
        for depth, loop in enumerate(self.loops):
            iterator, item = _keys(depth, loop)
            loop.iterator, loop.item = scope.get(iterator, loop.iterator), scope.get(item)
        if isinstance(own, RANGE_ITERATOR) and isinstance(outermost.iterator, RANGE_ITERATOR):
            rest = rest_of(outermost.iterator)  # new arguments may have moved its end
            outermost.iterator = iter(range(rest.start, rest_of(own).stop, rest.step))
        return findings, changes

    def restore_on_the_way(self) -> None:
        """Give the code that leads to an inner loop the state that it expects, or nearly."""
        self._restore_objects()
        self._iterators.move_passes_lazily(self._scope)
        self._forget()

    def restore(self) -> None:
        """Restore the checkpoint, and check the result unless the loop had ended."""
        assert self.saved
        assert self.origin
        findings, places, scope = [], self.own["places"], self._scope
        outermost, fresh = self.outermost, self.outermost.iterator
        if places:
            self._restore_objects()
            most = _ITEMS_A_STEP * (self.saved_step + 100)
            findings = self._iterators.wind(self._roots(), scope, places, most)
        of_objects, changes = self._restore_objects()
        findings += [*of_objects, *self._capture.unfaithful()]
        findings += self._iterators.write(self._capture.named, scope, places)
        findings += self._iterators.move_passes(scope)
        for weight in self._trained():
            weight.grad = None
        for weight, gradient in scope.get(_GRADIENTS, ()):
            weight.grad = gradient
        outermost.result, outermost.turns = scope.get(_RESULT, []), self.own["turns"]
        if self.own["has_run_out"] and not self.origin.is_own and fresh is not None:
            outermost.iterator = fresh  # which may go further than the one that had run out
            deque(itertools.islice(fresh, outermost.turns), maxlen=0)
        if self.origin.is_own:
            self.files.expect(self.own["files"], self._renamed())
        self._forget()
        saved, now = self.origin.manifest, layout_at(self.saved_step, self.team)
        if not self.origin.is_own:
            forked, moves = Path(str(self._rank.forked)), self._capture.moves
            targets = {
                name: with_paths_moved(str(forked / name), moves) for name in self.own["files"]
            }
            self.files.take_over(targets, forked, self.saved_step, self.mark.offset)
            self._adjust_fork(of_objects)
        elif not saved.final or any(
            self.team.gather(any(f.result == Result.DIFFERS for f in findings))
        ):
            is_extended = self.origin.mark.end != self.mark.end
            part, count = self.own["resuming"], len(changes.entries)
            self.resuming.check(saved, now, part, findings, count, is_extended=is_extended)
        Generators(**self.own["generators"]).restore()
        self.saved, self.own = None, {}


class _Counterparts(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, Iterators.stand_in(name))


def _of_globals(loop: Loop) -> Views:
    """Leave out the scratch variables of a loop at a module's top level."""
    module, scratch = sys.modules.get(loop.frame.f_globals["__name__"]), set(loop.scratch.split())
    is_of_module = loop.frame.f_code.co_name == "<module>"
    return [(module, lambda name: name not in scratch)] if is_of_module else []


def _as_in_a_path(value: Any) -> str:
    text = str(value) if isinstance(value, str | int | PurePath) else ""
    return os.path.realpath(text) if "/" in text and "\0" not in text and len(text) < 4096 else text


def _keys(depth: int, loop: Loop) -> tuple[str, str]:
    name = loop.site + (f" ({depth + 1})" if depth else "")
    return f"the iterator of {name}", f"the item of {name}"
