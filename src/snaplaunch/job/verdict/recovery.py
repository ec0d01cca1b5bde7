"""The recovery policy: from the attempts so far to the next action."""

from collections.abc import Sequence
from dataclasses import dataclass

from snaplaunch.runs.attempts import TIME_LIMIT
from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.history import Action, Attempt, Outcome, Saves
from snaplaunch.runs.openings import goes_on
from snaplaunch.runs.spec import Recovery

_TRANSIENT = (FailureKind.HANG, FailureKind.NODE)


@dataclass(frozen=True)
class Options:
    """What is possible just now."""

    restart: bool
    shrink: bool
    in_chain: bool
    move: bool = False  # whether the run could go on without the host that failed


def next_action(attempts: Sequence[Attempt], rules: Recovery, can: Options) -> Action:
    """Choose the next action. `attempts` are of one submission, so a resume starts afresh."""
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
    if not (failure.kind in _TRANSIENT or failure.is_of_storage) or not rules.enabled:
        return Action.GIVE_UP
    if failure.is_for_lack_of_room and not can.in_chain:  # locally, the user must free space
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
        attempt.action == Action.RESTART and attempt.owner == last.owner
        for attempt in attempts[:-1]
    )
    return Action.RESTART if can.restart and restarts < rules.max_restarts else Action.HAND_OVER


def starts_over(attempts: Sequence[Attempt], *, if_unsure: bool = False) -> bool:
    """Whether a script has counted from the same start in two links that each ran to its limit."""
    links = attempts[-2:]
    is_unsaved = all(link.saves == Saves.UNKNOWN and link.reason == TIME_LIMIT for link in links)
    if len(links) < 2 or not is_unsaved:
        return False
    has_gone_on = goes_on(links[0].opening, links[1].opening)
    return if_unsure if has_gone_on is None else not has_gone_on


def _moves_in_a_row(attempts: Sequence[Attempt]) -> int:
    """Count the moves since an attempt that surely saved. A script's mere output proves little."""
    count = 0
    for attempt in reversed(attempts):
        if attempt.progressed and attempt.saves != Saves.UNKNOWN:
            break
        count += attempt.action == Action.MOVE
    return count


def _without_progress(attempts: Sequence[Attempt]) -> int:
    """Count the last attempts that saved nothing, except those that left a broken node."""
    count = 0
    for attempt in reversed(attempts):
        if attempt.progressed or attempt.action == Action.SHRINK:
            break
        is_broken = attempt.failure is not None and attempt.failure.is_of_hardware
        count += not (is_broken and attempt.action == Action.MOVE)
    return count


def _repeated(attempts: Sequence[Attempt]) -> Failure | None:
    """Return the previous failure if the last repeats it: neither saved, nor got further."""
    if _without_progress(attempts[-2:]) < 2 or attempts[-1].step > attempts[-2].step:
        return None
    before, last = (attempt.failure for attempt in attempts[-2:])
    is_alike = before and last and (before.kind, before.rank) == (last.kind, last.rank)
    return before if is_alike else None
