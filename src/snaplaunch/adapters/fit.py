"""One call of a framework's training loop, and what every adapter does between its steps.

A resumed call starts as the first attempt's did. At its first step boundary it jumps to the
checkpoint, so that whatever the start-up did to the model, the optimizer or a generator is undone.
"""

import io
import math
import os
import signal
import time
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

from snaplaunch.adapters import fit_checkpoints
from snaplaunch.adapters.fit_checkpoints import Origin
from snaplaunch.adapters.rank import AdaptedRank
from snaplaunch.checkpoints.manifest import STATE_FILE, Manifest
from snaplaunch.checkpoints.store import Retention, Writer, in_one_file
from snaplaunch.client import OUTSIDE, SAVING, STOP_SIGNALS, TRAINING, Stopped
from snaplaunch.common.records import encode_record
from snaplaunch.common.retrying import NO_ROOM, with_retries
from snaplaunch.common.wording import os_error
from snaplaunch.ranks.attributes import Attributes
from snaplaunch.ranks.ddp import warm_up_buckets
from snaplaunch.ranks.group import Peers
from snaplaunch.ranks.loaders import Loaders
from snaplaunch.ranks.patching import Call, wrapping
from snaplaunch.ranks.seeding import Generators, warm_up_mkl
from snaplaunch.ranks.torch_private import uncompiled
from snaplaunch.ranks.tracer import Tracer
from snaplaunch.ranks.vote import Vote
from snaplaunch.runs import variables
from snaplaunch.runs.attempts import RankRecord
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.lock import Lock, LockLost

State = dict[str, Any]

_OURS = "snaplaunch"  # the key in state.pt beside the framework's own
_PEERS_SECONDS = 24 * 3600  # the runner's watchdog notices a hang long before


class Fit(ABC):
    framework: str
    spared: Sequence[str] = ()
    """Attributes of the framework's own that must not be restored."""

    def __init__(self, rank: AdaptedRank, description: str) -> None:
        assert rank.spec.script.adapter
        warm_up_mkl()
        self.rank, self._description = rank, description
        self._settings = settings = rank.spec.script.adapter
        self._intervals = list(filter(None, (settings.checkpoint_every, settings.milestone_every)))
        self.loaders = Loaders(settings.is_fast, rank.caveat)
        self.patches = ExitStack()
        self.saves = False
        self.origin: Origin | None = None
        self.saved: State | None = None  # until the jump to it
        self._own: State = {}  # this rank's part of that
        self._has_begun = self._has_checkpoint = False
        self._offset = self._first_step = self._saved_step = 0
        self._arrivals: dict[str, None] = {}
        self._hooks = ExitStack()

    @property
    @abstractmethod
    def step(self) -> int:
        """As the framework counts."""

    @abstractmethod
    def last_step(self) -> int:
        """0 if it is not known."""

    @abstractmethod
    def model(self) -> nn.Module: ...

    @abstractmethod
    def wrapped_model(self) -> nn.Module:
        """The model in DDP, if it is in there."""

    @abstractmethod
    def optimizers(self) -> list[Optimizer]: ...

    @abstractmethod
    def helpers(self) -> dict[str, object]:
        """Callbacks and the like, whose attributes are to be saved."""

    @abstractmethod
    def shared_state(self) -> State:
        """Every rank calls this, and rank 0's is saved."""

    @abstractmethod
    def own_state(self) -> Any:
        """What else differs between the ranks."""

    @abstractmethod
    def load(self, shared: State, own: Any) -> None: ...

    @abstractmethod
    def load_weights(self, shared: State) -> None: ...

    @contextmanager
    def running(self) -> Iterator[None]:
        rank = self.rank
        rank.fits += 1
        rank.in_fit = True
        rank.beat(busy=True)
        if rank.fits > 1:
            rank.caveat(
                "it trains more than once. A resume knows each call by the weights that it starts "
                "from, so without a seed they all start over. The code between them runs again."
            )
        try:
            with self.patches:
                yield
        finally:
            rank.in_fit = False
            rank.status_block.turn_to(OUTSIDE)
            self._hooks.close()
            if self._has_begun and self.saves and not rank.stopped_by:
                rank.release_signals(*STOP_SIGNALS)
            rank.in_loop = bool(rank.stopped_by)  # so it is left to tidy up
            rank.beat(busy=True)

    def _wrap(self, owner: Any, name: str, wrapper: Call) -> None:
        self.patches.enter_context(wrapping(owner, name, wrapper))

    def only_watch(self, reason: str) -> None:
        """For a set-up that we cannot save."""
        self.rank.cannot_save(reason)
        self.rank.say(f"following the steps and metrics of {self._description}.")

    def prepare(self, data: object, end: object) -> None:
        """Find the checkpoint to go on from, once the ranks have joined and the model exists."""
        rank = self.rank
        try:
            self._peers = Peers(_PEERS_SECONDS)
            self._mark = fit_checkpoints.mark_of(self.framework, rank.fits, self.model(), data, end)
        except Exception as error:  # as for weights that are offloaded, or of a type of their own
            self.only_watch(f"the adapter cannot read its model or reach its ranks ({error!r})")
            return
        if self._peers.size != rank.spec.ranks:
            rank.say(
                f"warning: each of the {rank.spec.ranks} ranks trains by itself. Tell the trainer "
                "of them, as with Lightning's devices and num_nodes, or transformers' use_cpu."
            )
            self.only_watch(f"the trainer does not use the run's {rank.spec.ranks} ranks")
            return
        self.saves = rank.saving = True
        rank.beat(busy=True)
        rank.say(
            f"adapted {self._description}: it is saved on a stop and by the clock, and resumes."
        )
        self.patches.enter_context(self.loaders.watched())
        if not (origin := self._peers.on_first(self._choose)):
            return
        saved = torch.load(origin.path / STATE_FILE, "cpu", weights_only=False)
        if not origin.is_own and (self._settings.init_weights_only or origin.manifest.final):
            rank.say("starting at step 0, with the weights of init_from.")
            self.load_weights(saved)
            return
        if not origin.is_own:
            rank.say("going on from init_from, whose optimizer and schedule apply here too.")
        elif origin.mark.start != self._mark.start:
            rank.caveat(
                "its start-up gave other first weights this time. If it sets no seed, a random "
                "split of its data may differ too."
            )
        self.origin, self.saved, self._has_checkpoint = origin, saved, True
        self._own = self._own_part(saved[_OURS]["ranks"])
        self.loaders.wanted = self._own["position"]

    def _choose(self) -> Origin | None:
        rank = self.rank
        return fit_checkpoints.choose(
            rank.run, self._mark, rank.step, lambda text: rank.say(f"warning: {text}")
        )

    def _own_part(self, parts: list[torch.Tensor]) -> State:
        peers = self._peers
        if len(parts) != peers.size:
            self.rank.caveat(f"it went from {len(parts)} ranks to {peers.size}.")
        packed = io.BytesIO(parts[peers.rank % len(parts)].numpy().tobytes())
        own: State = torch.load(packed, _on_this_device, weights_only=False)
        if peers.rank >= len(parts):  # it keeps the random numbers that it has
            own["generators"] = Generators.now(with_gpu=True)
        return own

    @property
    def had_ended(self) -> bool:
        """Whether an earlier attempt saw this call to its end."""
        return bool(self.origin and self.origin.manifest.final)

    def boundary(self, batches: Iterator[Any]) -> None:
        """Call this between two steps. `batches` is the framework's iterator over the epoch."""
        rank = self.rank
        if not self._has_begun:
            self._begin(batches)
        rank.step = self._offset + self.step
        if self.saves:
            if rank.step != self._first_step:
                self._hooks.close()
            stop, overdue = self._vote.vote(
                rank.status_block.stop_signal(), time.monotonic() > self._due
            )
            if (tracer := Tracer.of_this_rank()) and self._trace(tracer):
                stop = signal.SIGTERM
            if stop or overdue or any(rank.step % each == 0 for each in self._intervals):
                self.saving(self._save, final=False)
            if stop:
                self._stop(stop)
        self.working()

    def _trace(self, tracer: Tracer) -> bool:
        optimizers = [each.state_dict() for each in self.optimizers()]
        state = {"model": self.model().state_dict(), "optimizer": optimizers}
        return tracer.note(self.rank.step, state, self.loaders.parts.values())

    def working(self) -> None:
        """From here on, silence is a hang. The first step may compile, and gets longer."""
        self.rank.beat(busy=self.rank.step == self._first_step)

    def step_ended(self) -> None:
        """What follows is the script's own, and may take long."""
        self.rank.step = self._offset + self.step
        self.rank.beat(busy=True)

    def evaluating(self, original: Call, *args: Any, **options: Any) -> Any:
        """A wrapper for one batch of a validation."""
        self.working()
        result = original(*args, **options)
        self.rank.beat(busy=True)
        return result

    def saving(self, original: Call, *args: Any, **options: Any) -> Any:
        """A wrapper for writing a checkpoint, ours or the framework's."""
        with self.rank.status_block.doing(SAVING):
            return original(*args, **options)

    def log(self, values: State) -> None:
        if self._has_begun:
            self.rank.step = self._offset + self.step
        self.rank.log(values)

    def _begin(self, batches: Iterator[Any]) -> None:
        rank = self.rank
        if self.saves:
            self._attributes = Attributes(self._owners(), self.spared)
            if self.saved:
                rank.say(f"resuming at step {self.saved[_OURS]['step']}.{self._replay_note()}")
                self.loaders.catch_up(batches)
                self._jump()
            self._watch_gradients()
            self._vote = Vote(self._peers)
            self._wind_clock()
            rank.catch_stop_signals()
        self._count_steps()
        rank.rewind_metrics()
        rank.status_block.turn_to(TRAINING)
        self._has_begun = rank.in_loop = True

    def _replay_note(self) -> str:
        wanted = self.loaders.wanted
        if not wanted or wanted.batches < 100 or self._settings.is_fast:
            return ""
        return f" {wanted.batches:,} batches are loaded again; script_adapter=fast would skip them."

    def _count_steps(self) -> None:
        rank, origin = self.rank, self.origin
        self._offset = origin.mark.offset if origin else max(0, rank.step - self.step)
        rank.step = self._first_step = self._saved_step = self._offset + self.step
        if origin or not rank.training:
            rank.start_step = rank.step
        last = self.last_step()
        rank.max_steps, rank.training = last and self._offset + last, True

    def pass_over(self) -> None:
        """Take up the state in which an earlier attempt ended this call."""
        self.rank.say("this training had ended in an earlier attempt, and is not repeated.")
        self._attributes = Attributes(self._owners(), self.spared)
        self._jump()
        self._count_steps()
        self.rank.beat(busy=True)

    def finish(self) -> None:
        """Call this as the loop ends, so that the code after it can be interrupted at no cost."""
        if not self._has_begun:
            return
        self.step_ended()
        self.rank.status_block.turn_to(OUTSIDE)
        if self.saves:
            self.saving(self._save, final=True)
            (stop,) = self._peers.highest(self.rank.status_block.stop_signal())
            if stop:
                self._stop(stop)

    def _stop(self, number: int) -> None:
        record = RankRecord(Outcome.INTERRUPTED, self.rank.step, time.time())
        self.rank.status_block.request_stop(number)
        self.rank.status_block.leave(encode_record(record))
        self.rank.stopped_by = number
        raise Stopped(number)

    def _owners(self) -> dict[str, object]:
        modules = {f"model.{name}": each for name, each in self.model().named_modules()}
        return {**modules, **self.helpers()}

    def _ddp(self) -> DistributedDataParallel | None:
        model = uncompiled(self.wrapped_model())
        return model if isinstance(model, DistributedDataParallel) else None

    def _regroups(self) -> DistributedDataParallel | None:
        """DDP, if the order of its buckets decides the rounding. With two ranks it does not."""
        ddp = self._ddp()
        if ddp is None or self._peers.size < 3 or ddp.find_unused_parameters:
            return None
        if ddp.static_graph:
            self.rank.caveat(
                "with static_graph, DDP rounds the first step of a resume differently."
            )
            return None
        return ddp

    def _watch_gradients(self) -> None:
        """Note the order in which they arrive in the first step, by which DDP groups them."""
        if self._arrivals or not self._regroups():
            return
        for name, parameter in self.model().named_parameters():

            def arrived(_: torch.Tensor, name: str = name) -> None:
                self._arrivals[name] = self._arrivals.pop(name, None)

            if parameter.requires_grad:
                self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(arrived))

    def _jump(self) -> None:
        assert self.saved
        shared, own, self.saved, self._own = self.saved, self._own, None, {}
        ours, parameters = shared[_OURS], dict(self.model().named_parameters())
        if not self.had_ended and (ddp := self._regroups()) and ours["arrivals"]:
            self._arrivals = dict.fromkeys(ours["arrivals"])
            warm_up_buckets(ddp, [parameters[name] for name in self._arrivals])
        for optimizer, groups in zip(self.optimizers(), ours["groups"], strict=False):
            _regroup(optimizer, groups, parameters)
        self.load(shared, own["framework"])
        self._attributes.restore(own["attributes"])
        for name, parameter in parameters.items():
            parameter.requires_grad_(name not in ours["frozen"])
        if ddp := self._ddp():
            ddp.require_forward_param_sync = own["syncs_buffers"]
        own["generators"].restore()

    def _wind_clock(self) -> None:
        minutes = self._settings.checkpoint_minutes if self.rank.is_first else None
        self._due = time.monotonic() + 60 * (minutes or math.inf)

    def _save(self, *, final: bool) -> None:
        """A script that we fail to save trains on, as it would without us."""
        rank = self.rank
        self._wind_clock()
        if rank.step == self._saved_step and not (final and self._has_checkpoint):
            return
        rank.beat(busy=True)
        generators = Generators.now(with_gpu=True)
        part: torch.Tensor | str
        try:
            shared, part = self.shared_state(), self._packed(generators, final)
        except Exception as error:
            part = repr(error)
        generators.restore()  # the script's hooks may have drawn numbers
        parts = self._peers.gather(part)
        if len(set(self._peers.gather(fit_checkpoints.weights_digest(self.model())))) > 1:
            rank.caveat(
                "its ranks hold different weights, and only rank 0's are saved. A scheduler may "
                "follow a metric that is not synced across them."
            )
        problem = next((each for each in parts if isinstance(each, str)), None)
        why = "the log says why"
        if rank.is_first and not problem:
            try:
                self._write(shared | {_OURS: self._our_state(parts)}, final)
            except LockLost:
                raise
            except Exception as error:
                problem = os_error(error) if isinstance(error, OSError) else repr(error)
                why = getattr(error, "strerror", None) or why
        if problem:
            rank.say(f"warning: step {rank.step} could not be saved: {problem}")
            rank.caveat(f"a checkpoint could not be saved ({why}).")
        self._peers.barrier()  # no rank leaves before the checkpoint is safe
        self._saved_step, self._has_checkpoint = rank.step, True
        self._wind_clock()

    def _packed(self, generators: Generators, final: bool) -> torch.Tensor:
        ddp, packed = self._ddp(), io.BytesIO()
        own = {
            "framework": self.own_state(),
            "attributes": self._attributes.changed(),
            "generators": generators,
            "position": None if final else self.loaders.position(),
            "syncs_buffers": not ddp or ddp.require_forward_param_sync,
        }
        torch.save(own, packed)
        return torch.frombuffer(packed.getbuffer(), dtype=torch.uint8).clone()

    def _our_state(self, parts: Sequence[object]) -> State:
        names = {each: name for name, each in self.model().named_parameters()}
        return {
            "step": self.rank.step,
            "ranks": parts,
            "arrivals": list(self._arrivals),
            "frozen": {name for each, name in names.items() if not each.requires_grad},
            "groups": [
                [list(map(names.get, group["params"])) for group in optimizer.param_groups]
                for optimizer in self.optimizers()
            ],
        }

    def _write(self, state: State, final: bool) -> None:
        rank, settings = self.rank, self._settings
        mark = replace(self._mark, offset=self._offset)
        manifest = Manifest(
            rank.step, self._peers.size, torch.get_num_threads(), final=final, fit=mark
        )
        lock = Lock(Path(os.environ[variables.LOCK]))
        retention = Retention(settings.keep_checkpoints, settings.milestone_every)
        rank.wait_for_metrics()
        writer = Writer(rank.output, retention, lock.check)
        write = partial(writer.write, partial(in_one_file, state), manifest)
        # No later checkpoint would make up for the last, so a job waits for room.
        with_retries(write, errors=NO_ROOM if final and rank.spec.slurm else ())


def _regroup(optimizer: Optimizer, groups: list[list[Any]], parameters: State) -> None:
    """Give an optimizer the groups that it had, since a script may add some as it trains."""
    is_known = all(name in parameters for names in groups for name in names)
    if is_known and len(groups) != len(optimizer.param_groups):
        optimizer.param_groups[:] = [
            {**optimizer.defaults, "params": [parameters[name] for name in names]}
            for names in groups
        ]


def _on_this_device(storage: Any, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage
