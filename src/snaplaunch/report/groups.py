"""`--over KEY`: runs that differ only in that key, such as their seed, taken together."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from snaplaunch.common.errors import Refusal, Warn, did_you_mean
from snaplaunch.common.records import read_if_whole
from snaplaunch.common.wording import show, some, tally
from snaplaunch.config.flags import ARGS
from snaplaunch.config.overrides import APP
from snaplaunch.config.resolve import followers, references
from snaplaunch.config.shown import NOT_OF_THE_RESULT, formulas_of
from snaplaunch.config.sweeps import full_key
from snaplaunch.config.tree import Tree, flatten, under
from snaplaunch.report.cells import state_text
from snaplaunch.report.loaded import LoadedRun, comes_from_a_variable
from snaplaunch.report.ranking import Metric, Ranking
from snaplaunch.runs.spec import JobSpec
from snaplaunch.runs.state import State

_MOST_POINTS = 1000


@dataclass(frozen=True)
class Spread:
    mean: float | None
    std: float | None  # of a sample, so it takes two values
    count: int

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread":
        known = [value for value in values if value is not None]
        mean = statistics.fmean(known) if known else None
        return cls(mean, statistics.stdev(known) if len(known) > 1 else None, len(known))


@dataclass(frozen=True)
class Group:
    settings: Tree
    runs: list[LoadedRun]

    @property
    def label(self) -> str:
        return " ".join(f"{key}={show(value)}" for key, value in self.settings.items()) or "all"

    @property
    def states(self) -> str:
        return tally(Counter(state_text(run.status) for run in self.runs).most_common())

    @property
    def finished(self) -> list[LoadedRun]:
        """The runs that count in the statistics. One that stopped early would drag them down."""
        return [run for run in self.runs if run.status.state == State.FINISHED]

    def spread(self, metric: Metric, which: str = "best") -> Spread:
        """Return the mean and deviation of the finished runs' `which` value, such as `best`."""
        return Spread.of([metric.value(run, which) for run in self.finished])

    def left_out(self, metric: Metric) -> int:
        """Count the runs that have not finished, or have no finite value."""
        return len(self.runs) - self.spread(metric, "lowest").count

    def band(self, name: str) -> dict[int, Spread]:
        """Return the spread at each step that all its finished runs with this metric logged."""
        curves = [
            {
                step: value
                for step, value in zip(curve.steps, curve.values, strict=True)
                if math.isfinite(value)
            }
            for run in self.finished
            if (curve := run.curves.get(name))
        ]
        steps = sorted(set(curves[0]).intersection(*curves)) if curves else []
        shown = steps[:: -(len(steps) // _MOST_POINTS + 1)][::-1]
        return {step: Spread.of([values[step] for values in curves]) for step in shown}


def grouped(ranking: Ranking, over: Sequence[str], warn: Warn) -> list[Group]:
    """Return the groups: the best mean first, and those with no finished run last."""
    known = {key for run in ranking.runs for key in flatten(run.config)}
    keys = [full_key(key, known) for key in over]
    if "script_args" in keys:
        keys = [
            key for key in (*keys, *ranking.setting_keys) if key in keys or key.startswith(ARGS)
        ]
        keys.remove("script_args")
    for key in keys:
        if key not in known:
            raise Refusal(f"These runs have no key {key}.", did_you_mean(key, known))
        if ranking.setting_keys and key not in ranking.setting_keys:
            warn(
                f"{key} is the same in all these runs. They differ in {some(ranking.setting_keys)}."
            )
    ignored = {*keys, *NOT_OF_THE_RESULT, *_following_in_app(keys, ranking.runs)}
    left = [key for key in ranking.setting_keys if not under(key, ignored)]
    traits = [_traits(run, keys) for run in ranking.runs]
    telling = [key for key in left if len({own.get(key) for own in traits}) > 1]
    members = defaultdict(list)
    for run, own in zip(ranking.runs, traits, strict=True):
        members[tuple(map(own.get, telling))].append((run, own))
    groups = [
        Group(
            {k: pairs[0][1][k].shown for k in telling if k in pairs[0][1]},
            [run for run, _ in pairs],
        )
        for pairs in members.values()
    ]
    metric = ranking.metric
    return sorted(
        groups, key=lambda group: (not group.finished, metric.order(group.spread(metric).mean))
    )


@dataclass(frozen=True)
class _Trait:
    """A setting's value for grouping. Two secrets that are shown alike may differ."""

    exact: str
    shown: object = field(compare=False)


def _traits(run: LoadedRun, over: Sequence[str]) -> dict[str, _Trait]:
    """Return a run's settings to group by. One derived from `over` counts by its formula."""
    folder, values = run.status.run, flatten(run.config)
    traits = {key: _Trait(repr(values[key]), shown) for key, shown in run.settings.items()}
    formulas = formulas_of(folder)
    passed_on = {  # a flag that only passes on a key, which is compared by itself
        key
        for key, formula in formulas.items()
        if key.startswith(ARGS) and references(formula, values) and "oc.env" not in str(formula)
    }
    for key in (followers(formulas, set(formulas), set(over)) | passed_on) & traits.keys():
        is_masked = comes_from_a_variable(run, key)
        spec = read_if_whole(folder.spec_file, JobSpec) if is_masked else None
        exact = repr((formulas[key], spec and spec.secrets))
        traits[key] = _Trait(exact, run.mask.value(key, formulas[key]))
    return traits


def _following_in_app(over: Sequence[str], runs: Sequence[LoadedRun]) -> set[str]:
    """Return the keys of a Hydra application that are taken to derive from `over`.

    Its formulas are not recorded, but within one sweep a key that was not swept must be derived.
    """
    swept = [run.status.identity.swept for run in runs]
    if len({run.status.run.release_root() for run in runs}) > 1 or set(over) - swept[0].keys():
        return set()
    chosen = {key for keys in swept for key in keys}
    return {k for run in runs for k in run.settings if k.startswith(APP) and k not in chosen}
