"""Runs ranked by a metric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.config.monitor import stored_mode
from snaplaunch.config.tree import lookup
from snaplaunch.report.curves import Curve
from snaplaunch.report.loaded import LoadedRun, add_curves, side_by_side
from snaplaunch.runs.folder import Run
from snaplaunch.runs.metrics import metric_names

_POINTS_IN_ALL = 100_000  # buckets for one metric, shared among the runs


@dataclass(frozen=True)
class Metric:
    name: str
    mode: str | None  # None if nobody has said which end is good

    def __str__(self) -> str:
        return f"{self.name} ({self.mode})"

    def order(self, value: float | None) -> float:
        """A key that sorts the best first, and no value last."""
        return math.inf if value is None else value if self.mode == "min" else -value

    def value(self, run: LoadedRun, which: str) -> float | None:
        """Return a run's `best`, `lowest`, `highest` or `last` value. A best needs a direction."""
        curve = run.curves.get(self.name, Curve())
        if which == "last":
            return curve.last
        mode = {"best": self.mode, "lowest": "min", "highest": "max"}[which]
        return curve.best(mode) if mode else None

    @property
    def columns(self) -> dict[str, str]:
        """Map each of its column titles to the value shown there, such as `best`."""
        if self.mode:
            return {str(self): "best"}
        return {f"{self.name} ({which})": which for which in ("lowest", "highest")}


@dataclass(frozen=True)
class Ranking:
    metrics: list[Metric]  # the first one ranks
    runs: list[LoadedRun]  # the best first, and those without the metric last
    evaluations: dict[str, str]  # the source of each column whose name several follow-ups log

    @property
    def metric(self) -> Metric:
        return self.metrics[0]

    @property
    def setting_keys(self) -> list[str]:
        """The keys that differ, those that were swept first."""
        swept = {key for run in self.runs for key in run.status.identity.swept}
        keys = {key: None for run in self.runs for key in run.settings}
        return sorted(keys, key=lambda key: key not in swept)

    def results(self, run: LoadedRun) -> dict[str, float | None]:
        """Return a run's numbers by column: the metrics, its objective and its follow-ups'."""
        cells: dict[str, float | None] = {}
        for metric in self.metrics:
            cells |= {title: metric.value(run, which) for title, which in metric.columns.items()}
            cells.setdefault("LAST", metric.value(run, "last"))
        return cells | {key: (run.returned | run.evaluated).get(key) for key in self._added}

    @cached_property
    def _added(self) -> list[str]:
        names = {name: None for run in self.runs for name in (*run.returned, *run.evaluated)}
        return [name for name in names if name not in (metric.name for metric in self.metrics)]

    @property
    def notes(self) -> list[str]:
        """The footnotes that explain the columns."""
        notes = [f"{name} is from {source}." for name, source in self.evaluations.items()]
        if self.metric.mode is None:
            notes.append(
                f"Not ranked, since it is not known whether a low or a high {self.metric.name} "
                "is good. To rank, add --mode min or --mode max."
            )
        return notes

    @property
    def short_names(self) -> list[str]:
        """The runs' names, without the sweep's name if all are trials of one sweep."""
        names = [run.name for run in self.runs]
        one_sweep = len({name.rpartition("/")[0] for name in names}) == 1
        return [name.rpartition("/")[2] if one_sweep else name for name in names]


def rank(
    runs: Sequence[LoadedRun],
    names: Sequence[str],
    mode: str | None,
    *,
    whole_history: bool = False,
    thins: bool = True,
) -> Ranking:
    """Rank runs by the first of `names`, in direction `mode`. With no names, choose a metric."""
    buckets = max(100, min(1000, _POINTS_IN_ALL // len(runs))) if thins else None
    shown = _without_absorbed(runs)
    for run in shown:
        add_curves(run, buckets, whole_history)
    logged = list({name: None for run in shown for name in run.curves})
    for name in (name for name in names if name not in logged):
        known = f"They have: {', '.join(logged) or 'none yet'}."
        raise Refusal(f"None of these runs has logged {name}.", did_you_mean(name, logged), known)
    monitored = (str(lookup(run.config, "training.monitor")) for run in shown)
    searched = (
        name for run in runs for name, objective in run.objectives.items() if objective.mode
    )
    usual = next((name for name in (*searched, *monitored) if name in logged), None)
    first, *others = names or [usual or metric_names.preferred(logged) or "val/loss"]
    metrics = [Metric(name, _mode(name, runs)) for name in dict.fromkeys([first, *others])]
    metrics[0] = Metric(first, mode or metrics[0].mode)
    shown.sort(key=lambda run: metrics[0].order(metrics[0].value(run, "best")))
    later = [follow_up for run in runs for follow_up in run.follow_ups]
    contested = {
        name for follow_up in later for name, title in follow_up.columns.items() if title != name
    }
    evaluations = {
        name: follow_up.label
        for follow_up in later
        for name in follow_up.columns.values()
        if name in contested
    }
    return Ranking(metrics, shown, evaluations)


def _mode(name: str, runs: Sequence[LoadedRun]) -> str | None:
    """Return the direction that the runs have stored, or else the name's. None if they differ."""
    logged_as = {
        title: own
        for run in runs
        for follow_up in run.follow_ups
        for own, title in follow_up.columns.items()
    }
    configs = [(Run(run.path), run.config) for run in runs if name not in logged_as]
    configs += [
        (follow_up.run, follow_up.config)
        for run in runs
        for follow_up in run.follow_ups
        if name in follow_up.columns.values()
    ]
    own = logged_as.get(name, name)
    stored = {stored_mode(*pair) for pair in configs if lookup(pair[1], "training.monitor") == own}
    stored |= {run.objectives[name].mode for run in runs if name in run.objectives}
    stored -= {None}
    if len(stored) > 1:
        return None
    return stored.pop() if stored else metric_names.mode_of(own)


def _without_absorbed(runs: Sequence[LoadedRun]) -> list[LoadedRun]:
    """Drop the follow-ups that only add metrics, since their parents show those."""
    absorbed = {
        follow_up.run for run in runs for follow_up in run.follow_ups if follow_up.only_adds
    }
    if not absorbed:
        return list(runs)
    return side_by_side([run for run in runs if Run(run.path.resolve()) not in absorbed])
