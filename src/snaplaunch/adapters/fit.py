"""One call of a framework's training loop, and what every adapter does between its steps."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from snaplaunch.adapters import fit_checkpoints
from snaplaunch.adapters.fit_checkpoints import ResumePoint
from snaplaunch.adapters.fit_state import FitState, State
from snaplaunch.adapters.rank import AdaptedRank
from snaplaunch.client import OUTSIDE, SAVING, STOP_SIGNALS, TRAINING, Stopped
from snaplaunch.common.records import encode_record
from snaplaunch.ranks.check.checker import Checker
from snaplaunch.ranks.checkpointer import Checkpointer, Policy
from snaplaunch.ranks.group import Peers
from snaplaunch.ranks.loading.loaders import Source
from snaplaunch.ranks.patching import Call, wrapping
from snaplaunch.ranks.resuming import Resuming
from snaplaunch.ranks.seeding import use_deterministic_kernels, warm_up_mkl
from snaplaunch.ranks.tracer import Tracer
from snaplaunch.runs import variables
from snaplaunch.runs.attempts import RankRecord
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.lock import Lock
from snaplaunch.runs.traces import EPOCH_END

_PEERS_SECONDS = 24 * 3600  # the runner's watchdog notices a hang long before


class Fit(ABC):
    """A subclass hooks its framework, and calls `prepare`, `end_set_up`, `boundary`, `finish`."""

    def __init__(self, rank: AdaptedRank, description: str, state: FitState) -> None:
        warm_up_mkl()
        if rank.settings.deterministic or rank.spec.is_rehearsal:
            use_deterministic_kernels(strictly=rank.settings.deterministic)
        self.rank, self._description, self.state = rank, description, state
        self.patches = ExitStack()
        self.saves = False
        self.first_weights: ResumePoint | None = None  # those of `init_from`, for set-up to take
        self._checkpointer: Checkpointer | None = None
        self._has_begun = False
        self._offset = self._first_step = 0  # the steps of earlier calls; where this attempt began

    @property
    @abstractmethod
    def step(self) -> int:
        """The step as the framework counts it."""

    @abstractmethod
    def last_step(self) -> int:
        """Return the step at which the framework will end, or 0 if that is not known."""

    @abstractmethod
    def open_epoch(self, places: Sequence[State]) -> Iterator[Any]:
        """Make the framework's iterator over this epoch anew, from the saved places."""

    @contextmanager
    def running(self) -> Iterator[None]:
        rank = self.rank
        rank.fits += 1
        rank.in_fit = True
        rank.beat(busy=True)
        try:
            with self.patches:
                yield
        finally:
            rank.beat(busy=True)
            if self._checkpointer:
                with suppress(Exception):  # only an earlier error leaves a write unfinished
                    self._checkpointer.wait()
            rank.in_fit = False
            rank.status_block.turn_to(OUTSIDE)
            self.state.hooks.close()
            if self._has_begun and self.saves and not rank.stopped_by:
                rank.release_signals(*STOP_SIGNALS)
            rank.in_loop = bool(rank.stopped_by)  # so the agent lets it clean up
            rank.beat(busy=True)

    def _wrap(self, owner: Any, name: str, wrapper: Call) -> None:
        self.patches.enter_context(wrapping(owner, name, wrapper))

    def only_watch(self, reason: str) -> None:
        """Follow the steps and metrics of a set-up that we cannot save."""
        self.rank.cannot_save(reason)
        self.rank.say(f"following the steps and metrics of {self._description}.")

    def prepare(self, data: object, end: object) -> None:
        """Find the checkpoint to resume from, once the ranks have joined and the model exists."""
        rank, state = self.rank, self.state
        try:
            self._peers = Peers(_PEERS_SECONDS)
            mark = fit_checkpoints.mark_of(state.framework, rank.fits, state.model(), data, end)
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
        state.mark, state.team = mark, self._peers
        state.resuming = Resuming(Checker(self._peers, rank.run, rank.spec.on_mismatch, rank.say))
        self.saves = rank.saving = True
        rank.beat(busy=True)
        rank.say(
            f"adapted {self._description}: it is saved on a stop and by the clock, and resumes."
        )
        self.patches.enter_context(state.resuming.watching())
        self._start_from(*self._peers.on_first(self._choose))

    def _choose(self) -> tuple[ResumePoint | None, ResumePoint | None]:
        rank, mark = self.rank, self.state.mark
        own = fit_checkpoints.choose(
            rank.run, mark, rank.step, lambda text: rank.say(f"warning: {text}")
        )
        return own, fit_checkpoints.given(rank.run, mark)

    def _start_from(self, own: ResumePoint | None, given: ResumePoint | None) -> None:
        rank = self.rank
        if given and (rank.settings.init_weights_only or given.manifest.final):
            self.first_weights, given = given, None
            if not own:
                rank.say("starting at step 0, with the weights of init_from.")
        if given and not own:
            rank.say("going on from init_from, whose optimizer and schedule apply here too.")
        if origin := own or given:
            self.state.open(origin)

    @property
    def origin(self) -> ResumePoint | None:
        return self.state.origin

    @property
    def had_ended(self) -> bool:
        """Whether an earlier attempt saw this call to its end."""
        return bool(self.origin and self.origin.manifest.final)

    def take_first_weights(self) -> None:
        if self.first_weights:
            self.state.take_weights(self.first_weights)

    def end_set_up(self, rebuild: Callable[[], None] = lambda: None) -> None:
        """Call this after the hooks that begin training, and before those that begin an epoch.

        In a resume, `rebuild` makes again what the framework had made since set-up.
        """
        if not self.saves:
            return
        self.state.note_set_up()
        if self.state.saved:
            rebuild()
            self.state.restore_early()
        if self.had_ended:
            self.rank.say("this training had ended in an earlier attempt, and is not repeated.")
            self.state.restore(None)
            self._count_steps()
            self.rank.beat(busy=True)

    def begin_epoch(self, loaders: Sequence[Any], places: Sequence[State] = ()) -> list[Source]:
        """Return what the framework must iterate over in place of its training loaders."""
        if self._has_begun:
            Tracer.passed(EPOCH_END)
        return self.state.resuming.loaders.begin_epoch(loaders, places)

    def boundary(self) -> None:
        """Call this between two steps."""
        if not self._has_begun:
            self._begin()
        self.rank.step = self._offset + self.step
        if self._checkpointer:
            if self.rank.step != self._first_step:
                self.state.hooks.close()
            self.state.resuming.between_steps(self.rank.step)
            self._stop_on(self._checkpointer.between_steps())
            self.state.resuming.begin_step()
        self.working()

    def fetching(self, count: int) -> None:
        """Call this as the framework takes some batches."""
        if self.saves:
            self.state.resuming.loaders.fetching(count)

    def working(self) -> None:
        """Count silence as a hang from here on. The first step may compile, and gets longer."""
        self.rank.beat(busy=self.rank.step == self._first_step)

    def step_ended(self) -> None:
        """Allow for long silence, since the script's own code follows."""
        self.rank.step = self._offset + self.step
        self.rank.beat(busy=True)

    def evaluating(self, original: Call, *args: Any, **options: Any) -> Any:
        """Wrap one batch of a validation, so that a hang in it is noticed."""
        self.working()
        result = original(*args, **options)
        self.rank.beat(busy=True)
        return result

    def saving(self, original: Call, *args: Any, **options: Any) -> Any:
        """Wrap the framework's own save, so that its time counts as saving."""
        with self.rank.status_block.doing(SAVING):
            return original(*args, **options)

    def log(self, values: State) -> None:
        if self._has_begun:
            self.rank.step = self._offset + self.step
        self.rank.log(values)

    def _begin(self) -> None:
        rank, state = self.rank, self.state
        if state.saved:
            rank.say(f"resuming at step {state.saved_step}.")
            state.restore(self.open_epoch)
        self._count_steps()
        if self.saves:
            state.mark = replace(state.mark, offset=self._offset)
            self._checkpointer = self._new_checkpointer()
            state.watch_first_step()
            rank.catch_stop_signals()
        rank.rewind_metrics()
        rank.status_block.turn_to(TRAINING)
        self._has_begun = rank.in_loop = True

    def _new_checkpointer(self) -> Checkpointer:
        rank, settings = self.rank, self.rank.settings
        policy = Policy(
            settings.checkpoint_minutes,
            settings.checkpoint_every,
            settings.milestone_every,
            settings.keep_checkpoints,
        )
        lock = Lock(Path(os.environ[variables.LOCK]))
        checkpointer = Checkpointer(self.state, policy, rank, self._peers, rank.output, lock.check)
        if self.state.mesh is not None:
            checkpointer.write_on_all_ranks()
        return checkpointer

    def _count_steps(self) -> None:
        rank, origin = self.rank, self.origin
        self._offset = origin.mark.offset if origin else max(0, rank.step - self.step)
        rank.step = self._first_step = self._offset + self.step
        if origin or not rank.training:
            rank.start_step = rank.step
        last = self.last_step()
        rank.max_steps, rank.training = last and self._offset + last, True

    def finish(self) -> None:
        """Call this as the loop ends, so that the code after it can be interrupted at no cost."""
        if not self._has_begun:
            return
        self.step_ended()
        self.rank.status_block.turn_to(OUTSIDE)
        if checkpointer := self._checkpointer:
            self.state.resuming.between_steps(self.rank.step)
            # The end of the last epoch changes the state, though it takes no step.
            has_saved = bool(self.origin) or checkpointer.saved_step != self._first_step
            checkpointer.save(final=True, again=has_saved)
            self._stop_on(*self._peers.highest(self.rank.status_block.stop_signal()))

    def _stop_on(self, signal_number: int) -> None:
        """Leave the script if the ranks have agreed on a stop. The state is saved by now."""
        if not signal_number:
            return
        record = RankRecord(Outcome.INTERRUPTED, self.rank.step, time.time())
        self.rank.status_block.request_stop(signal_number)
        self.rank.status_block.leave(encode_record(record))
        self.rank.stopped_by = signal_number
        raise Stopped(signal_number)
