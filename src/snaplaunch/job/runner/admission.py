"""Decide whether a start of training_cmd.sh may train, and take the lock if so."""

import os
import signal
from dataclasses import dataclass, replace
from functools import partial

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import Owner, current_job, this_process
from snaplaunch.common.retrying import Retrying
from snaplaunch.runs.attempts import PRUNED
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Action, History, Outcome, Submission
from snaplaunch.runs.lock import Lock
from snaplaunch.runs.state import LIVE
from snaplaunch.slurm import follow_ups
from snaplaunch.slurm.observer import lock_run, status_now

_LINK_TIMEOUT = 300  # seconds; a busy controller must not cost the chain a link
_LOCAL_TIMEOUT = 10


class NothingToDo(Exception):
    def __init__(self, reason: str, exit_status: int = 0) -> None:
        super().__init__(reason)
        self.exit_status = exit_status


@dataclass(frozen=True)
class Admission:
    lock: Lock
    owner: Owner
    history: History
    use_srun: bool


def as_link(submission: Submission) -> Owner:
    """Identify this process as part of the job that it is in, which is one of the submission's."""
    job = current_job()
    assert job
    return replace(
        this_process(),
        job_id=job[0],
        restart_count=job[1],
        cluster=submission.cluster,
        folder=submission.folder,
        shares_job=submission.pack is not None,
    )


def admit(
    run: Run, submission: int | None, is_link: bool, with_retries: Retrying, signals: list[int]
) -> Admission:
    """Check the history and lock the run. `submission` is None if the script is run by hand."""
    me = this_process()
    if is_link and current_job():
        me = as_link(with_retries(run.history).submission)
    use_srun = is_link or _fills_allocation(run)

    check = partial(_checked_history, run, submission, me)
    history = with_retries(check)  # first without the lock, to change nothing in vain
    if not history.attempts and with_retries(run.identity).after:
        with_retries(lambda: _await_parent(run, me, history.submission.number, signals))
    lock = with_retries(lambda: lock_run(run, me, _LINK_TIMEOUT if is_link else _LOCAL_TIMEOUT))
    try:
        return Admission(lock, me, with_retries(check), use_srun)
    except BaseException:
        lock.release()
        raise


def _await_parent(run: Run, me: Owner, submission: int, signals: list[int]) -> None:
    def is_wanted() -> bool:
        return not signals and not run.is_cancelled(submission)

    if reason := follow_ups.await_parent(run, me.job_id, is_wanted):
        raise NothingToDo(f"This run is cancelled: {reason}.", 1)
    if not is_wanted():
        raise NothingToDo(
            "It was stopped while it waited for the run that it follows.", 128 + signal.SIGTERM
        )


def _fills_allocation(run: Run) -> bool:
    """Whether a run started by hand uses the enclosing job's nodes, not just this machine."""
    spec = run.spec()
    if spec.nodes == 1:
        return False
    if int(os.environ.get("SLURM_JOB_NUM_NODES", "0")) >= spec.nodes:
        return True
    if spec.device == "cuda":
        raise Refusal(
            f"This run needs {spec.nodes} nodes. Run it inside such an allocation,",
            f"or use `snaplaunch launch resume={run.path.name}`.",
        )
    return False


def _checked_history(run: Run, submission: int | None, me: Owner) -> History:
    history = run.history()
    last = history.last_current_attempt
    if last and last.outcome == Outcome.FINISHED:
        raise NothingToDo(
            f"Already finished, at step {last.step}." if last.step else "Already finished."
        )
    if submission is None:
        status = status_now(run)
        if status.state in LIVE:
            raise Refusal(f"This run is {status.whereabouts}.")
        return history.submitted(
            on_slurm=False, max_steps=history.submission.max_steps, overrides=[], folder=run.path
        )
    recorded = me.job_id is None or me.job_id in history.submission.job_ids
    if submission != history.submission.number or not recorded:
        raise NothingToDo("This job is not part of the run's latest submission.")
    if run.is_cancelled(submission):
        raise NothingToDo("The run was cancelled.")
    if last and last.reason == PRUNED:
        raise NothingToDo("The trial was pruned.")
    if last and last.action == Action.GIVE_UP:
        raise NothingToDo("An earlier link has failed.")
    return history
