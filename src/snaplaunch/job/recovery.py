"""The recovery policy: from the attempts so far to the next action."""

from collections.abc import Sequence
from dataclasses import dataclass

from snaplaunch.runs.failures import FailureKind
from snaplaunch.runs.history import Action, Attempt, Outcome
from snaplaunch.runs.spec import Recovery


@dataclass(frozen=True)
class Options:
    """What is possible just now."""

    restart: bool
    shrink: bool
    in_chain: bool


def next_action(attempts: Sequence[Attempt], rules: Recovery, can: Options) -> Action:
    """`attempts` are those of one submission, so a resume by hand starts with a clean slate."""
    last, failure = attempts[-1], attempts[-1].failure
    if last.outcome == Outcome.FINISHED:
        return Action.DONE
    stuck = _without_progress(attempts) >= rules.max_without_progress
    if failure is None:
        return Action.GIVE_UP if stuck and can.in_chain else Action.HAND_OVER
    if (
        failure.kind == FailureKind.OOM
        and rules.enabled
        and rules.shrink_micro_batch
        and can.shrink
    ):
        return Action.SHRINK if can.restart else Action.HAND_OVER
    if failure.kind not in (FailureKind.HANG, FailureKind.NODE) or stuck or not rules.enabled:
        return Action.GIVE_UP
    if last.lost_allocation:
        return Action.HAND_OVER
    if _repeats(attempts):
        return Action.GIVE_UP
    restarts = sum(
        each.action == Action.RESTART and each.owner == last.owner for each in attempts[:-1]
    )
    return Action.RESTART if can.restart and restarts < rules.max_restarts else Action.HAND_OVER


def _without_progress(attempts: Sequence[Attempt]) -> int:
    count = 0
    for attempt in reversed(attempts):
        if attempt.progressed or attempt.action == Action.SHRINK:
            break
        count += 1
    return count


def _repeats(attempts: Sequence[Attempt]) -> bool:
    """Whether the last two attempts failed alike and saved nothing, the second no further on."""
    if _without_progress(attempts) < 2 or attempts[-1].step > attempts[-2].step:
        return False
    before, last = (each.failure for each in attempts[-2:])
    return bool(before and last and (before.kind, before.rank) == (last.kind, last.rank))
