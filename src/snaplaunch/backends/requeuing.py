"""`executor=submitit`: one job that requeues itself, in place of a chain."""

import os
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from submitit import SlurmExecutor
from submitit.helpers import Checkpointable, DelayedSubmission

from snaplaunch.backends.chain import HeldJobs
from snaplaunch.backends.options import seconds
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.runs.state import GIVE_UP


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
            ended = any(each.outcome == "finished" or each.action == GIVE_UP for each in last)
            if ended or run.is_cancelled(self.submission):
                self._finish(status)
                sys.exit(0)
        return DelayedSubmission(FrozenTraining(self.folder, self.submission))

    def _wait(self) -> int:
        """Poll, since `checkpoint` runs in a signal handler, on top of this very loop."""
        while self._pid:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self._pid = None
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.1)
        return 0

    @staticmethod
    def _finish(status: int) -> None:
        if status:  # a return would show as COMPLETED
            sys.exit(status if status > 0 else 128 - status)


class _Executor(SlurmExecutor):
    """Submits through our own sbatch line, whose options outrank those in submitit's script."""

    def __init__(self, run: Run, spec: SlurmSpec, sbatch: Sequence[str], held: HeldJobs) -> None:
        path = f'PYTHONPATH={shlex.quote(str(run.code))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
        python = f"SUBMITIT_LOG_LEVEL=WARNING {path} exec {shlex.quote(sys.executable)}"
        super().__init__(run.submitit, spec.max_num_timeout, python=python)
        self._sbatch, self._held = sbatch, held

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        lines = super()._make_submission_file_text(command, uid).splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith("#SBATCH"))

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        # We call sbatch ourselves, for the clean environment; submitit only needs to read the id.
        return ["echo", "job", self._held.submit([*self._sbatch, str(submission_file_path)])]


def submit(run: Run, spec: SlurmSpec, submission: int, held: HeldJobs, link: Sequence[str]) -> str:
    """Submit the sbatch line of a link, with submitit's script in place of the proxy."""
    executor = _Executor(run, spec, link[: link.index(str(run.proxy))], held)
    # submitit counts a warning against max_num_timeout once most of this time has passed.
    minutes = (seconds(spec.sbatch_options.get("time", "0")) or 0) // 60
    executor.update_parameters(time=minutes, use_srun=False)
    executor.submit(FrozenTraining(str(run.path), submission))
    return held.ids[-1]
