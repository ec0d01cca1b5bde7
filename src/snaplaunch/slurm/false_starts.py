"""Why a job ended before it could record an attempt."""

from snaplaunch.runs.failures import NO_LOG, Failure, FailureKind
from snaplaunch.runs.folder import Run, last_lines
from snaplaunch.runs.history import Submission
from snaplaunch.slurm.commands import Job


def false_start(run: Run, submission: Submission, job: Job | None) -> Failure | None:
    """Return why a submission's last job failed, from its log and from `job` if that is known."""
    if job and job.state in ("CANCELLED", "COMPLETED", "PREEMPTED", "REQUEUED"):
        return None
    job_id, host = submission.job_ids[-1], job.host if job else None
    log = run.slurm_log(submission.first_log + len(submission.job_ids) - 1)
    if job and job.state == "FAILED" and not log.exists():
        message = f"job {job_id} {NO_LOG}, so the run folder is read-only or missing there"
        return Failure(FailureKind.SETUP, message, host=host)
    text = last_lines(log).strip()
    if not job and (not text or " CANCELLED AT " in text):
        return None
    ending = f"ended as {job.state}" if job else "ended"
    first_line = text.partition("\n")[0]
    message = f"job {job_id} {ending} before it could train" + (f": {first_line}" if text else "")
    return Failure(FailureKind.SETUP, message, host=host, details=text)
