"""One training that an adapter follows, and what every adapter does between its steps."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from snaplaunch.adapters.adapted_state import AdaptedState
from snaplaunch.adapters.fit_checkpoints import ResumePoint
from snaplaunch.adapters.rank import AdaptedRank
from snaplaunch.checkpoints.manifest import FitMark
from snaplaunch.checkpoints.models import describe
from snaplaunch.client import OUTSIDE, STOP_SIGNALS, TRAINING, Stopped
from snaplaunch.common.records import encode_record
from snaplaunch.ranks.check.checker import Checker
from snaplaunch.ranks.checkpointer import Checkpointer, Policy
from snaplaunch.ranks.group import Peers
from snaplaunch.ranks.resuming import Resuming
from snaplaunch.ranks.seeding import use_deterministic_kernels, warm_up_mkl
from snaplaunch.runs import variables
from snaplaunch.runs.attempts import RankRecord
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.lock import Lock

PEERS_SECONDS = 24 * 3600  # the runner's watchdog notices a hang long before


class Fit(ABC):
    """A subclass calls `_take_on`, then `boundary` between steps, and `finish`, while `running`."""

    _peers: Peers

    def __init__(self, rank: AdaptedRank, description: str, state: AdaptedState) -> None:
        warm_up_mkl()
        if rank.settings.deterministic or rank.spec.is_rehearsal:
            use_deterministic_kernels(strictly=rank.settings.deterministic)
        self.rank, self._description, self.state = rank, description, state
        self.patches = ExitStack()
        self.saves = False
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
    def _restore(self) -> None:
        """Restore the open checkpoint, just before the first step."""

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

    def _take_on(self, mark: FitMark) -> None:
        """Begin to save the training. Call this once the ranks have joined as `_peers`."""
        rank, state = self.rank, self.state
        state.mark, state.team = mark, self._peers
        state.resuming = Resuming(Checker(self._peers, rank.run, rank.spec.on_mismatch, rank.say))
        self.saves = rank.saving = True
        rank.beat(busy=True)
        rank.say(
            f"adapted {self._description}: it is saved on a stop and by the clock, and resumes."
        )

    @property
    def origin(self) -> ResumePoint | None:
        return self.state.origin

    @property
    def had_ended(self) -> bool:
        """Whether an earlier attempt saw this call to its end."""
        return bool(self.origin and self.origin.had_ended)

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

    def working(self) -> None:
        """Count silence as a hang from here on. The first step may compile, and gets longer."""
        self.rank.beat(busy=self.rank.step == self._first_step)

    def step_ended(self) -> None:
        """Allow for long silence, since the script's own code follows."""
        self.rank.step = self._offset + self.step
        self.rank.beat(busy=True)

    def _begin(self) -> None:
        rank, state = self.rank, self.state
        if state.saved:
            rank.say(f"resuming at step {state.saved_step}.")
            self._restore()
        self._count_steps()
        if self.saves:
            state.mark = replace(state.mark, offset=self._offset)
            self._checkpointer = self._new_checkpointer()
            state.watch_first_step()
            if rank.is_first:
                describe(state.models(), rank.output, state.tokenizer())
            rank.catch_stop_signals()
        self._resume_metrics()
        rank.status_block.turn_to(TRAINING)
        self._has_begun = rank.in_loop = True

    def _resume_metrics(self) -> None:
        self.rank.rewind_metrics()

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
        if origin and self.state.starts_a_fork:  # with another batch size, the trainer counts anew
            self._offset = origin.manifest.step - self.step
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
        if signal_number:
            self._record_stop(signal_number)
            raise Stopped(signal_number)

    def _record_stop(self, signal_number: int) -> None:
        record = RankRecord(Outcome.INTERRUPTED, self.rank.step, time.time())
        self.rank.status_block.request_stop(signal_number)
        self.rank.status_block.leave(encode_record(record))
        self.rank.stopped_by = signal_number
