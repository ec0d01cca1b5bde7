"""`--over KEY`: runs that differ only in that key, such as their seed, taken together."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.common.records import read_if_whole
from snaplaunch.common.wording import show, some
from snaplaunch.config.compose import Recipe
from snaplaunch.config.overrides import APP
from snaplaunch.config.resolve import followers
from snaplaunch.config.tree import Tree, flatten, under
from snaplaunch.report.cells import state_text
from snaplaunch.report.ranking import Entry, Metric, Ranking
from snaplaunch.report.settings import NOT_OF_THE_RESULT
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
        known = [each for each in values if each is not None]
        mean = statistics.fmean(known) if known else None
        return cls(mean, statistics.stdev(known) if len(known) > 1 else None, len(known))


@dataclass(frozen=True)
class Group:
    settings: Tree
    entries: list[Entry]

    @property
    def label(self) -> str:
        return " ".join(f"{key}={show(value)}" for key, value in self.settings.items()) or "all"

    @property
    def states(self) -> str:
        tally = Counter(state_text(each.status) for each in self.entries)
        return ", ".join(f"{number} {state}" for state, number in tally.most_common())

    @property
    def finished(self) -> list[Entry]:
        """The runs that its figures are of. One that stopped early would drag them down."""
        return [each for each in self.entries if each.status.state == State.FINISHED]

    def spread(self, metric: Metric, which: str = "best") -> Spread:
        """Return the spread of that value of each finished run."""
        return Spread.of([each.value(metric, which) for each in self.finished])

    def left_out(self, metric: Metric) -> int:
        """Count the runs that have not finished, or have no finite value."""
        return len(self.entries) - self.spread(metric, "lowest").count

    def band(self, name: str) -> dict[int, Spread]:
        """By step, at the steps that all its finished runs with this metric have logged."""
        curves = [
            {
                step: value
                for step, value in zip(x.steps, x.values, strict=True)
                if math.isfinite(value)
            }
            for each in self.finished
            if (x := each.curves.get(name))
        ]
        steps = sorted(set(curves[0]).intersection(*curves)) if curves else []
        shown = steps[:: -(len(steps) // _MOST_POINTS + 1)][::-1]
        return {step: Spread.of([curve[step] for curve in curves]) for step in shown}


def grouped(ranking: Ranking, over: Sequence[str], warn: Callable[[str], None]) -> list[Group]:
    """Return the groups: the best mean first, and those with no finished run last."""
    known = {key for each in ranking.entries for key in flatten(each.run.config)}
    keys = [key if key in known or APP + key not in known else APP + key for key in over]
    for key in keys:
        if key not in known:
            raise Refusal(f"These runs have no key {key}.", did_you_mean(key, known))
        if ranking.setting_keys and key not in ranking.setting_keys:
            warn(
                f"{key} is the same in all these runs. They differ in {some(ranking.setting_keys)}."
            )
    ignored = {*keys, *NOT_OF_THE_RESULT, *_following_in_app(keys, ranking.entries)}
    left = [key for key in ranking.setting_keys if not under(key, ignored)]
    traits = [_traits(each, keys) for each in ranking.entries]
    telling = [key for key in left if len({each.get(key) for each in traits}) > 1]
    members = defaultdict(list)
    for entry, own in zip(ranking.entries, traits, strict=True):
        members[tuple(map(own.get, telling))].append((entry, own))
    groups = [
        Group({k: each[0][1][k].shown for k in telling if k in each[0][1]}, [x for x, _ in each])
        for each in members.values()
    ]
    metric = ranking.metric
    return sorted(groups, key=lambda x: (not x.finished, metric.order(x.spread(metric).mean)))


@dataclass(frozen=True)
class _Trait:
    """A setting as it tells groups apart. Two secrets that are shown alike may differ."""

    exact: str
    shown: object = field(compare=False)


def _traits(entry: Entry, over: Sequence[str]) -> dict[str, _Trait]:
    """What is computed from a key in `over`, as arguments with the seed, counts by its formula."""
    run, values = entry.status.run, flatten(entry.run.config)
    traits = {key: _Trait(repr(values[key]), shown) for key, shown in entry.settings.items()}
    recipe = read_if_whole(run.launch_file, Recipe)
    formulas = flatten(recipe.raw) if recipe else {}
    for key in followers(formulas, set(formulas), set(over)) & traits.keys():
        spec = read_if_whole(run.spec_file, JobSpec) if key in entry.status.masked else None
        exact = repr((formulas[key], spec and spec.secrets))
        traits[key] = _Trait(exact, entry.run.mask.value(key, formulas[key]))
    return traits


def _following_in_app(over: Sequence[str], entries: Sequence[Entry]) -> set[str]:
    """An application's formulas are not on record, but within a sweep what is not swept follows."""
    swept = [each.status.identity.swept for each in entries]
    if len({x.status.run.release_root() for x in entries}) > 1 or set(over) - swept[0].keys():
        return set()
    chosen = {key for each in swept for key in each}
    return {k for each in entries for k in each.settings if k.startswith(APP) and k not in chosen}
