"""A run's state, as a pure function of its history and of who is still alive."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from snaplaunch.common.processes import Alive, Owner
from snaplaunch.common.records import Damaged, Unreadable, Word
from snaplaunch.common.wording import moment, os_error
from snaplaunch.runs.attempts import PRUNED
from snaplaunch.runs.checks import Check, Result, worst
from snaplaunch.runs.failures import POINT_REFUSED, Failure, FailureKind
from snaplaunch.runs.folder import Run, last_lines
from snaplaunch.runs.history import Action, Attempt, History, Identity, Outcome, Submission


class State(Word):
    """Where a run stands."""

    QUEUED = "queued"
    RUNNING = "running"
    UNKNOWN = "unknown"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    PRUNED = "pruned"


LIVE = (State.QUEUED, State.RUNNING, State.UNKNOWN)
"""States in which something may still write the run."""


class Liveness(Protocol):
    """Knows what is alive, on this host and in Slurm."""

    def alive(self, owner: Owner) -> Alive: ...

    def carrier(self, run: Run, submission: Submission) -> Submission: ...

    def has_jobs(self, submission: Submission) -> Alive: ...

    def job_folders(self, submission: Submission) -> list[Path]: ...

    def false_start(self, run: Run, submission: Submission) -> Failure | None: ...


class _NothingAlive:
    """The liveness of a copied run, whose live processes and jobs belong to the original."""

    def alive(self, owner: Owner) -> Alive:
        return False

    def carrier(self, run: Run, submission: Submission) -> Submission:
        return submission

    def has_jobs(self, submission: Submission) -> Alive:
        return False

    def job_folders(self, submission: Submission) -> list[Path]:
        return []

    def false_start(self, run: Run, submission: Submission) -> Failure | None:
        return None


def state_of(
    history: History, cancelled: bool, liveness: Liveness, carrier: Submission | None = None
) -> State:
    """`carrier` has the jobs that would run it, if those are not its own."""
    submission, last = carrier or history.submission, history.last_current_attempt
    if last and last.outcome is None:
        alive = liveness.alive(last.owner)
        if alive is not False:
            return State.RUNNING if alive else State.UNKNOWN
    if last and last.outcome == Outcome.FINISHED:
        return State.FINISHED
    if last and last.action == Action.GIVE_UP:
        return State.FAILED
    if last and last.reason == PRUNED:
        return State.PRUNED
    if cancelled:
        return State.CANCELLED
    if submission.job_ids:
        waiting = liveness.has_jobs(submission)
    else:
        waiting = False if last else liveness.alive(submission.owner)
    if waiting is not False:
        return State.QUEUED if waiting else State.UNKNOWN
    return State.FAILED if last and last.outcome == Outcome.FAILED else State.INTERRUPTED


@dataclass(frozen=True)
class Status:
    run: Run
    identity: Identity
    history: History
    state: State
    problem: str | None = None  # why the records could not be read
    original: Run | None = None  # set for a copy of a run that is live in another folder
    is_damaged: bool = False  # whether `problem` is one of damage
    false_start: Failure | None = None  # why its last job ended without an attempt
    why_cancelled: str = ""  # if it was not the user who did that
    pack: Submission | None = None  # with all the jobs that could take it, if it is packed

    @property
    def carrier(self) -> Submission:
        """The submission whose jobs run it: its own, or its pack's."""
        return self.pack or self.history.submission

    @property
    def is_live(self) -> bool:
        """Whether the run may still train. One whose records cannot be read does not count.

        Nor does a copy that was fetched, which nothing writes.
        """
        return self.state in LIVE and not (self.problem or self.identity.fetched)

    @property
    def sweep_name(self) -> str:
        """The name of a trial's sweep, or an empty string for a single run."""
        return self.identity.name.rpartition("/")[0]

    @property
    def last(self) -> Attempt | None:
        return self.history.attempts[-1] if self.history.attempts else None

    @property
    def step(self) -> int:
        return self.last.step if self.last else 0

    @property
    def max_steps(self) -> int | None:
        if self.problem:
            return None
        told = (attempt.max_steps for attempt in reversed(self.history.attempts))
        return self.history.submission.max_steps or next(filter(None, told), None)

    @property
    def failure(self) -> Failure | None:
        if self.false_start:
            return self.false_start
        return self.last.failure if self.last and self.state == State.FAILED else None

    @property
    def job_ids(self) -> list[str]:
        return [job for submission in self.history.submissions for job in submission.job_ids]

    @property
    def masked(self) -> list[str]:
        """The keys whose values came from the environment, at the launch or in a resume."""
        lines = (line for submission in self.history.submissions for line in submission.overrides)
        later = [line.partition("=")[0].lstrip("+") for line in lines if "oc.env:" in line]
        return [*self.identity.masked, *later]

    @property
    def was_shrunk(self) -> bool:
        """Whether recovery changed the micro-batch, and with it the weights."""
        return any(attempt.micro_batch_size for attempt in self.history.attempts)

    @property
    def caveats(self) -> list[str]:
        """Why an adapter cannot resume the run exactly."""
        return list({text: None for attempt in self.history.attempts for text in attempt.caveats})

    @property
    def notes(self) -> list[str]:
        return self.run.notes()

    @property
    def changed_packages(self) -> list[str]:
        """The packages that any attempt found changed since the launch."""
        return list(
            {
                change: None
                for attempt in self.history.attempts
                for change in attempt.changed_packages
            }
        )

    @property
    def mismatches(self) -> list[str]:
        """What had changed since the launch, and was used all the same."""
        return list(
            {change: None for attempt in self.history.attempts for change in attempt.mismatches}
        )

    @property
    def resume_check(self) -> Check | None:
        """The latest of the checks with the worst result, or None before any resume."""
        checks = [attempt.check for attempt in self.history.attempts if attempt.check]
        result = worst(check.result for check in checks)
        return next((check for check in reversed(checks) if check.result == result), None)

    @property
    def inexact(self) -> bool:
        """Whether the weights may differ from an unbroken run's."""
        trained = [attempt for attempt in self.history.attempts if attempt.training_since]
        checks = (attempt.check for attempt in self.history.attempts if attempt.check)
        has_gone_on = bool(self.mismatches) or any(
            check.went_on and check.result == Result.DIFFERS for check in checks
        )
        return self.was_shrunk or has_gone_on or (bool(self.caveats) and len(trained) > 1)

    def is_under_way(self, attempt: Attempt) -> bool:
        """Whether the attempt may be training now."""
        return attempt.outcome is None and self.state in (State.RUNNING, State.UNKNOWN)

    def end_of(self, attempt: Attempt, now: float) -> float:
        if attempt.outcome is None and self.state == State.RUNNING:
            return self.identity.fetched.time if self.identity.fetched else now
        return attempt.ended or attempt.last_seen or attempt.started

    @property
    def whereabouts(self) -> str:
        if fetched := self.identity.fetched:
            return f"{self.state} on {fetched.remote} at {moment(fetched.time)}"
        submission = self.history.submission
        state = "unknown, and may be live" if self.state == State.UNKNOWN else self.state
        if self.state != State.QUEUED and (attempt := self.history.open_attempt):
            at = f", at step {attempt.step}" if attempt.step else ""
            return f"{state} as {attempt.owner}{at}"
        if self.pack:
            return f"{state} for a slot in the sweep's jobs"
        if submission.job_ids:
            return f"{state} as job {', '.join(submission.job_ids)}"
        return f"{state} in {submission.owner}"


def status_of(run: Run, liveness: Liveness, identity: Identity | None = None) -> Status:
    """Read a run's status, in three small reads at most. A damaged run is `unknown`."""
    try:
        identity = identity or run.identity()
        history = run.history()
        if not history.submissions:
            raise Damaged(f"{run.history_file} is damaged: it has no submission.")
        if attempt := history.open_attempt:
            history = history.with_attempt(attempt.at(run.progress()))
        cancelled = run.cancel_marker(history.submission.number).exists()
    except (Unreadable, OSError) as error:
        problem = f"{os_error(error)}." if isinstance(error, OSError) else str(error)
        identity = replace(identity or Identity("", "", created=0), name=_name(run))
        is_damaged = isinstance(error, Damaged)
        return Status(run, identity, History(), State.UNKNOWN, problem, is_damaged=is_damaged)
    identity, submission = replace(identity, name=_name(run)), history.submission
    if fetched := identity.fetched:
        return Status(run, identity, history, State(fetched.state), false_start=fetched.false_start)
    if identity.refusal:
        refused = Failure(FailureKind.SETUP, f"{POINT_REFUSED}: {identity.refusal}")
        return Status(run, identity, history, State.FAILED, false_start=refused)
    pack = liveness.carrier(run, submission) if submission.pack else None
    state, original = state_of(history, cancelled, liveness, pack), None
    if state in LIVE and (original := _original(run, submission, liveness)):
        state = state_of(history, cancelled, _NothingAlive())
    status = Status(run, identity, history, state, original=original, pack=pack)
    if state == State.CANCELLED and identity.after:
        return replace(
            status, why_cancelled=last_lines(run.cancel_marker(history.submission.number))
        )
    is_spent = state in (State.INTERRUPTED, State.FAILED) and _last_job_left_no_attempt(history)
    if is_spent and not original and (failure := liveness.false_start(run, history.submission)):
        return replace(status, state=State.FAILED, false_start=failure)
    return status


def _last_job_left_no_attempt(history: History) -> bool:
    """Whether the chain's last job had work to do, and never started an attempt."""
    ids, attempts = history.submission.job_ids, history.current_attempts
    if attempts and attempts[-1].action == Action.GIVE_UP:
        return False
    if history.submission.pack:
        return not attempts
    return bool(ids) and all(attempt.owner.job_id != ids[-1] for attempt in attempts)


def _name(run: Run) -> str:
    """Return the run's current name, which follows its folder if that was renamed."""
    sweep = run.sweep
    is_trial = run.path.parent == sweep.trials and sweep.meta.is_dir()
    return f"{sweep.path.name}/{run.path.name}" if is_trial else run.path.name


def _original(run: Run, submission: Submission, liveness: Liveness) -> Run | None:
    """The run that this one was copied from since the submission, if it is still there."""
    if submission.folder:
        places = [Path(submission.folder)]
    else:  # not every runner records it. An array's jobs work in the sweep's folder.
        folders = liveness.job_folders(submission)
        places = [*folders, *(Run(folder).trials / run.path.name for folder in folders)]
    return next(filter(run.is_copy_of, map(Run, places)), None)
