"""The runner of a rehearsal. It trains a few steps with a save halfway, and resumes from that.

If the resumed steps come out differently, it resumes once more. What differs between the two
resumes, as a clock does, is not the fault of resuming.
"""

from dataclasses import replace

from snaplaunch.common.errors import Refusal
from snaplaunch.job.runner.attempts import Runner
from snaplaunch.job.runner.console import closing_lines
from snaplaunch.runs import variables
from snaplaunch.runs.history import Action, Attempt
from snaplaunch.runs.traces import Moment, read_trace

_STEPS = 12


class Rehearser(Runner):
    def _make_attempts(self, setup_output: bytes, setup_failure: Refusal | None) -> Attempt:
        self.console.write(setup_output)
        if self.history.attempts:  # Slurm has started the job again
            raise Refusal("A rehearsal cannot be continued. Start a new one.")
        attempt = self._rehearse(_STEPS, setup_failure)
        saved = attempt.saved_step
        unbroken = [
            [moment for moment in trace if moment.step >= saved] for trace in self._traces(0)
        ]
        while saved and unbroken[0][1:] and attempt.number < 2:
            if attempt.failure or self._stops() or (attempt.number and self._traces(1) == unbroken):
                break
            attempt = self._rehearse(len(unbroken[0]) - 1, None)
        return attempt

    def _traces(self, attempt: int) -> list[list[Moment]]:
        folder = self.run.attempt(attempt)
        return [read_trace(folder.trace_file(rank)) for rank in range(self.spec.ranks)]

    def _rehearse(self, steps: int, setup_failure: Refusal | None) -> Attempt:
        self.variables[variables.REHEARSED_STEPS] = str(steps)
        attempt = self._train(self._open_attempt(), setup_failure)
        if attempt.failure:
            attempt = replace(attempt, action=Action.GIVE_UP)
            self.console.say(closing_lines(self.run, self.spec, attempt))
        self._record(self.history.with_attempt(attempt))
        return attempt
