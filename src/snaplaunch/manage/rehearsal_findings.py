"""Judge the traces of a rehearsal. Everything here is a pure function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from snaplaunch.common.wording import count, some
from snaplaunch.runs.checks import Check, Result
from snaplaunch.runs.history import Attempt
from snaplaunch.runs.openings import goes_on
from snaplaunch.runs.traces import EPOCH_END, VALIDATED, Digests, Moment

Trace = Sequence[Moment]
Difference = tuple[int, str]  # a step, and where the state first differs in it


@dataclass(frozen=True)
class RankTraces:
    """One rank from the checkpoint on. `again` is empty if the first resume was the same."""

    rank: int
    unbroken: Trace
    resumed: Trace
    again: Trace


@dataclass(frozen=True)
class Finding:
    is_good: bool
    lines: list[str]


def judge(ranks: Sequence[RankTraces], check: Check | None, *, on_gpu: bool) -> Finding:
    first, lines = ranks[0], []
    saved = first.unbroken[0].step
    if first.resumed[0].step != saved:
        return Finding(False, [f"It saved step {saved}, and went on from {first.resumed[0].step}."])
    if unsteady := min(filter(None, map(_between_resumes, ranks)), default=None):
        cause = "a GPU kernel that has no deterministic form, or " if on_gpu else ""
        lines += [
            f"It is not deterministic: two resumes from step {saved} first differ {unsteady[1]}.",
            f"Likely cause: {cause}a random generator that is made with no seed, or the clock.",
        ]
    if lost := min(filter(None, map(_by_resuming, ranks)), default=None):
        lines.append(f"It does not resume exactly. From step {saved}, it first differs {lost[1]}.")
    reasons = check.reasons if check and check.result == Result.DIFFERS else ""
    if reasons:
        lines.append(f"A resume would stop: {reasons}.")
    unsaved = {name: None for rank in ranks for name in rank.unbroken[0].unsaved}
    later = (name for rank in ranks for moment in rank.unbroken for name in moment.stopping)
    if untried := list({name: None for name in later if name not in unsaved}):
        lines.append(f"A later resume would stop: {some(untried)} is not registered.")
    if lost and unsaved and not any(f"{name} is not" in reasons for name in unsaved):
        lines.append(f"Likely cause: {some(list(unsaved))} changed, and is not saved.")
    elif lost and not reasons:
        lines.append("Likely cause: something changes inside a library, and is not saved.")
    if lines:
        return Finding(False, lines)
    events = {event for moment in first.resumed[1:] for event in moment.passed}
    crossed = " and ".join(event for event in (EPOCH_END, VALIDATED) if event in events)
    steps = count(len(first.resumed) - 1, "step") + (f", with {crossed}," if crossed else "")
    return Finding(True, [f"It resumes exactly: from step {saved}, {steps} gave the same state."])


def judge_own_checkpoints(attempts: Sequence[Attempt], metrics: Sequence[str]) -> Finding:
    """Judge a script that resumes by itself. `metrics` are the names that it has logged."""
    if trouble := attempts[0].trouble:
        return Finding(False, [trouble])
    if len(attempts) < 2:
        return Finding(False, [f"It was cut short: {attempts[0].ending}."])
    first, resumed = attempts
    logged = f"Its metrics are {some(metrics)}." if metrics else "It logs no metrics that are read."
    has_gone_on = goes_on(first.opening, resumed.opening)
    if has_gone_on is False:
        return Finding(
            False,
            [
                "It starts over: given its checkpoint, it counted the same first steps again.",
                "Check that script_resume_args make it load {checkpoint}.",
            ],
        )
    if has_gone_on or (first.opening and not resumed.opening and not resumed.progressed):
        return Finding(
            True, ["It goes on from its checkpoint. How exactly is up to the script.", logged]
        )
    return Finding(
        False,
        [
            "It has saved, and has run again with its checkpoint, but no count shows from where.",
            "Name its step in script_metrics, or read its log.",
        ],
    )


def _between_resumes(rank: RankTraces) -> Difference | None:
    """Return where two resumes first differ. Only tensors count, as the rest may hold the time."""
    for one, other in zip(rank.resumed, rank.again, strict=False):
        if keys := _differing(one.tensors, other.tensors):
            return one.step, _place(one.step, rank.rank, keys)
    return None


def _by_resuming(rank: RankTraces) -> Difference | None:
    """Return where two resumes agree with each other, and first differ from the unbroken run."""
    unsteady: set[str] = set()
    for one, other in zip(rank.resumed, rank.again, strict=False):
        unsteady.update(_differences(one, other))
    for unbroken, resumed in zip(rank.unbroken, rank.resumed, strict=False):
        if keys := [key for key in _differences(unbroken, resumed) if key not in unsteady]:
            return unbroken.step, _place(unbroken.step, rank.rank, keys)
    return None


def _differences(one: Moment, other: Moment) -> Iterator[str]:
    yield from _differing(one.tensors, other.tensors)
    yield from _differing(one.values, other.values)
    # A resume may have put an equal copy in the place of what has not changed.
    yield from (key for key in _differing(one.captured, other.captured) if key in one.captured)


def _differing(one: Digests, other: Digests) -> list[str]:
    return [key for key in {**one, **other} if one.get(key) != other.get(key)]


def _place(step: int, rank: int, keys: list[str]) -> str:
    """Describe a difference: the step, the rank, and each object with its first differing part."""
    things: dict[str, str] = {}
    for thing, _, part in (key.partition("/") for key in keys):
        things.setdefault(thing, f"{thing} ({part})" if part else thing)
    return f"at step {step}{f' on rank {rank}' if rank else ''}, in {some([*things.values()], 3)}"
