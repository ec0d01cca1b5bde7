"""The runner of a rehearsal. It trains a few steps with a save halfway, and resumes from that.

If the resumed steps come out differently, it resumes once more. What differs between the two
resumes, as a clock does, is not the fault of resuming. A script with checkpoints of its own is
stopped at its second, in both attempts.
"""

import signal
import time
from dataclasses import replace

from snaplaunch.common.backoff import scaled
from snaplaunch.common.errors import Refusal
from snaplaunch.job.runner.attempts import Runner
from snaplaunch.job.runner.console import closing_lines
from snaplaunch.job.script_checkpoints import ScriptCheckpoints
from snaplaunch.runs import variables
from snaplaunch.runs.attempts import Stop
from snaplaunch.runs.history import Action, Attempt, Saves
from snaplaunch.runs.output import Output
from snaplaunch.runs.traces import Moment, read_trace

_STEPS = 12
_SIGNAL_SECONDS = 60
_REHEARSED = "rehearsed"


class Rehearser(Runner):
    _saves_left = 0
    _newest = _deadline = 0.0

    def _make_attempts(self, setup_output: bytes, setup_failure: Refusal | None) -> Attempt:
        self.console.write(setup_output)
        if self.history.attempts:  # Slurm has started the job again
            raise Refusal("A rehearsal cannot be continued. Start a new one.")
        attempt = self._rehearse(_STEPS, setup_failure)
        if attempt.saves == Saves.BY_ITSELF:
            has_saved = ScriptCheckpoints(self.run, self.spec.script).found()
            may_go_on = has_saved and not attempt.failure and not super()._stops()
            return self._rehearse(_STEPS, None) if may_go_on else attempt
        saved = attempt.saved_step
        unbroken = [
            [moment for moment in trace if moment.step >= saved] for trace in self._traces(0)
        ]
        while saved and unbroken[0][1:] and attempt.number < 2:
            if attempt.failure or self._stops() or (attempt.number and self._traces(1) == unbroken):
                break
            attempt = self._rehearse(len(unbroken[0]) - 1, None)
        return attempt

    def _stops(self) -> list[Stop]:
        """Add a stop once the script has saved. One that saves on a signal gets that in a while."""
        script = self.spec.script
        if not script.checkpoint or Output(self.run.output).newest_step():
            return super()._stops()
        if (newest := ScriptCheckpoints(self.run, script).recorded_time()) > self._newest:
            self._newest, self._saves_left = newest, self._saves_left - 1
        is_late = self.spec.script_signal and time.monotonic() > self._deadline
        is_due = self._saves_left <= 0 or is_late
        return [*super()._stops(), *([Stop(_REHEARSED, signal.SIGTERM)] if is_due else [])]

    def _traces(self, attempt: int) -> list[list[Moment]]:
        folder = self.run.attempt(attempt)
        return [read_trace(folder.trace_file(rank)) for rank in range(self.spec.ranks)]

    def _rehearse(self, steps: int, setup_failure: Refusal | None) -> Attempt:
        self.variables[variables.REHEARSED_STEPS] = str(steps)
        self._newest = ScriptCheckpoints(self.run, self.spec.script).recorded_time()
        self._saves_left = 2
        self._deadline = time.monotonic() + scaled(_SIGNAL_SECONDS)
        attempt = self._train(self._open_attempt(), setup_failure)
        if attempt.failure:
            attempt = replace(attempt, action=Action.GIVE_UP)
            self.console.say(closing_lines(self.run, attempt, self.console.has_shown))
        self._record(self.history.with_attempt(attempt))
        return attempt
