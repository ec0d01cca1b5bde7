"""What a link does for its chain: growing it, ending it, and learning why it stopped."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.backends import chain
from snaplaunch.backends.observer import Observer
from snaplaunch.backends.slurm import Job, Slurm, SlurmError
from snaplaunch.common.processes import Owner
from snaplaunch.runs.attempts import TIME_LIMIT
from snaplaunch.runs.failures import Failure
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Attempt, History
from snaplaunch.runs.spec import SlurmSpec

_SCANCEL = "scancel"


@dataclass(frozen=True)
class Link:
    run: Run
    spec: SlurmSpec
    owner: Owner
    slurm: Slurm
    unreleased: list[str] = field(default_factory=list)  # successors that Slurm kept held

    @property
    def job_id(self) -> str:
        assert self.owner.job_id
        return self.owner.job_id

    def successors(self, history: History) -> list[str]:
        """The later links that are still in the queue, or all of them if Slurm does not say."""
        ids = history.submission.job_ids
        later = ids[ids.index(self.job_id) + 1 :]
        live = Observer().live_jobs(history.submission) if later else []
        return later if live is None else [job.id for job in live if job.id in later]

    def grow(self, history: History, record: Callable[[History], None]) -> None:
        """Keep one successor queued, for `job_sequence_length=auto`."""
        if self.spec.max_links <= self.spec.links:
            return
        submission = history.submission
        later = self.successors(history)
        if owed := [each for each in later if each in self.unreleased]:
            self.slurm.release(owed)
        self.unreleased.clear()
        if not later and len(submission.job_ids) < self.spec.max_links:
            if self._is_cancelled():  # along with its successor, as by `scancel --user`
                return
            command = chain.link_command(
                self.run, self.spec, submission, len(submission.job_ids), [self.job_id]
            )
            with chain.all_or_nothing(self.run.path, submission.cluster) as held:
                later = [held.submit(command)]
                if self._is_cancelled():
                    raise SlurmError("This link was cancelled.")
                record(history.with_jobs(later, submission.cluster))
                self.unreleased.extend(later)
            self.unreleased.clear()
            if "mail-type" in self.spec.sbatch_options:
                self.slurm.update(self.job_id, MailType="NONE")
        self._pass_on_waiters(later, own=submission.job_ids)

    def _is_cancelled(self) -> bool:
        return _account(Observer().job_of(self.owner), self.owner) == _SCANCEL

    def _pass_on_waiters(self, later: list[str], own: list[str]) -> None:
        """Jobs that wait for this run must also wait for the links that it has gained."""
        for job in (self.slurm.queue(os.getuid()) or {}).values():
            awaited = re.findall(r"afterany:(\d+(?:_[\d*]+)?)", job.dependency)
            is_ours = job.pending and Run(Path(job.folder)).exists()
            if (
                is_ours
                and self.job_id in awaited
                and job.id not in (*own, *later)
                and set(later) - set(awaited)
            ):
                ids = (each.removesuffix("_*") for each in dict.fromkeys([*awaited, *later]))
                self.slurm.update(job.id, Dependency="afterany:" + ":".join(ids))

    def end_chain(self, history: History) -> None:
        later = self.successors(history)
        if later and (events := self.spec.sbatch_options.get("mail-type")):
            # The mail should tell how the run ended, not that a spare link was cancelled.
            self.slurm.update(later[-1], MailType="NONE")
            mail = {"MailType": chain.mail_events(events, first=False, last=True) or "NONE"}
            if user := self.spec.sbatch_options.get("mail-user"):
                mail["MailUser"] = user
            self.slurm.update(self.job_id, **mail)
        # With any successor that was queued but not recorded, and so would stay held.
        here = Observer().jobs_in(self.run, self.owner.uid, self.slurm.cluster)
        strays = [job.id for job in here if job.held and job.id not in later]
        self.slurm.cancel([*later, *strays])

    def avoid_bad_nodes(self, history: History) -> None:
        if (excluded := chain.excluded_nodes(history, self.spec, self.slurm)) is not None:
            for job_id in (self.job_id, *self.successors(history)):  # ours may have been requeued
                self.slurm.update(job_id, ExcNodeList=excluded)


def why_slurm_ended(run: Run, attempt: Attempt) -> tuple[str | None, Failure | None]:
    """Slurm's account of a job that it is ending or has ended: a reason, or a failure."""
    job = Observer().job_of(attempt.owner)
    states = Slurm(attempt.owner.cluster).node_states()
    down = [host for host in attempt.hosts if re.match(r"down|fail|.*\*", states.get(host, ""))]
    down = down or _failed_nodes_in_log(run, attempt)  # it may be back already
    if down or (job and job.state == "NODE_FAIL"):
        # Where srun did not live to name the node, it was on that node, which is the first.
        return None, Failure("node", "the node went down", host=(down or attempt.hosts)[0])
    if job and job.state == "OUT_OF_MEMORY":
        return None, Failure("oom", "Slurm killed the job for lack of memory")
    return _account(job, attempt.owner), None


def _account(job: Job | None, owner: Owner) -> str | None:
    """Why Slurm is ending a job, if it is and no failure is to blame."""
    if job is None or job.reason == "NodeDown":
        return None
    if job.state == "TIMEOUT" or job.reason == "TimeLimit":
        return TIME_LIMIT
    if job.state == "PREEMPTED" or job.restart_count > owner.restart_count:
        return "preempted or requeued"
    return _SCANCEL if job.state in ("CANCELLED", "COMPLETING") else None


def _failed_nodes_in_log(run: Run, attempt: Attempt) -> list[str]:
    try:
        with (run.path / attempt.log).open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - 16384))
            text = log.read().decode(errors="replace")
    except OSError:
        return []
    own_part = text.rpartition(f"snaplaunch: attempt {attempt.number}, ")[2]
    return re.findall(r"srun: error: Node failure on ([\w.-]+)", own_part)
