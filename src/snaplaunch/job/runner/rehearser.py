"""The runner of a rehearsal. It trains a few steps twice, and then in two parts."""

import os
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import discard
from snaplaunch.job.runner.attempts import Runner
from snaplaunch.job.runner.console import closing_lines
from snaplaunch.release import workdir
from snaplaunch.runs import variables
from snaplaunch.runs.history import Action, Attempt
from snaplaunch.runs.traces import read_trace

_STEPS = 12


class Rehearser(Runner):
    def _make_attempts(self, setup_output: bytes, setup_failure: Refusal | None) -> Attempt:
        self.console.write(setup_output)
        if self.history.attempts:  # Slurm has started the job again
            raise Refusal("A rehearsal cannot be continued. Start a new one.")
        workdir.prepare(self.run)
        self._at_first = self._files()
        attempt = self._rehearse(_STEPS, setup_failure)
        steps = len(read_trace(self.run.attempt(0).trace_file(0))) - 1
        first_part = (steps - 1) // 2
        for count, is_fresh in ((steps, True), (first_part, True), (steps - first_part, False)):
            if attempt.failure or self._stops() or first_part < 1:
                break
            if is_fresh:
                self._forget()
            attempt = self._rehearse(count, None)
        return attempt

    def _rehearse(self, steps: int, setup_failure: Refusal | None) -> Attempt:
        self.variables[variables.REHEARSED_STEPS] = str(steps)
        attempt = self._train(self._open_attempt(), setup_failure)
        if attempt.failure:
            attempt = replace(attempt, action=Action.GIVE_UP)
            self.console.say(closing_lines(self.run, self.spec, attempt))
        self._record(self.history.with_attempt(attempt))
        return attempt

    def _files(self) -> set[Path]:
        """Return every path in the run folder but our records. Links are not followed."""
        return {
            Path(folder, name)
            for folder, folders, files in os.walk(self.run.path)
            if not Path(folder).is_relative_to(self.run.meta)
            for name in (*folders, *files)
        }

    def _forget(self) -> None:
        """Delete all that the program has written, so that the next attempt starts afresh."""
        self.lock.check()
        for path in self._files() - self._at_first:
            discard(path)
        unsaved = [replace(attempt, saved_step=0) for attempt in self.history.attempts]
        self._record(replace(self.history, attempts=unsaved))
