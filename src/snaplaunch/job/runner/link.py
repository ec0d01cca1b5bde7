"""What a link does for its chain: growing it, ending it, and moving it to other nodes."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.processes import Owner
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.slurm import bad_nodes, chain
from snaplaunch.slurm.commands import Slurm, SlurmError
from snaplaunch.slurm.endings import SCANCEL, account_of
from snaplaunch.slurm.observer import Observer

_LONGEST_OUTAGE = 12 * 3600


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
        if owed := [job_id for job_id in later if job_id in self.unreleased]:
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
                record(history.with_jobs(later))
                self.unreleased.extend(later)
            self.unreleased.clear()
            if "mail-type" in self.spec.sbatch_options:
                self.slurm.update(self.job_id, MailType="NONE")
        self._pass_on_waiters(later, own=submission.job_ids)

    def _is_cancelled(self) -> bool:
        return account_of(Observer().job_of(self.owner), self.owner) == SCANCEL

    def _pass_on_waiters(self, later: list[str], own: list[str]) -> None:
        """Make the jobs that wait for this run wait for its new links too."""
        for job in (self.slurm.queue(os.getuid()) or {}).values():
            extended = chain.extended_dependency(job.dependency, self.job_id, later)
            is_another = job.pending and job.id not in (*own, *later)
            if extended and is_another and Run(Path(job.folder)).exists():
                self.slurm.update(job.id, Dependency=extended)

    def end_chain(self, history: History) -> None:
        later = self.successors(history)
        if later and (events := self.spec.sbatch_options.get("mail-type")):
            # The mail should tell how the run ended, not that a spare link was cancelled.
            self.slurm.update(later[-1], MailType="NONE")
            mail = {"MailType": chain.mail_events(events, first=False, last=True) or "NONE"}
            if user := self.spec.sbatch_options.get("mail-user"):
                mail["MailUser"] = user
            self.slurm.update(self.job_id, **mail)
        # Also cancel any successor that was queued but not recorded, and so would stay held.
        is_alone = not history.submission.pack  # a pack's other chains work in this folder too
        here = Observer().jobs_in(self.run, self.owner.uid, self.slurm) if is_alone else []
        strays = [job.id for job in here if job.held and job.id not in later]
        self.slurm.cancel([*later, *strays])

    def avoid_bad_nodes(self, history: History) -> None:
        """Set which nodes the waiting links exclude."""
        if (excluded := bad_nodes.excluded_nodes(history, self.spec)) is not None:
            for job in Observer().live_jobs(history.submission) or []:
                if job.state != "RUNNING":
                    self.slurm.update(job.id, ExcNodeList=excluded)

    def can_leave(self, host: str, history: History) -> bool:
        """Whether the run could go on in another allocation, without this node."""
        has_next = "no-requeue" not in self.spec.sbatch_options or self.successors(history)
        return bool(has_next) and bad_nodes.can_spare(host, history, self.spec)

    def move(self, history: History) -> None:
        """Go back to the queue, so that a bad node does not cost the chain a link."""
        if "no-requeue" not in self.spec.sbatch_options:
            excluded = bad_nodes.excluded_nodes(history, self.spec) or ""
            self.slurm.requeue(self.job_id)
            self.slurm.update(self.job_id, ExcNodeList=excluded)  # a running job would refuse that

    def wait_for_controller(
        self, say: Callable[[str], None], is_wanted: Callable[[], bool]
    ) -> None:
        """Wait for the controller, which srun and sbatch need. No job is ended while it is down."""
        deadline, is_told = time.monotonic() + _LONGEST_OUTAGE, False
        while is_wanted() and time.monotonic() < deadline and self.slurm.is_away(self.job_id):
            if not is_told:
                say("waiting for Slurm's controller, which does not answer.")
            is_told = True
            time.sleep(5)


class SharedLink(Link):
    """A packed trial's view of its job. The job tends its chain itself, for all its trials."""

    def successors(self, history: History) -> list[str]:
        return []

    def grow(self, history: History, record: Callable[[History], None]) -> None:
        pass

    def end_chain(self, history: History) -> None:
        pass

    def avoid_bad_nodes(self, history: History) -> None:
        pass

    def move(self, history: History) -> None:
        pass
