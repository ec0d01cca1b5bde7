"""What a job of `executor=submitit` runs.

The launcher pickles it, and the run's frozen code unpickles it. So its module and name are part of
the run folder's format, and cannot move.
"""

import os
import signal
import sys
import time
from pathlib import Path

from submitit.helpers import Checkpointable, DelayedSubmission

from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Action, Outcome


class FrozenTraining(Checkpointable):
    """Runs training_cmd.sh. submitit pickles this object, so it holds only plain values."""

    def __init__(self, folder: str, submission: int) -> None:
        self.folder, self.submission = folder, submission
        self._pid: int | None = None

    def __call__(self) -> None:
        command = ["bash", str(Run(Path(self.folder)).command), "--link", str(self.submission)]
        self._pid = os.posix_spawnp("bash", command, os.environ)
        self._finish(self._wait())

    def checkpoint(self) -> DelayedSubmission:
        """submitit calls this on the time-limit warning, and requeues the job when it returns."""
        if self._pid:
            os.kill(self._pid, signal.SIGUSR1)
            status = self._wait()
            run = Run(Path(self.folder))
            last = run.history().attempts[-1:]
            ended = any(
                attempt.outcome == Outcome.FINISHED or attempt.action == Action.GIVE_UP
                for attempt in last
            )
            if ended or run.is_cancelled(self.submission):
                self._finish(status)
                sys.exit(0)
        return DelayedSubmission(FrozenTraining(self.folder, self.submission))

    def _wait(self) -> int:
        """Poll for the exit status: `checkpoint` runs in a signal handler, inside this loop."""
        while self._pid:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self._pid = None
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.1)
        return 0

    @staticmethod
    def _finish(status: int) -> None:
        if status:  # returning would make Slurm show COMPLETED
            sys.exit(status if status > 0 else 128 - status)
