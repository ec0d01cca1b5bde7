"""`executor=submitit`: submit one job that requeues itself, in place of a chain."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from submitit import SlurmExecutor

from snaplaunch.backends.requeuing import FrozenTraining
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.slurm.chain import HeldJobs
from snaplaunch.slurm.options import seconds


def _executor(run: Run, spec: SlurmSpec, sbatch: Sequence[str], held: HeldJobs) -> SlurmExecutor:
    """Return a submitit executor that submits through our own sbatch line.

    This overrides two private methods, because submitit has no public way to write its script
    without running sbatch, which we need to call held, in a clean environment and only once.
    """

    class Executor(SlurmExecutor):
        def _make_submission_file_text(self, command: str, uid: str) -> str:
            lines = super()._make_submission_file_text(command, uid).splitlines(keepends=True)
            return "".join(line for line in lines if not line.startswith("#SBATCH"))

        def _make_submission_command(self, submission_file_path: Path) -> list[str]:
            return ["echo", "job", held.submit([*sbatch, str(submission_file_path)])]

    path = f'PYTHONPATH={shlex.quote(str(run.own_code))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    python = f"SUBMITIT_LOG_LEVEL=WARNING {path} exec {shlex.quote(sys.executable)}"
    return Executor(run.submitit, spec.max_num_timeout, python=python)


def submit(run: Run, spec: SlurmSpec, submission: int, held: HeldJobs, link: Sequence[str]) -> str:
    """Submit the sbatch line of a link, with submitit's script in place of the proxy."""
    executor = _executor(run, spec, link[: link.index(str(run.proxy))], held)
    # submitit counts a warning against max_num_timeout once most of this time has passed.
    minutes = (seconds(spec.sbatch_options.get("time", "0")) or 0) // 60
    executor.update_parameters(time=minutes, use_srun=False)
    executor.submit(FrozenTraining(str(run.path), submission))
    return held.ids[-1]
