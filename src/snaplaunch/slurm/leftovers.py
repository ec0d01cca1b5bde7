"""Jobs that a command left behind when it was cut short, or when Slurm was unreachable.

Jobs are submitted held, recorded, and then released. So a *held* job is on record and lacks only
its release, and a *stray* is one that no live submission has on record. A stray never trains, but
if it is held it stays in the queue for ever.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.packs import PackFolder
from snaplaunch.runs.state import LIVE, State, Status, status_of
from snaplaunch.slurm.commands import Job, Slurm
from snaplaunch.slurm.observer import Observer


def held_jobs(status: Status, observer: Observer) -> list[Job]:
    """A queued run's jobs that nobody is going to release."""
    jobs = observer.jobs_of(status) if status.state == State.QUEUED else None
    held = [job for job in jobs or [] if job.held]
    return held if held and not observer.alive(status.history.submission.owner) else []


def stray_jobs(
    entry: Run, known: Sequence[Status], observer: Observer, *, on_slurm: bool = False
) -> list[Job]:
    """The strays of a run or sweep, or of one that used to have its path.

    `known` are statuses of some of its runs. They, and `on_slurm`, tell which queues to search.
    """
    queues = _queues(known, observer)
    if on_slurm:
        queues.add((os.getuid(), Slurm()))
    jobs = [job for queue in queues for job in observer.jobs_in(entry, *queue) if job.pending]
    if not _unneeded(jobs, known, observer):
        return []
    # The records are read after the queue, so that a job is never newer than they are.
    runs = catalog.runs_in(entry) if entry.meta.is_dir() else []
    statuses = [status_of(run, observer) for run in runs]
    if any(map(_may_be_submitting, statuses)):
        return []
    return _unneeded(jobs, statuses, observer)


def lasting_strays(entry: Run, known: Sequence[Status], observer: Observer) -> list[Job]:
    """Like `stray_jobs`, without the successors that a job is about to cancel as it ends."""
    strays = stray_jobs(entry, known, observer)
    queues = _queues(known, observer) if strays else ()
    is_ending = any(not job.pending for at in queues for job in observer.jobs_in(entry, *at))
    return [job for job in strays if job.held or not is_ending]


def _queues(known: Sequence[Status], observer: Observer) -> set[tuple[int, Slurm]]:
    submissions = (submission for status in known for submission in status.history.submissions)
    return {(own.owner.uid, observer.slurm_of(own)) for own in submissions if own.on_slurm}


def _unneeded(jobs: list[Job], statuses: Sequence[Status], observer: Observer) -> list[Job]:
    needed: set[str] = set()
    live = (status for status in statuses if status.is_live)
    # One trial stands for its whole pack.
    for status in {status.carrier.pack or status.run: status for status in live}.values():
        needed.update(status.carrier.job_ids)
        if not all(job.pending for job in observer.jobs_of(status) or []):
            # A running link may be queueing its successor just now.
            folder = os.path.realpath(
                (status.run.release_root() if status.pack else status.run).path
            )
            needed.update(job.id for job in jobs if os.path.realpath(job.folder) == folder)
    return [job for job in jobs if job.id not in needed]


def _may_be_submitting(status: Status) -> bool:
    if status.problem:
        return True
    submission = status.carrier
    return status.state in LIVE and submission.on_slurm and not submission.job_ids


def spare_jobs(folder: PackFolder, observer: Observer) -> list[Job]:
    """Return a pack's waiting jobs, except those behind a job that runs."""
    chains = (observer.live_jobs(chain) or [] for chain in folder.chains())
    return [job for jobs in chains if all(job.pending for job in jobs) for job in jobs]


def cancel(jobs: Iterable[Job], *, only_waiting: bool = False) -> None:
    for slurm, ids in _by_cluster(jobs).items():
        slurm.cancel(ids, only_waiting=only_waiting)


def release(jobs: Iterable[Job]) -> None:
    for slurm, ids in _by_cluster(jobs).items():
        slurm.release(ids)


def _by_cluster(jobs: Iterable[Job]) -> dict[Slurm, list[str]]:
    groups = defaultdict(list)
    for job in sorted(set(jobs), key=lambda job: int(job.id.partition("_")[0])):
        groups[Slurm(job.cluster)].append(job.id)
    return groups
