"""One run of an outermost training loop: save it between two turns, and lead a resume back there.

A resumed script sets up and enters the loop as it did the first time. Each loop that was open at
the checkpoint then repeats the turn that it was in, with the same branches, until the innermost is
reached. There the state is restored, which undoes whatever the way there has changed.
"""

import copy
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from snaplaunch import client
from snaplaunch.adapters import fit_checkpoints
from snaplaunch.adapters.fit import PEERS_SECONDS, Fit
from snaplaunch.adapters.fit_checkpoints import ResumePoint
from snaplaunch.adapters.loops.following import Left, Loop, Trail, Turn
from snaplaunch.adapters.loops.pulse import beating_while_moving
from snaplaunch.adapters.loops.state import LoopState, cannot, cannot_fork
from snaplaunch.adapters.rank import AdaptedRank
from snaplaunch.checkpoints.manifest import HAND_WRITTEN, FitMark
from snaplaunch.client import Stopped
from snaplaunch.ranks import tracer
from snaplaunch.ranks.group import Peers
from snaplaunch.runs import variables
from snaplaunch.runs.failures import MismatchError, RunError
from snaplaunch.runs.traces import EPOCH_END

_SPARE_STEPS, _SPARE_SECONDS = 3, 5  # that a stop trains on after its save, at most


class LoopFit(Fit):
    state: LoopState

    def __init__(
        self, rank: AdaptedRank, state: LoopState, run: int, on_step: Callable[[], object]
    ) -> None:
        """`run` counts how often the script has entered this loop, with or without a step."""
        super().__init__(rank, f"the loop at {state.outermost.line}", state)
        self._run, self._on_step = run, on_step
        self._loops, self._files, self._while_running = state.loops, state.files, ExitStack()
        self._route: list[tuple[str, Trail, int]] = []  # the loops of the checkpoint, until there
        self._reached = 0  # how many of those have repeated their turn
        self._steps, self._spare = 0, -1
        self._ending: BaseException | None = None
        self._step_began = time.monotonic()
        client.metric_step = self._metric_step

    @property
    def step(self) -> int:
        return self._steps

    def last_step(self) -> int:
        return 0

    def enter(self, loop: Loop) -> None:
        self._loops.append(loop)
        if len(self._loops) == 1:
            with self._files:
                self._look_for_checkpoints()
        else:
            outer = self._loops[-2]
            outer.branch(loop.site, is_taken=True)
            is_last = len(outer.trail[loop.site]) == len((outer.earlier or {}).get(loop.site, ()))
            if not (self._route and is_last and self._route[self._reached][0] == loop.site):
                return
        if self._route:
            _, loop.earlier, loop.steps = self._route[self._reached]

    def _look_for_checkpoints(self) -> None:
        rank = self.rank
        later = fit_checkpoints.after(rank.output, rank.step)
        for mark in (point.mark for point in later):
            if self._is_of_this_loop(mark) and mark.offset == rank.step:
                return self._join(mark, is_last=mark.offset == later[-1].mark.offset)
        if (forked := self.state.forked) and self._is_of_this_loop(forked.mark):
            return self._join(forked.mark)
        return self._files.begin_training(rank.step)

    def _is_of_this_loop(self, mark: FitMark) -> bool:
        runs = mark.start.split()
        own = runs[int(variables.own_rank()) % len(runs)]
        return (mark.shape, own) == (self._loops[0].site, str(self._run))

    def _join(self, saved: FitMark | None, *, is_last: bool = True) -> None:
        """Begin to save. One rank may run a loop alone, so this needs a step or a checkpoint."""
        rank, state = self.rank, self.state
        self._on_step()
        self._peers = Peers(PEERS_SECONDS)
        if self._peers.size != rank.spec.ranks:
            raise cannot(f"its {rank.spec.ranks} ranks have no process group")
        self._while_running.enter_context(self.running())
        rank.in_own_loop = True
        self.patches.callback(setattr, rank, "in_own_loop", False)
        runs = " ".join(map(str, self._peers.gather(self._run)))
        end = fit_checkpoints.digest(rank.spec.arguments)
        mark = saved or FitMark(HAND_WRITTEN, rank.fits, self._loops[0].site, runs, end, rank.step)
        self._take_on(replace(mark, end=end) if is_last else mark)  # it may now train for longer
        state.join()
        self.patches.enter_context(state.resuming.checker.recording())
        self.patches.enter_context(beating_while_moving(rank))
        if origin := self._peers.on_first(lambda: self._choose(is_expected=bool(saved))):
            state.open(origin)
            self._route = state.own["route"]
        elif self._files.is_repeating:
            self._go_on_from(rank.step, rank.step)

    def _choose(self, *, is_expected: bool) -> ResumePoint | None:
        rank = self.rank
        later = [] if is_expected else fit_checkpoints.after(rank.output, rank.step)
        if later and self.state.resuming.checker.stops:
            raise MismatchError(
                f"the resume differs: {self._description} trains from step {rank.step}, and the "
                f"next checkpoint is of {later[0].mark.shape}"
            )
        own = fit_checkpoints.choose(rank.run, self.state.mark, rank.step, rank.warn)
        if not own and (forked := self.state.forked) and not is_expected:
            raise cannot_fork(f"its checkpoint is of {forked.mark.shape}, and another loop trains")
        return own or self.state.forked

    def turn(self, loop: Loop) -> Turn:
        if not (self._route or loop.has_stepped or self._ending):
            loop.trail = {}
            return self._next_turn(loop)
        with self._own_work():
            if self._route:
                return self._lead_back(loop)
            loop.trail, loop.item = {}, None
            self._count_step()
            self._end_step()
            return self._next_turn(loop)

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """Raise a stop or an error again if the script has caught it, as its state is now amiss."""
        if self._ending:
            raise self._ending
        try:
            with self._files:
                yield
        except (Exception, Stopped) as error:
            self._ending = error
            raise

    def _next_turn(self, loop: Loop) -> Turn:
        """A rehearsal shortens each epoch but the last."""
        if self.rank.spec.is_rehearsal and loop.steps >= tracer.EPOCH and len(self._loops) == 2:
            return Turn.END if operator.length_hint(self._loops[0].iterator) else Turn.NEXT
        return Turn.NEXT

    def _count_step(self) -> None:
        if not self.saves:
            self._join(None)
        if not self._has_begun:
            self._begin()
        for loop in self._loops:
            loop.steps += loop.has_stepped
            loop.has_stepped = False
        self._steps += 1

    def _end_step(self) -> None:
        if self._spare < 0:
            self._step_seconds = time.monotonic() - self._step_began
            self.boundary()
            self._step_began = time.monotonic()
            return
        self.state.resuming.between_steps(self._offset + self._steps)
        self._spare -= 1
        if not self._spare:
            self._stop_now()

    def _lead_back(self, loop: Loop) -> Turn:
        if loop.earlier is None:  # it had ended. One step gives its variables some values
            return Turn.END if loop.has_stepped else Turn.NEXT
        if loop is not self._loops[-1] or len(self._loops) <= self._reached:
            raise self._lost()
        self._reached += 1
        if self._reached < len(self._route):
            self.state.restore_on_the_way()
            self._files.is_in_set_up = False
            return Turn.SAME
        return self._arrive(loop)

    def _lost(self) -> RunError:
        site = self._route[self._reached][0]
        if self.origin and not self.origin.is_own:
            return cannot_fork(f"the script does not come to {site}")
        return MismatchError(f"the resume differs: the script does not come to {site}")

    def _arrive(self, loop: Loop) -> Turn:
        assert self.origin
        for opened, (_, trail, _) in zip(self._loops, self._route, strict=True):
            opened.trail, opened.earlier, opened.has_stepped = copy.deepcopy(trail), None, False
        self._route, self._steps = [], self.state.saved_step - self.origin.mark.offset
        if not self.had_ended:
            self.boundary()
            return self._next_turn(loop)
        self.rank.say("this training had ended in an earlier attempt, and is not repeated.")
        had_run_out = self.state.own["has_run_out"]
        self._restore()
        self._count_steps()
        if had_run_out:
            return Turn.END
        raise Left

    def _restore(self) -> None:
        step = self.state.saved_step
        self.state.restore()
        if step >= self.rank.output.newest_step():
            self._go_on_from(step, step if self.had_ended else self.state.mark.offset)
        elif self._files.is_repeating:
            self._files.hide_after(step)

    def _go_on_from(self, step: int, start: int) -> None:
        self._files.roll_back(step, at_stop=False)
        self._peers.barrier()
        self._files.go_on_from(step, start)
        if self.rank.is_first and self.rank.spec.script.metrics and not self.state.starts_a_fork:
            for descriptor, stream in enumerate((sys.stdout, sys.stderr), 1):
                stream.flush()
                os.write(descriptor, client.BACK_IN_LOOP + b"\n")

    def _resume_metrics(self) -> None:
        """Keep the rows, which may count the script's own steps. It logs the later ones again."""

    def _metric_step(self, step: int | None) -> int | None:
        if self._files.is_repeating or self._spare >= 0:
            return None
        is_in_step = any(loop.has_stepped for loop in self._loops)
        return self.rank.step + is_in_step if step is None else step

    def leave(self, loop: Loop, error: BaseException | None) -> None:
        try:
            if not (self._ending and error):
                with self._own_work():
                    self._leave(loop, error)
        finally:
            self._loops.remove(loop)
            if not self._loops:
                with self._files:
                    self._while_running.close()
                    self.state.close()

    def _leave(self, loop: Loop, error: BaseException | None) -> None:
        is_outermost = loop is self._loops[0]
        if self._spare > 0 and (error or is_outermost):
            self._stop_now()
        if error:
            return
        if loop.earlier is not None:
            raise self._lost()
        if not is_outermost:
            if (loop.steps or loop.has_stepped) and self._has_begun:
                tracer.Tracer.passed(EPOCH_END)
                self.rank.beat(busy=True)
            return
        if loop.has_stepped:
            self._count_step()
        self.state.has_ended = True
        self.finish()

    def _stop_on(self, signal_number: int) -> None:
        """Train a few steps more if they are short, for the resume to be checked against."""
        is_under_way = self.rank.step != self._first_step and not self.state.has_ended
        if not (signal_number and is_under_way) or self.rank.spec.is_rehearsal:
            return super()._stop_on(signal_number)
        if any(self._peers.highest(self._step_seconds > _SPARE_SECONDS)):
            return super()._stop_on(signal_number)
        self._record_stop(signal_number)
        self._spare = _SPARE_STEPS
        signal.signal(signal.SIGALRM, lambda *_: self._stop_now())
        signal.alarm(_SPARE_SECONDS)
        # A rank that waits inside a GPU's collective for one that has left hears no alarm.
        self._last_resort = threading.Timer(3 * _SPARE_SECONDS, os._exit, [128 + signal_number])
        self._last_resort.daemon = True
        return self._last_resort.start()

    def _stop_now(self) -> None:
        signal.alarm(0)
        self._last_resort.cancel()
        self._spare = 0
        with self._files:
            self._files.roll_back(self.rank.step, at_stop=True)
        self._ending = Stopped(self.rank.stopped_by)
        raise self._ending
