"""The recovery policy: from the attempts so far to the next action."""

from collections.abc import Sequence
from dataclasses import dataclass

from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.history import Action, Attempt, Outcome, Saves
from snaplaunch.runs.spec import Recovery

_PASSING = (FailureKind.HANG, FailureKind.NODE)


@dataclass(frozen=True)
class Options:
    """What is possible just now."""

    restart: bool
    shrink: bool
    in_chain: bool
    move: bool = False  # whether the run could go on without the host that failed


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
    if not (failure.kind in _PASSING or failure.is_of_storage) or not rules.enabled:
        return Action.GIVE_UP
    if failure.is_for_lack_of_room and not can.in_chain:  # here the user has to make some
        return Action.GIVE_UP
    if failure.is_of_hardware and can.move:  # but code can cause such errors too, on every node
        return Action.MOVE if _moves_in_a_row(attempts) < rules.max_restarts else Action.GIVE_UP
    if stuck:
        return Action.GIVE_UP
    if last.lost_allocation:
        return Action.HAND_OVER
    if before := _repeated(attempts):
        if can.move and before.host == failure.host and not failure.is_for_lack_of_room:
            return Action.MOVE
        if not failure.is_of_storage:
            return Action.GIVE_UP
    restarts = sum(
        each.action == Action.RESTART and each.owner == last.owner for each in attempts[:-1]
    )
    return Action.RESTART if can.restart and restarts < rules.max_restarts else Action.HAND_OVER


def _moves_in_a_row(attempts: Sequence[Attempt]) -> int:
    """Before the last attempt, and since one that surely saved. A script's output proves little."""
    count = 0
    for attempt in reversed(attempts):
        if attempt.progressed and attempt.saves != Saves.UNKNOWN:
            break
        count += attempt.action == Action.MOVE
    return count


def _without_progress(attempts: Sequence[Attempt]) -> int:
    """The last attempts that saved nothing. Those that left a broken node do not count."""
    count = 0
    for attempt in reversed(attempts):
        if attempt.progressed or attempt.action == Action.SHRINK:
            break
        is_broken = attempt.failure is not None and attempt.failure.is_of_hardware
        count += not (is_broken and attempt.action == Action.MOVE)
    return count


def _repeated(attempts: Sequence[Attempt]) -> Failure | None:
    """The failure before the last, if they are alike, neither saved, and it got no further."""
    if _without_progress(attempts[-2:]) < 2 or attempts[-1].step > attempts[-2].step:
        return None
    before, last = (each.failure for each in attempts[-2:])
    is_alike = before and last and (before.kind, before.rank) == (last.kind, last.rank)
    return before if is_alike else None
