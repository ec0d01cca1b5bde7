"""Runs ranked by a metric."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.config.tree import Tree, lookup
from snaplaunch.launcher.monitor import stored_mode
from snaplaunch.report.curves import Curve, read_curves
from snaplaunch.report.loaded import LoadedRun
from snaplaunch.report.settings import Configured, differing_settings
from snaplaunch.runs.folder import Run
from snaplaunch.runs.metrics import metric_names
from snaplaunch.runs.state import Status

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

    @property
    def columns(self) -> dict[str, str]:
        """Map each of its column titles to the value shown there, such as `best`."""
        if self.mode:
            return {str(self): "best"}
        return {f"{self.name} ({which})": which for which in ("lowest", "highest")}


@dataclass(frozen=True)
class Entry:
    run: Configured
    settings: Tree
    curves: dict[str, Curve]
    follow_ups: dict[str, float | None]  # the last value of each metric that comes from one
    objectives: dict[str, float | None]  # what it returned to a search

    @property
    def status(self) -> Status:
        return self.run.status

    def value(self, metric: Metric, which: str) -> float | None:
        """Return the `best`, `lowest`, `highest` or `last` value. A best needs a direction."""
        curve = self.curves.get(metric.name, Curve())
        if which == "last":
            return curve.last
        mode = {"best": metric.mode, "lowest": "min", "highest": "max"}[which]
        return curve.best(mode) if mode else None

    def best(self, metric: Metric) -> float | None:
        return self.value(metric, "best")

    def last(self, metric: Metric) -> float | None:
        return self.value(metric, "last")


@dataclass(frozen=True)
class Ranking:
    metrics: list[Metric]  # the first one ranks
    entries: list[Entry]  # the best first, and those without the metric last
    evaluations: dict[str, str]  # the source of each column whose name several follow-ups log

    @property
    def metric(self) -> Metric:
        return self.metrics[0]

    @property
    def setting_keys(self) -> list[str]:
        return list({key: None for entry in self.entries for key in entry.settings})

    def results(self, entry: Entry) -> dict[str, float | None]:
        """Return a run's numbers by column: the metrics, its objective and its follow-ups'."""
        cells: dict[str, float | None] = {}
        for metric in self.metrics:
            cells |= {title: entry.value(metric, which) for title, which in metric.columns.items()}
            cells.setdefault("LAST", entry.last(metric))
        return cells | {key: (entry.objectives | entry.follow_ups).get(key) for key in self._added}

    @cached_property
    def _added(self) -> list[str]:
        names = {
            name: None for entry in self.entries for name in (*entry.objectives, *entry.follow_ups)
        }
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
        names = [entry.status.identity.name for entry in self.entries]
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
    entries = _entries(runs, buckets, whole_history)
    logged = list({name: None for entry in entries for name in entry.curves})
    for name in (name for name in names if name not in logged):
        known = f"They have: {', '.join(logged) or 'none yet'}."
        raise Refusal(f"None of these runs has logged {name}.", did_you_mean(name, logged), known)
    monitored = (str(lookup(entry.run.config, "training.monitor")) for entry in entries)
    searched = (
        name for run in runs for name, objective in run.objectives.items() if objective.mode
    )
    usual = next((name for name in (*searched, *monitored) if name in logged), None)
    first, *others = names or [usual or metric_names.preferred(logged) or "val/loss"]
    metrics = [Metric(name, _mode(name, runs)) for name in dict.fromkeys([first, *others])]
    metrics[0] = Metric(first, mode or metrics[0].mode)
    entries.sort(key=lambda entry: metrics[0].order(entry.best(metrics[0])))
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
    return Ranking(metrics, entries, evaluations)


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


def _entries(runs: Sequence[LoadedRun], buckets: int | None, whole_history: bool) -> list[Entry]:
    """Read each run's curves. A follow-up that only adds metrics is merged into its parent."""
    absorbed = {
        follow_up.run for run in runs for follow_up in run.follow_ups if follow_up.only_adds
    }
    shown, differing = runs, [run.settings for run in runs]
    if absorbed:
        shown = [run for run in runs if Run(run.path.resolve()) not in absorbed]
        differing = differing_settings([run.configured for run in shown])
    entries = []
    for run, settings in zip(shown, differing, strict=True):
        added: dict[str, Curve] = {}
        for follow_up in run.follow_ups:
            added |= read_curves(follow_up.rows(), buckets)
        returned = {name: objective.value for name, objective in run.objectives.items()}
        curves = read_curves([{"step": run.configured.status.step, **returned}], None)
        curves = read_curves(run.rows(whole_history=whole_history), buckets) | curves | added
        later = {name: curve.last for name, curve in added.items()}
        entries.append(Entry(run.configured, settings, curves, later, returned))
    return entries
