"""What a run is, and what has happened to it."""

import math
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from snaplaunch.client import Spent
from snaplaunch.common.processes import Owner, this_process
from snaplaunch.common.records import Word
from snaplaunch.runs.checks import Check
from snaplaunch.runs.failures import Failure

_UNSEEN = 30  # seconds that an attempt may have lived on after its runner's last report


class Outcome(Word):
    """How an attempt ended, or one rank of it."""

    FINISHED = "finished"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class Action(Word):
    """What the recovery policy chose after an attempt."""

    DONE = "done"
    RESTART = "restart"  # start a new attempt from the checkpoint, in this allocation
    SHRINK = "shrink"  # the same, with a smaller micro-batch
    MOVE = "move"  # to an allocation without the host that failed
    HAND_OVER = "hand over"  # to the next link, or to a later resume
    GIVE_UP = "give up"


class Saves(Word):
    """Where a program saves the state from which its next attempt resumes."""

    WITH_US = "with us"  # in output/checkpoints
    BY_ITSELF = "by itself"  # in files that `script_checkpoint` matches
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Parent:
    """The run or sweep of `after_run`."""

    path: str
    relative: str  # to the follow-up
    created: float  # which tells it from a later run at its path
    init: str | None = None  # the path in it that `init_from` names: "." for its last checkpoint


@dataclass(frozen=True)
class Fetched:
    """Where a copy is from, and how its run stood then. Only there could that be found out."""

    remote: str
    time: float
    state: str = ""  # a sweep has none
    false_start: Failure | None = None


@dataclass(frozen=True)
class Identity:
    """Written at launch for a run or a sweep, and again only when a trial is drawn."""

    name: str
    experiment_name: str
    created: float
    is_sweep: bool = False
    swept: dict[str, Any] = field(default_factory=dict)
    masked: list[str] = field(default_factory=list)
    init_from: str | None = None
    code_from: str | None = None
    after: Parent | None = None
    forked: str | None = None  # the run that this one continues
    awaits_draw: bool = False  # a TPE trial gets its config only when a slot takes it
    refusal: str | None = None  # why the point that it drew could not be planned
    fetched: Fetched | None = None

    @property
    def has_config(self) -> bool:
        return not (self.awaits_draw or self.refusal)

    @property
    def seed(self) -> int:
        """A number of 32 bits that is this run's own."""
        return zlib.crc32(f"{self.name} {self.created}".encode(errors="replace"))


@dataclass(frozen=True)
class Submission:
    """One request to train: the launch, a resume, or training_cmd.sh run by hand."""

    number: int
    time: float
    owner: Owner
    on_slurm: bool
    max_steps: int | None
    overrides: list[str] = field(default_factory=list)
    job_ids: list[str] = field(default_factory=list)
    cluster: str | None = None  # set if Slurm's commands need it, as after `sbatch --clusters`
    cluster_name: str | None = None
    first_log: int = 0
    folder: str | None = None  # where the run was at the time
    pack: str | None = None  # if set, a trial's `job_ids` are the jobs that have taken it so far

    @property
    def keys(self) -> list[str]:
        """The config keys that its overrides changed."""
        return [line.partition("=")[0].lstrip("+~") for line in self.overrides]


@dataclass(frozen=True)
class Gpu:
    """What nvidia-smi has said of one GPU during an attempt. Memory is in bytes."""

    uuid: str
    use: float  # the mean share of the time in which it computed
    first_memory: int
    peak_memory: int
    total_memory: int


@dataclass(frozen=True)
class GpuUse:
    """All of an attempt's GPUs: their mean use, and the memory of the fullest."""

    use: float
    peak_memory: int
    total_memory: int

    @classmethod
    def of(cls, gpus: Sequence[Gpu]) -> "GpuUse | None":
        if not gpus:
            return None
        fullest = max(gpus, key=lambda gpu: gpu.peak_memory / gpu.total_memory)
        mean = sum(gpu.use for gpu in gpus) / len(gpus)
        return cls(mean, fullest.peak_memory, fullest.total_memory)


@dataclass(frozen=True)
class Progress:
    """How far an attempt has come. The runner rewrites it while the attempt lives."""

    attempt: int
    time: float
    start_step: int
    step: int
    saved_step: int
    max_steps: int | None = None
    training_since: float | None = None
    caveats: list[str] = field(default_factory=list)
    steps_per_second: float | None = None
    gpus: GpuUse | None = None
    gpu_count: int | None = None
    spent: Spent | None = None
    hung_since: float | None = None
    unwritten_from: int | None = None
    check: Check | None = None


@dataclass(frozen=True)
class Attempt:
    """One start of the ranks. `outcome` is None until someone has judged it."""

    number: int
    submission: int
    owner: Owner
    hosts: list[str]
    ranks: int
    log: str
    started: float
    start_step: int
    step: int
    saved_step: int
    max_steps: int | None = None
    training_since: float | None = None
    last_seen: float | None = None
    ended: float | None = None
    outcome: Outcome | None = None
    reason: str = ""
    failure: Failure | None = None
    progressed: bool = False
    lost_allocation: bool = False
    action: Action | None = None
    micro_batch_size: int | None = None
    threads: int | None = None  # of each rank
    trouble: str = ""  # what went wrong beside the training, such as a full disk
    saves: Saves | None = None  # known once it has ended
    own_checkpoint_time: float = 0  # of the newest that `script_checkpoint` matched at its start
    caveats: list[str] = field(default_factory=list)  # why an adapter cannot resume it exactly
    steps_per_second: float | None = None  # after its first step, with validation and saving
    gpus: GpuUse | None = None
    gpu_count: int | None = None  # on all nodes
    spent: Spent | None = None  # by rank 0
    hung_since: float | None = None  # its last sign of life, if it was ended as hung
    unwritten_from: int | None = None  # the first step whose metrics the disk has not taken
    changed_packages: list[str] = field(default_factory=list)  # since the launch
    mismatches: list[str] = field(default_factory=list)  # changes that the ranks met
    check: Check | None = None  # of its resume
    opening: dict[str, list[int]] = field(default_factory=dict)  # see `runs.openings`

    @property
    def ending(self) -> str:
        if self.failure:
            return self.failure.headline
        if self.outcome is None:
            return "its runner vanished"
        return f"{self.outcome} ({self.reason})" if self.reason else self.outcome

    @property
    def unsaved(self) -> str:
        """A sentence on where a resume starts, if this attempt was stopped and saved nothing."""
        if self.outcome != Outcome.INTERRUPTED:
            return ""
        if self.saves == Saves.BY_ITSELF and not self.progressed:
            start = "its earlier one" if self.own_checkpoint_time else "the beginning"
            return f"The script saved no checkpoint, so a resume goes on from {start}."
        kept = self.saved_step or self.start_step
        if self.saves == Saves.WITH_US and (kept < self.step or not kept):
            return f"The stop saved nothing, so a resume goes on from step {kept}."
        return ""

    def at(self, progress: Progress | None) -> "Attempt":
        if progress is None or progress.attempt != self.number:
            return self
        return replace(
            self,
            start_step=progress.start_step,
            step=progress.step,
            saved_step=progress.saved_step,
            max_steps=progress.max_steps or self.max_steps,
            training_since=progress.training_since,
            caveats=progress.caveats,
            steps_per_second=progress.steps_per_second,
            gpus=progress.gpus,
            gpu_count=progress.gpu_count,
            spent=progress.spent,
            hung_since=progress.hung_since,
            unwritten_from=progress.unwritten_from,
            check=progress.check,
            last_seen=progress.time,
        )


@dataclass(frozen=True)
class History:
    """A run's submissions and attempts. Only the holder of the lock writes it."""

    submissions: list[Submission] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    micro_batch_cap: int | None = None

    @property
    def submission(self) -> Submission:
        return self.submissions[-1]

    @property
    def current_attempts(self) -> list[Attempt]:
        return [
            attempt for attempt in self.attempts if attempt.submission == self.submission.number
        ]

    @property
    def last_current_attempt(self) -> Attempt | None:
        """The last attempt of the latest submission, or None if that has made none."""
        attempts = self.current_attempts
        return attempts[-1] if attempts else None

    @property
    def open_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and self.attempts[-1].outcome is None else None

    @property
    def metrics_lost_from(self) -> int | None:
        """The first step whose metrics were never written, nor made up for by a later attempt."""
        for position, attempt in enumerate(self.attempts):
            first = attempt.unwritten_from
            if first is not None and not any(
                later.start_step < max(first, 1) and later.step >= attempt.step
                for later in self.attempts[position + 1 :]
            ):
                return first
        return None

    def submitted(
        self,
        *,
        on_slurm: bool,
        max_steps: int | None,
        overrides: list[str],
        folder: Path | None = None,
    ) -> "History":
        """Return this history with a new submission, made by this process."""
        first_log = sum(len(submission.job_ids) for submission in self.submissions)
        new = Submission(
            number=len(self.submissions),
            time=time.time(),
            owner=this_process(),
            on_slurm=on_slurm,
            max_steps=max_steps,
            overrides=overrides,
            first_log=first_log,
            folder=str(folder) if folder else None,
        )
        return replace(self, submissions=[*self.submissions, new])

    def with_jobs(self, job_ids: list[str], **where: Any) -> "History":
        """Return this history with more jobs. The first ones set `cluster` and `cluster_name`."""
        return self.with_submission(job_ids=[*self.submission.job_ids, *job_ids], **where)

    def with_submission(self, **changes: Any) -> "History":
        """Return this history with its latest submission changed."""
        changed = replace(self.submission, **changes)
        return replace(self, submissions=[*self.submissions[:-1], changed])

    def with_attempt(self, attempt: Attempt) -> "History":
        """Add an attempt, or replace the one with its number."""
        before, after = self.attempts[: attempt.number], self.attempts[attempt.number + 1 :]
        return replace(self, attempts=[*before, attempt, *after])


def is_in_an_attempt(history: History, time: float, *, live: bool = False) -> bool:
    """Whether `time` falls in an attempt. With `live`, the open attempt is still running."""
    for attempt in history.attempts:
        end = attempt.ended or attempt.last_seen or attempt.started
        if attempt.outcome is None and live:
            end = math.inf
        elif attempt.outcome is None or attempt.ended in (attempt.last_seen, attempt.started):
            end += _UNSEEN
        if attempt.started - 0.02 <= time <= end:  # a file's time lags by a tick of the kernel
            return True
    return False
