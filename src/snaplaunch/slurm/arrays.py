"""Job arrays, for the trials of a sweep that need one link each."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from snaplaunch.common.records import publishing, sync
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Submission
from snaplaunch.slurm.chain import sbatch


def array_command(
    sweep: Run,
    options: Mapping[str, str],
    table: Path,
    size: int,
    max_parallel: int | None,
    after: Sequence[str],
) -> list[str]:
    indices = f"0-{size - 1}" + (f"%{max_parallel}" if max_parallel else "")
    options = {**options, "array": indices}
    # A task moves to its trial's log at once. This one gets only what Slurm itself has to say.
    log = f"{sweep.arrays.relative_to(sweep.path)}/%A_%a.log"
    return [
        *sbatch(options, sweep.path, log, after),
        str(sweep.proxy),
        str(sweep.path),
        "--array",
        table.name,
    ]


def write_table(table: Path, tasks: Sequence[tuple[Run, Submission]]) -> None:
    """One line for each task, which slurm_job_proxy.sh reads."""
    table.parent.mkdir(exist_ok=True)
    with publishing(table) as partial, partial.open("w") as file:
        for trial, submission in tasks:
            log = trial.slurm_log(submission.first_log)
            print(trial.path.name, submission.number, log.name, file=file)
    sync(table.parent.parent)
