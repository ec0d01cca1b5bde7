"""Where a run's time went."""

from collections.abc import Iterator
from dataclasses import dataclass

from snaplaunch.client import Spent
from snaplaunch.runs.attempts import PRUNED
from snaplaunch.runs.history import Outcome, Saves
from snaplaunch.runs.state import State, Status

PARTS = ("training", "validation", "saving", "start-up", "repeated steps", "hangs")


@dataclass(frozen=True)
class Span:
    kind: str  # queued, starting, training, interrupted, pruned or failed
    start: float
    end: float
    why: str = ""


def spans(status: Status, now: float) -> Iterator[Span]:
    """Yield the run's phases. An unfinished attempt ends in a span that says why."""
    history = status.history
    for submission, following in zip(
        history.submissions, [*history.submissions[1:], None], strict=False
    ):
        free_since = submission.time
        attempts = [
            attempt for attempt in history.attempts if attempt.submission == submission.number
        ]
        for attempt in attempts:
            end = status.end_of(attempt, now)
            began = attempt.training_since or (end if attempt.max_steps else attempt.started)
            yield Span("queued", free_since, attempt.started)
            yield Span("starting", attempt.started, began)
            steps = f"steps {attempt.start_step} to {attempt.step}" if attempt.step else ""
            worked_until = max(began, attempt.hung_since or end)
            yield Span("training", began, worked_until, steps)
            free_since = end
            if attempt.outcome != Outcome.FINISHED and not status.is_under_way(attempt):
                idle_until = following.time if following and attempt is attempts[-1] else end
                kind = PRUNED if attempt.reason == PRUNED else attempt.outcome or "interrupted"
                yield Span(kind, worked_until, idle_until, attempt.ending)
        if following is None and status.state == State.QUEUED:
            yield Span("queued", free_since, now)


@dataclass(frozen=True)
class Allocation:
    seconds: float
    gpu_hours: float | None  # None if the attempts did not record their GPUs
    parts: dict[str, float]  # the seconds of each of `PARTS`, or empty if they were not measured

    @property
    def kept_share(self) -> float | None:
        """The share that went into training steps that were not lost or taken again."""
        return self.parts["training"] / self.seconds if self.parts and self.seconds else None


def allocation(status: Status, now: float) -> Allocation:
    """Split the time of all attempts. Only a session or an adapter tells what a rank is doing."""
    attempts = status.history.attempts
    took = [max(0, status.end_of(attempt, now) - attempt.started) for attempt in attempts]
    counts = [attempt.gpu_count for attempt in attempts]
    gpu_hours = None
    if any(count is not None for count in counts):
        gpu_hours = sum((n or 0) * seconds for n, seconds in zip(counts, took, strict=True)) / 3600
    if not any(attempt.spent and attempt.spent.training for attempt in attempts):
        return Allocation(sum(took), gpu_hours, {})

    parts, last = dict.fromkeys(PARTS, 0.0), attempts[-1]
    is_whole = status.state in (State.FINISHED, State.RUNNING) or last.saves == Saves.BY_ITSELF
    kept_until = last.step if is_whole else last.saved_step or last.start_step
    for attempt, seconds in zip(reversed(attempts), reversed(took), strict=True):
        end = attempt.started + seconds
        hung = min(seconds, max(0, end - (attempt.hung_since or end)))
        spent = (attempt.spent or Spent()).plus(-hung)
        if status.is_under_way(attempt):  # its last report is a little old
            spent = spent.plus(max(0, end - (attempt.last_seen or end)))
        share = 1.0 if attempt is last and is_whole else 0.0
        if spent.training and (taken := attempt.step - attempt.start_step) > 0:
            share = max(0, min(attempt.step, kept_until) - attempt.start_step) / taken
            kept_until = min(kept_until, attempt.start_step)
        measured = {
            "training": spent.training * share,
            "validation": spent.validation,
            "saving": spent.saving,
            "repeated steps": spent.training * (1 - share),
            "hangs": hung,
        }
        measured["start-up"] = max(0, seconds - sum(measured.values()))
        for name, value in measured.items():
            parts[name] += value
    return Allocation(sum(parts.values()), gpu_hours, parts)
