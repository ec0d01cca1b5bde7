"""Stop runs: by asking them to save, or by force."""

import os
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import process_alive, this_process
from snaplaunch.common.records import sync
from snaplaunch.common.wording import os_error
from snaplaunch.job.verdict.closing import close
from snaplaunch.runs import advice
from snaplaunch.runs.attempts import CANCELLED
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Action, Outcome
from snaplaunch.runs.lock import seize
from snaplaunch.runs.old_formats import REVIEW_JOB
from snaplaunch.runs.packs import PackFolder
from snaplaunch.runs.state import State, Status, status_of
from snaplaunch.slurm import follow_ups, leftovers
from snaplaunch.slurm.commands import Slurm, SlurmError
from snaplaunch.slurm.observer import Observer
from snaplaunch.slurm.watch import watch

_SAVE_TIMEOUT = {State.RUNNING: 300, State.UNKNOWN: 15}  # seconds to wait for a run to save


@dataclass
class Cancellation:
    stopped: list[Status] = field(default_factory=list)  # the new status of each live run
    strays: int = 0  # jobs that earlier commands had left behind
    follow_ups: int = 0  # runs that were queued behind the cancelled ones
    warnings: list[str] = field(default_factory=list)


def cancel_runs(runs: Sequence[Run], force: bool) -> Cancellation:
    if closed := [run for run in map(advice.check_is_here, runs) if advice.if_not_ours(run)]:
        raise Refusal(f"Cannot cancel {closed[0].path}, because you may not write to it.")
    result, observer = Cancellation(), Observer()
    statuses = [status_of(run, observer) for run in runs]
    live = [status for status in statuses if status.is_live]
    to_cancel: dict[Slurm, list[str]] = defaultdict(list)
    unreached: list[Run] = []
    for status in live:
        is_marked = _mark(status, result)
        if not is_marked:
            _signal_runner(status)
        if status.pack:  # its job is other trials' too
            unreached += [] if is_marked else [status.run]
            continue
        slurm = observer.slurm_of(status.history.submission)
        if status.history.submission.job_ids:
            reviews = observer.jobs_named(REVIEW_JOB, status.run, status.history.submission)
            to_cancel[slurm] += [job.id for job in reviews]
        to_cancel[slurm] += _job_ids(status, observer, spare_training=is_marked and not force)
    try:
        if on_slurm := [status.run for status in live if status.carrier.job_ids]:
            result.follow_ups = follow_ups.cancel_those_of(dict.fromkeys(on_slurm, "was cancelled"))
        for slurm, ids in to_cancel.items():
            slurm.cancel(ids)
        unreached = _cancel_idle_packs(live, unreached, observer)
        result.strays = _cancel_strays(statuses, force)
    except SlurmError as error:
        result.warnings.append(f"scancel failed, so cancel again when Slurm answers: {error}")

    if force:
        for run in runs:
            _free(run)
    else:
        saving = (status.run for status in live if status.state in _SAVE_TIMEOUT)
        _wait_until_saved([run for run in saving if run not in unreached])
    observer = Observer()
    result.stopped = [status_of(status.run, observer) for status in live]
    return result


def _mark(status: Status, result: Cancellation) -> bool:
    """Create the cancel marker, which the runner and any later link check.

    Return whether it exists.
    """
    marker = status.run.cancel_marker(status.history.submission.number)
    try:
        marker.touch()
        sync(marker.parent)
    except PermissionError:
        raise
    except OSError as error:
        result.warnings.append(f"{os_error(error, status.run.path)}.")
        return marker.exists()
    return True


def _signal_runner(status: Status) -> None:
    attempt = status.history.open_attempt
    if attempt and not attempt.owner.job_id and process_alive(attempt.owner):
        with suppress(ProcessLookupError):
            os.kill(attempt.owner.pid, signal.SIGTERM)


def _job_ids(status: Status, observer: Observer, spare_training: bool) -> list[str]:
    """Return the ids of the jobs to cancel.

    The one that is training may be spared, since scancel would leave it only seconds to save.
    """
    attempt, jobs = status.history.open_attempt, observer.jobs_of(status)
    spared = (
        attempt.owner.job_id if spare_training and attempt and status.state != State.QUEUED else ""
    )
    submission = status.history.submission
    if jobs is None and submission.owner.uid != os.getuid():  # those ids may now be our own jobs'
        return []
    ids = submission.job_ids if jobs is None else [job.id for job in jobs]
    return [job_id for job_id in ids if job_id != spared]


def _cancel_idle_packs(
    cancelled: Sequence[Status], unmarked: Sequence[Run], observer: Observer
) -> list[Run]:
    """Cancel the jobs of packs that have no trial left. Return the unmarked trials that go on.

    A running job is left to end by itself, unless a trial has no marker to stop it.
    """
    runs, going_on = {status.run for status in cancelled}, list(unmarked)
    packed = {PackFolder.of(s.run, s.pack): s for s in cancelled if s.pack and not s.original}
    for folder, status in packed.items():
        others = (status_of(run, observer) for run in folder.sweep.trial_runs() if run not in runs)
        if not any(other.is_live and folder.is_due(other.run, other.history) for other in others):
            own = [run for run in going_on if run.path.parent == folder.sweep.trials]
            leftovers.cancel(job for job in observer.jobs_of(status) or [] if job.pending or own)
            going_on = [run for run in going_on if run not in own]
    return going_on


def _cancel_strays(statuses: Sequence[Status], force: bool) -> int:
    observer, by_entry = Observer(), defaultdict(list)
    for status in statuses:
        by_entry[status.run.release_root()].append(status_of(status.run, observer))
    jobs = [
        job
        for entry, known in by_entry.items()
        for job in leftovers.stray_jobs(entry, known, observer)
    ]
    # Its records name no job.
    for damaged in (status for status in statuses if status.problem and force):
        jobs += observer.jobs_in(damaged.run, os.getuid(), Slurm())
    leftovers.cancel(jobs)
    return len(jobs)


def _wait_until_saved(runs: Sequence[Run]) -> None:
    start = time.monotonic()
    for poll in watch(runs):
        waited = time.monotonic() - start
        if all(waited >= _SAVE_TIMEOUT.get(status.state, 0) for status in poll.statuses):
            return


def _free(run: Run) -> None:
    """Seize the run's lock and close its open attempt.

    A runner that is still alive notices, and ends its ranks without saving.
    """
    with seize(run.locks, this_process()):
        status = status_of(run, Observer())
        if attempt := status.history.open_attempt:
            run.attempt(attempt.number).flag("abort")
            closed = close(run, run.spec(), attempt, vanished=True)
            if closed.outcome != Outcome.FINISHED:
                closed = replace(
                    closed, outcome=Outcome.INTERRUPTED, reason=CANCELLED, failure=None
                )
                closed = replace(closed, action=Action.HAND_OVER)
            run.write_history(status.history.with_attempt(closed))
