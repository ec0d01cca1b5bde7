"""Tell who is alive, from this host's processes and one call of squeue."""

import functools
import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.processes import Alive, Owner, process_alive
from snaplaunch.runs.failures import Failure
from snaplaunch.runs.folder import Run, last_lines
from snaplaunch.runs.history import Attempt, Submission
from snaplaunch.runs.lock import Lock, holders, take
from snaplaunch.runs.packs import PackFolder
from snaplaunch.runs.state import Status, status_of
from snaplaunch.slurm.commands import Job, Slurm
from snaplaunch.slurm.endings import false_start, why_ended


class Observer:
    """A cached view of processes and jobs. Slurm is asked once, and only if a run needs it."""

    def __init__(self) -> None:
        self._queue = functools.cache(Slurm.queue)
        self._accounted = functools.cache(Slurm.accounted)
        self._pack_jobs = functools.cache(PackFolder.all_jobs)
        self._pack_failure = functools.cache(self._false_start_of_pack)
        self._live: dict[tuple[object, ...], list[Job] | None] = {}
        self._slurms: dict[tuple[str | None, str | None], Slurm] = {}
        self._by_folder: dict[tuple[Slurm, int], dict[Path, list[Job]]] = {}

    def slurm_of(self, record: Owner | Submission) -> Slurm:
        key = record.cluster, record.cluster_name
        if key not in self._slurms:
            self._slurms[key] = Slurm.of(record)
        return self._slurms[key]

    def _find(self, record: Owner | Submission, uid: int, ids: list[str]) -> list[Job] | None:
        """Return the record's jobs that Slurm still knows, or None if they cannot be seen."""
        slurm = self.slurm_of(record)
        queue = self._queue(slurm, uid)
        if queue is None:
            return None
        jobs = [
            queue[job_id] for job_id in ids if job_id in queue and _is_of(queue[job_id], record)
        ]
        if any(job.has_left for job in jobs) or (not jobs and _hides_jobs(slurm, uid)):
            return None
        return jobs

    def job_of(self, owner: Owner) -> Job | None:
        return next(iter(self._find(owner, owner.uid, [owner.job_id or ""]) or []), None)

    def alive(self, owner: Owner) -> Alive:
        if owner.job_id is None:
            verdict = process_alive(owner)
            if verdict is None and owner.enclosing_job:
                in_job = self.alive(owner.as_job(owner.enclosing_job))
                return False if in_job is False else None
            return verdict
        if owner.shares_job and process_alive(owner) is False:
            return False
        if (found := self._find(owner, owner.uid, [owner.job_id])) is None:
            return None
        job = found[0] if found else None
        if job is None or job.ended or job.pending:
            return False
        # While a requeued job is COMPLETING its count has risen, but its ranks may still be saving.
        return job.restart_count <= owner.restart_count or job.state == "COMPLETING"

    def live_jobs(self, submission: Submission) -> list[Job] | None:
        """The submission's jobs that have not ended, or None if they cannot be seen."""
        if not submission.job_ids:
            return []
        key = (submission.owner, submission.folder, *submission.job_ids)
        if key not in self._live:  # all the trials of a pack ask the same
            jobs = self._find(submission, submission.owner.uid, submission.job_ids)
            self._live[key] = jobs and [job for job in jobs if not job.ended]
        return self._live[key]

    def carrier(self, run: Run, submission: Submission) -> Submission:
        """Return a packed trial's submission with all the jobs that could take it."""
        return self._pack_jobs(PackFolder.of(run, submission)) or submission

    def why_unseen(self, submission: Submission) -> str:
        slurm, uid = self.slurm_of(submission), submission.owner.uid
        if self._queue(slurm, uid) is None:
            is_elsewhere = slurm.cluster and Slurm().settings()
            return (
                f"it is on the cluster {slurm.cluster}" if is_elsewhere else "Slurm does not answer"
            )
        if _hides_jobs(slurm, uid):
            return "Slurm hides other users' jobs here"
        return "another cluster has taken its job"

    def has_jobs(self, submission: Submission) -> Alive:
        jobs = self.live_jobs(submission)
        return None if jobs is None else bool(jobs)

    def job_folders(self, submission: Submission) -> list[Path]:
        return [Path(job.folder) for job in self.live_jobs(submission) or []]

    def last_job(self, submission: Submission) -> Job | None:
        """Return the submission's last job, from sacct if the queue has forgotten it."""
        last = submission.job_ids[-1]
        if queued := self._find(submission, submission.owner.uid, [last]):
            return queued[0]
        job = self._accounted(self.slurm_of(submission), last.partition("_")[0]).get(last)
        return job if job and _is_of(job, submission) else None

    def false_start(self, run: Run, submission: Submission) -> Failure | None:
        """Return why a submission's last job failed before it could record an attempt."""
        if submission.pack:
            return self._pack_failure(PackFolder.of(run, submission))
        log = run.slurm_log(submission.first_log + len(submission.job_ids) - 1)
        text = last_lines(log) if os.path.exists(log) else None
        return false_start(submission.job_ids[-1], self.last_job(submission), text)

    def _false_start_of_pack(self, folder: PackFolder) -> Failure | None:
        """Return why a job of a pack could start no more trials. Only errors lack our prefix."""
        for chain in folder.chains():
            logs = [folder.log(chain.number, link) for link in range(len(chain.job_ids))]
            link = max((at for at, log in enumerate(logs) if os.path.exists(log)), default=None)
            text = None
            if link is not None:
                text = re.split(r"(?m)^snaplaunch: .*\n", last_lines(logs[link]))[-1]
            ids = chain.job_ids[: (link or 0) + 1]
            if failure := false_start(ids[-1], self.last_job(replace(chain, job_ids=ids)), text):
                return failure
        return None

    def why_ended(self, run: Run, attempt: Attempt) -> tuple[str | None, Failure | None]:
        """Return why Slurm is ending or has ended an attempt's job, as a reason or as a failure."""
        job, states = self.job_of(attempt.owner), self.slurm_of(attempt.owner).node_states()
        return why_ended(attempt, job, states, last_lines(run.path / attempt.log))

    def jobs_of(self, status: Status) -> list[Job] | None:
        """A run's live jobs. A copy has none, whatever its history says."""
        is_copy = status.original or status.identity.fetched
        return [] if is_copy else self.live_jobs(status.carrier)

    def jobs_in(self, entry: Run, uid: int, slurm: Slurm) -> list[Job]:
        """Return the live jobs that would start a run or sweep at this path, recorded or not."""
        if (slurm, uid) not in self._by_folder:
            index = self._by_folder[slurm, uid] = defaultdict(list)
            for job in (self._queue(slurm, uid) or {}).values():
                if job.is_ours and not job.ended:
                    folder = Path(job.folder).resolve()
                    index[folder].append(job)
                    if folder.parent.name == "trials":
                        index[folder.parent.parent].append(job)
        return self._by_folder[slurm, uid].get(entry.path.resolve(), [])

    def jobs_named(self, name: str, run: Run, submission: Submission) -> list[Job]:
        """The waiting jobs of this name that work in a run's folder."""
        jobs = (self._queue(self.slurm_of(submission), submission.owner.uid) or {}).values()
        named = (job for job in jobs if job.name == name and job.pending)
        return [job for job in named if Path(job.folder).resolve() == run.path.resolve()]


def _is_of(job: Job, record: Owner | Submission) -> bool:
    """Whether a job is the record's, since Slurm reuses ids.

    A job of ours works in the folder of its run or sweep, wherever the nodes mount that.
    """
    return record.folder is None or Path(job.folder).name in Path(record.folder).parts[-3:]


def _hides_jobs(slurm: Slurm, uid: int) -> bool:
    return os.getuid() not in (0, uid) and "jobs" in slurm.settings().get("PrivateData", "jobs")


def alive_now(owner: Owner) -> Alive:
    return Observer().alive(owner)


def status_now(run: Run) -> Status:
    return status_of(run, Observer())


def lock_run(run: Run, me: Owner, timeout: float) -> Lock:
    """Lock a run. A copy need not wait for a holder that was copied from its original."""

    def alive(holder: Owner) -> Alive:
        verdict = alive_now(holder)
        original = verdict is not False and status_now(run).original
        return False if original and holder in holders(original.locks) else verdict

    return take(run.locks, me, alive, timeout)
