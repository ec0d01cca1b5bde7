"""Judge the traces of a rehearsal. Everything here is a pure function."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from snaplaunch.common.wording import count, some
from snaplaunch.runs.traces import Digests, Moment

Trace = Sequence[Moment]

_CAUSES = {  # for each kind of object: what is wrong, and the way out with a session
    "schedulers": ("the scheduler {} is not saved", "Pass it to session.register."),
    "loaders": (
        "the {} starts its epoch again",
        "Use session.batches, or register a StatefulDataLoader.",
    ),
    "generators": (
        "the generator {} is not saved",
        "Draw from the global generators, or register an object that saves its state.",
    ),
}
_WITH_AN_ADAPTER = {
    "schedulers": "Hand it to the trainer with its optimizer.",
    "loaders": "Hand it to the trainer, or save its position with the model.",
    "generators": "Draw from the global generators, or make it an attribute of the model.",
}


@dataclass(frozen=True)
class RankTraces:
    rank: int
    first: Trace
    second: Trace
    before_stop: Trace
    after_stop: Trace


@dataclass(frozen=True)
class Finding:
    is_exact: bool
    lines: list[str]


def judge(ranks: Sequence[RankTraces], *, is_adapted: bool, on_gpu: bool) -> Finding:
    faults = [fault for rank in ranks for fault in _unbroken_differences(rank, on_gpu)]
    faults = faults or [fault for rank in ranks for fault in _resumed_differences(rank, is_adapted)]
    if faults:
        return Finding(False, min(faults, key=lambda fault: fault[0])[1])
    first, steps = ranks[0], count(len(ranks[0].first) - 1, "step")
    stop = first.before_stop[-1].step
    return Finding(
        True, [f"It resumes exactly: {steps} gave the same state with a stop after step {stop}."]
    )


def _unbroken_differences(rank: RankTraces, on_gpu: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield where two unbroken runs first differ.

    Only tensors count, since other state may hold the time.
    """
    for one, other in zip(rank.first, rank.second, strict=False):
        if not (keys := _differing(one.tensors, other.tensors)):
            continue
        unseeded = [
            f"the generator {name}" if kind == "generators" else f"{name} global generator"
            for kind in ("global_generators", "generators")
            for name in _differing(getattr(one, kind), getattr(other, kind))
            if _is_in_use(rank.first, kind, name)
        ]
        if one is rank.first[0]:
            cause = "the first weights are drawn before any seed is set."
        elif unseeded:
            cause = f"there is no seed for {' or '.join(unseeded)}."
        elif on_gpu:
            cause = (
                "a GPU kernel that is not deterministic. Try training.deterministic=true, or in a "
                "script torch.use_deterministic_algorithms(True)."
            )
        else:
            cause = "something reads the clock, or a generator or set whose order has no seed."
        where = f"two runs first differ {_place(one.step, rank.rank, keys)}"
        yield (
            one.step,
            [f"It is not deterministic even unbroken: {where}.", f"Likely cause: {cause}"],
        )
        return


def _resumed_differences(rank: RankTraces, is_adapted: bool) -> Iterator[tuple[int, list[str]]]:
    start, stop = len(rank.before_stop) - 1, rank.before_stop[-1].step
    if rank.after_stop[0].step != stop:
        yield stop, [f"It stopped after step {stop}, and went on from {rank.after_stop[0].step}."]
        return
    suspects: dict[tuple[str, str], None] = {}
    lead = f"It does not resume exactly. After a stop at step {stop},"
    for one, other, resumed in zip(
        rank.first[start:], rank.second[start:], rank.after_stop, strict=False
    ):
        for kind in _CAUSES:
            names = _changed_by_resume(kind, one, other, resumed)
            suspects |= {(kind, name): None for name in names if _is_in_use(rank.first, kind, name)}
        keys = [
            key
            for kind in ("tensors", "values")
            for key in _changed_by_resume(kind, one, other, resumed)
        ]
        if keys:
            where = _place(one.step, rank.rank, keys)
            yield (
                one.step,
                [f"{lead} it first differs {where}.", *_causes(list(suspects), is_adapted)],
            )
            return
    if schedulers := [suspect for suspect in suspects if suspect[0] == "schedulers"]:
        line = f"{lead} a scheduler is at another step, which the weights will show later."
        yield rank.first[-1].step, [line, *_causes(schedulers, is_adapted)]


def _changed_by_resume(kind: str, one: Moment, other: Moment, resumed: Moment) -> list[str]:
    """Return the names on which two unbroken runs agree and the resumed one differs."""
    unsteady = _differing(getattr(one, kind), getattr(other, kind))
    return [
        name
        for name in _differing(getattr(one, kind), getattr(resumed, kind))
        if name not in unsteady
    ]


def _differing(one: Digests, other: Digests) -> list[str]:
    return [key for key in {**one, **other} if one.get(key) != other.get(key)]


def _is_in_use(trace: Trace, kind: str, name: str) -> bool:
    """Whether an object's state changes during the trace.

    A loader must change at most steps, which rules out one for validation.
    """
    digests = [getattr(moment, kind).get(name) for moment in trace]
    changes = sum(a != b for a, b in itertools.pairwise(filter(None, digests)))
    return changes > (len(trace) // 2 if kind == "loaders" else 0)


def _place(step: int, rank: int, keys: list[str]) -> str:
    """Describe a difference: the step, the rank, and each object with its first differing part."""
    things: dict[str, str] = {}
    for thing, _, part in (key.partition("/") for key in keys):
        things.setdefault(thing, f"{thing} ({part})" if part else thing)
    return f"at step {step}{f' on rank {rank}' if rank else ''}, in {some([*things.values()], 3)}"


def _causes(suspects: list[tuple[str, str]], is_adapted: bool) -> Iterator[str]:
    """Yield the likely causes. A suspect loader's own generator is not a second one."""
    kinds = {kind for kind, _ in suspects}
    for kind, name in sorted(suspects, key=lambda suspect: list(_CAUSES).index(suspect[0])):
        if not (name == "torch.Generator `generator`" and "loaders" in kinds):
            problem, way_out = _CAUSES[kind]
            way_out = _WITH_AN_ADAPTER[kind] if is_adapted else way_out
            yield f"Likely cause: {problem.format(name)}. {way_out}"
    if not suspects:
        yield "Likely cause: a variable that changes from step to step, and that is not saved."
