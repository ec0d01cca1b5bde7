"""Why Slurm ended a job, or is ending it."""

import re

from snaplaunch.common.processes import Owner
from snaplaunch.runs.attempts import TIME_LIMIT
from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Attempt
from snaplaunch.slurm.commands import Job, Slurm
from snaplaunch.slurm.observer import Observer

SCANCEL = "scancel"


def why_slurm_ended(run: Run, attempt: Attempt) -> tuple[str | None, Failure | None]:
    """Slurm's account of a job that it is ending or has ended: a reason, or a failure."""
    job = Observer().job_of(attempt.owner)
    states = Slurm(attempt.owner.cluster).node_states()
    down = [host for host in attempt.hosts if re.match(r"down|fail|.*\*", states.get(host, ""))]
    down = down or _failed_nodes_in_log(run, attempt)  # it may be back already
    if down or (job and job.state == "NODE_FAIL"):
        # Where srun did not live to name the node, it was on that node, which is the first.
        return None, Failure(
            FailureKind.NODE, "the node went down", host=(down or attempt.hosts)[0]
        )
    if job and job.state == "OUT_OF_MEMORY":
        return None, Failure(FailureKind.OOM, "Slurm killed the job for lack of memory")
    return account_of(job, attempt.owner), None


def account_of(job: Job | None, owner: Owner) -> str | None:
    """Why Slurm is ending a job, if it is and no failure is to blame."""
    if job is None or job.reason == "NodeDown":
        return None
    if job.state == "TIMEOUT" or job.reason == "TimeLimit":
        return TIME_LIMIT
    if job.state == "PREEMPTED" or job.restart_count > owner.restart_count:
        return "preempted or requeued"
    return SCANCEL if job.state in ("CANCELLED", "COMPLETING") else None


def _failed_nodes_in_log(run: Run, attempt: Attempt) -> list[str]:
    try:
        with (run.path / attempt.log).open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - 16384))
            text = log.read().decode(errors="replace")
    except OSError:
        return []
    own_part = text.rpartition(f"snaplaunch: attempt {attempt.number}, ")[2]
    return re.findall(r"srun: error: Node failure on ([\w.-]+)", own_part)
