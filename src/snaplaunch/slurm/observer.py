"""Tell who is alive, from this host's processes and one call of squeue."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.processes import Alive, Owner, process_alive
from snaplaunch.runs.claim import Claim, holders, take
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Submission
from snaplaunch.runs.state import Status, status_of
from snaplaunch.slurm.commands import Job, Slurm


class Observer:
    """One moment's view. Slurm is asked once, and only if a run needs it."""

    def __init__(self) -> None:
        self._queues: dict[tuple[int, str | None], dict[str, Job] | None] = {}
        self._by_folder: dict[tuple[int, str | None], dict[Path, list[Job]]] = {}

    def _queue(self, uid: int, cluster: str | None) -> dict[str, Job] | None:
        if (uid, cluster) not in self._queues:
            self._queues[uid, cluster] = Slurm(cluster).queue(uid)
        return self._queues[uid, cluster]

    def job_of(self, owner: Owner) -> Job | None:
        return (self._queue(owner.uid, owner.cluster) or {}).get(owner.job_id or "")

    def alive(self, owner: Owner) -> Alive:
        if owner.job_id is None:
            verdict = process_alive(owner)
            if verdict is None and owner.enclosing_job:
                in_job = self.alive(
                    replace(owner, job_id=owner.enclosing_job, restart_count=1 << 30)
                )
                return False if in_job is False else None
            return verdict
        if self._queue(owner.uid, owner.cluster) is None:
            return None
        job = self.job_of(owner)
        if job is None or job.ended or job.pending:
            return False
        # While a requeued job is COMPLETING its count has risen, but its ranks may still be saving.
        return job.restart_count <= owner.restart_count or job.state == "COMPLETING"

    def live_jobs(self, submission: Submission) -> list[Job] | None:
        """The submission's jobs that have not ended, or None if Slurm does not answer."""
        if not submission.job_ids:
            return []
        queue = self._queue(submission.owner.uid, submission.cluster)
        if queue is None:
            return None
        return [
            queue[each] for each in submission.job_ids if each in queue and not queue[each].ended
        ]

    def has_jobs(self, submission: Submission) -> Alive:
        jobs = self.live_jobs(submission)
        return None if jobs is None else bool(jobs)

    def job_folders(self, submission: Submission) -> list[Path]:
        return [Path(job.folder) for job in self.live_jobs(submission) or []]

    def jobs_of(self, status: Status) -> list[Job] | None:
        """A run's live jobs. A copy has none, whatever its history says."""
        return [] if status.original else self.live_jobs(status.history.submission)

    def jobs_in(self, entry: Run, uid: int, cluster: str | None) -> list[Job]:
        """The live jobs that would start a run or sweep at this path, on its record or not."""
        if (uid, cluster) not in self._by_folder:
            index = self._by_folder[uid, cluster] = defaultdict(list)
            for job in (self._queue(uid, cluster) or {}).values():
                if job.is_ours and not job.ended:
                    folder = Path(job.folder).resolve()
                    index[folder].append(job)
                    if folder.parent.name == "trials":
                        index[folder.parent.parent].append(job)
        return self._by_folder[uid, cluster].get(entry.path.resolve(), [])


def alive_now(owner: Owner) -> Alive:
    return Observer().alive(owner)


def status_now(run: Run) -> Status:
    return status_of(run, Observer())


def claim_run(run: Run, me: Owner, patience: float) -> Claim:
    """Claim a run. A copy need not wait for a holder that came along from its original."""

    def alive(holder: Owner) -> Alive:
        verdict = alive_now(holder)
        original = verdict is not False and status_now(run).original
        return False if original and holder in holders(original.claims) else verdict

    return take(run.claims, me, alive, patience)
