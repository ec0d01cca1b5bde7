"""Follow-ups in the queue. Each waits for its parent's jobs, and checks again as it starts."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.records import Unreadable
from snaplaunch.runs.folder import Run
from snaplaunch.runs.follow_ups import mark_cancelled, obstacle, parent_of
from snaplaunch.runs.state import State
from snaplaunch.slurm.commands import Slurm, SlurmError
from snaplaunch.slurm.watch import watch

_STALE_SECONDS = 15  # for which a node may not see how a job on another has ended


def cancel_those_of(endings: Mapping[Run, str]) -> int:
    """Cancel the queued follow-ups of these runs, and theirs, so that none waits for a node."""
    slurm, by_run = Slurm(), dict[Run, list[str]]()
    for job in (slurm.queue(os.getuid()) or {}).values():
        if job.pending and job.is_ours:
            by_run.setdefault(Run(Path(job.folder)), []).append(job.id)
    parents = {run: parent_of(run) for run in by_run}
    doomed = {Run(run.path.resolve()): ending for run, ending in endings.items()}
    ids: list[str] = []
    while more := [run for run, parent in parents.items() if parent in doomed]:
        for run in more:
            parent = parents.pop(run)
            assert parent
            with suppress(Unreadable, OSError):
                if not run.history().attempts:
                    mark_cancelled(run, parent.path, doomed[parent])
                    doomed[Run(run.path.resolve())] = "was cancelled"
                    ids += by_run[run]
    slurm.cancel(ids)
    return len(doomed) - len(endings)


def await_parent(run: Run, job_id: str | None, is_wanted: Callable[[], bool]) -> str | None:
    """Wait for the parent to finish. If it never will, cancel the run and return the reason."""
    after = run.identity().after
    assert after
    submission, start, seen = run.history().submission, time.monotonic(), None
    slurm, is_requeued = Slurm(submission.cluster), False
    if submission.pack:  # its job is other trials' too, and so is neither requeued nor cancelled
        submission, is_requeued = replace(submission, job_ids=[]), True
    parent = parent_of(run)
    for poll in watch([parent] if parent else []):
        if not is_wanted():
            break
        if poll is seen:
            continue
        seen, observer = poll, poll.observer
        status = poll.statuses[0] if parent and parent_of(run) == parent else None
        if status and status.state == State.FINISHED:
            return None
        ending = obstacle(status) if status else "is gone"
        may_be_stale = job_id and status and status.state == State.INTERRUPTED
        if ending and not (may_be_stale and time.monotonic() < start + _STALE_SECONDS):
            reason = mark_cancelled(run, Path(after.path), ending)
            with suppress(SlurmError):
                slurm.cancel([other for other in submission.job_ids if other != job_id])
                if job_id:
                    cancel_those_of({run: "was cancelled"})
            return reason
        if job_id and status and not is_requeued and (jobs := observer.jobs_of(status)):
            is_requeued = True  # the parent has more jobs by now. Wait for those in the queue
            slurm.requeue(job_id)
            slurm.update(job_id, Dependency="afterany:" + ":".join(job.id for job in jobs))
    return None
