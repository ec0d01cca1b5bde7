"""Why Slurm ended a job, or is ending it."""

import re

from snaplaunch.common.processes import Owner
from snaplaunch.runs.attempts import TIME_LIMIT
from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.folder import Run, last_lines
from snaplaunch.runs.history import Attempt
from snaplaunch.slurm.commands import Job
from snaplaunch.slurm.observer import Observer

SCANCEL = "scancel"


def why_slurm_ended(run: Run, attempt: Attempt) -> tuple[str | None, Failure | None]:
    """Return why Slurm is ending or has ended a job, as a reason or as a failure."""
    observer = Observer()
    job, states = observer.job_of(attempt.owner), observer.slurm_of(attempt.owner).node_states()
    opening = f"snaplaunch: attempt {attempt.number}, "
    log = last_lines(run.path / attempt.log).rpartition(opening)[2]
    down = [host for host in attempt.hosts if re.match(r"down|fail|.*\*", states.get(host, ""))]
    down = down or re.findall(r"srun: error: Node failure on ([\w.-]+)", log)  # it may be back
    if down or (job and job.state == "NODE_FAIL"):
        # Where srun did not live to name the node, it was on that node, which is the first.
        return None, Failure(
            FailureKind.NODE, "the node went down", host=(down or attempt.hosts)[0]
        )
    excess = re.search(r".*error: .* exceeded (virtual )?memory limit.*", log)
    if excess or (job and job.state == "OUT_OF_MEMORY"):
        message = "Slurm killed the job for lack of memory"
        return None, Failure(FailureKind.OOM, message, details=excess[0] if excess else "")
    return account_of(job, attempt.owner), None


def account_of(job: Job | None, owner: Owner) -> str | None:
    """Return why Slurm is ending a job, or None if it is not or a failure is to blame."""
    if job is None or job.reason == "NodeDown":
        return None
    if job.state == "TIMEOUT" or job.reason == "TimeLimit":
        return TIME_LIMIT
    if job.state == "PREEMPTED" or job.was_preempted or job.restart_count > owner.restart_count:
        return "preempted or requeued"
    return SCANCEL if job.state in ("CANCELLED", "COMPLETING") else None
