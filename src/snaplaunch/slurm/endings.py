"""Why Slurm ended a job, or is ending it. These are pure functions of what it has said."""

import re
from collections.abc import Mapping

from snaplaunch.common.processes import Owner
from snaplaunch.runs.attempts import TIME_LIMIT
from snaplaunch.runs.failures import NO_LOG, Failure, FailureKind
from snaplaunch.runs.history import Attempt
from snaplaunch.slurm.commands import Job

SCANCEL, PREEMPTED = "scancel", "preempted or requeued"


def why_ended(
    attempt: Attempt, job: Job | None, node_states: Mapping[str, str], log: str
) -> tuple[str | None, Failure | None]:
    """Return why Slurm is ending or has ended an attempt's job, as a reason or as a failure."""
    log = log.rpartition(f"snaplaunch: attempt {attempt.number}, ")[2]
    down = [
        host for host in attempt.hosts if re.match(r"down|fail|.*\*", node_states.get(host, ""))
    ]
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
        return PREEMPTED
    return SCANCEL if job.state in ("CANCELLED", "COMPLETING") else None


def false_start(job_id: str, job: Job | None, log: str | None) -> Failure | None:
    """Return why a job failed before it could record an attempt. `log` is None if it has none."""
    if job and job.state in ("CANCELLED", "COMPLETED", "PREEMPTED", "REQUEUED"):
        return None
    host, text = job.host if job else None, (log or "").strip()
    if job and job.state == "FAILED" and log is None:
        message = f"job {job_id} {NO_LOG}, so the run folder is read-only or missing there"
        return Failure(FailureKind.SETUP, message, host=host)
    if not job and (not text or " CANCELLED AT " in text):
        return None
    ending = f"ended as {job.state}" if job else "ended"
    first_line = text.partition("\n")[0]
    message = f"job {job_id} {ending} before it could train" + (f": {first_line}" if text else "")
    return Failure(FailureKind.SETUP, message, host=host, details=text)
