"""`sweep.prune`: the rule by which a trial goes on or stops, and the record of each decision."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from snaplaunch.common.records import read_if_whole
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import JobSpec, Pruning

_HALVING_KEEPS = 3  # one in this many
RIVALS_NEEDED = {"halving": 1, "median": 3}  # other trials' values, before one can fall short


@dataclass(frozen=True)
class Rung:
    """A trial's value at one of the steps at which it is judged, and what came of it."""

    step: int
    metric: str
    value: float | None  # None if it was not finite
    others: list[float]  # the values that other trials had recorded there by then
    bar: float | None  # the worst value that would have gone on, if there was a limit
    goes_on: bool

    def __str__(self) -> str:
        if self.value is None or self.bar is None:
            return f"{self.metric} was not finite at step {self.step}"
        return (
            f"{self.metric} was {self.value:.5g} at step {self.step}, "
            f"but among {len(self.others) + 1} trials it needed {self.bar:.5g}"
        )


@dataclass(frozen=True)
class Rungs:
    rungs: list[Rung] = field(default_factory=list)


def judge(rule: Pruning, step: int, value: float | None, others: Sequence[float]) -> Rung:
    sign = 1 if rule.mode == "min" else -1
    ranked = sorted(others, key=lambda other: sign * other)
    bar = None
    if len(ranked) >= RIVALS_NEEDED[rule.name]:
        kept = max(1, (len(ranked) + 1) // _HALVING_KEEPS)
        bar = ranked[kept - 1] if rule.name == "halving" else statistics.median(ranked)
    value = value if value is not None and math.isfinite(value) else None
    goes_on = value is not None and (bar is None or sign * value <= sign * bar)
    return Rung(step, rule.metric, value, ranked, bar, goes_on)


def rungs_of(trial: Run) -> list[Rung]:
    return (read_if_whole(trial.rungs_file, Rungs) or Rungs()).rungs


def why_none_was_judged(sweep: Run) -> str:
    """For a sweep that has ended, return why its rule compared no trial. Empty if it did."""
    trials = sweep.trial_runs()
    spec = read_if_whole(trials[0].spec_file, JobSpec) if trials else None
    if spec is None or (rule := spec.pruning) is None:
        return ""
    has_values = False
    for rung in (rung for trial in trials for rung in rungs_of(trial)):
        if rung.bar is not None or not rung.goes_on:
            return ""
        has_values = True
    who = f"fewer than {RIVALS_NEEDED[rule.name] + 1} trials" if has_values else "none"
    return f"sweep.prune judged no trial: {who} logged {rule.metric} from step {rule.steps[0]} on."


def stopping_rung(trial: Run) -> Rung | None:
    return next((rung for rung in rungs_of(trial) if not rung.goes_on), None)
