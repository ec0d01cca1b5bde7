"""`snaplaunch compare`: runs ranked by a metric, with the settings that differ."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.common.wording import printable, show
from snaplaunch.config.tree import Tree, lookup
from snaplaunch.report.curves import Curve, read_curves
from snaplaunch.report.listing import state_text, step_text
from snaplaunch.report.settings import Configured, differing_settings
from snaplaunch.report.tables import number, table
from snaplaunch.runs.output import Output
from snaplaunch.runs.state import Status

_POINTS_IN_ALL = 100_000  # buckets for one metric, shared among the runs


@dataclass(frozen=True)
class Entry:
    run: Configured
    settings: Tree
    curves: dict[str, Curve]
    best: float | None
    last: float | None

    @property
    def status(self) -> Status:
        return self.run.status


@dataclass(frozen=True)
class Ranking:
    metric: str
    mode: str
    entries: list[Entry]  # the best first, and those without the metric last


def rank(statuses: Sequence[Status], metric: str | None, mode: str | None) -> Ranking:
    runs = [Configured.of(status) for status in statuses]
    buckets = max(100, min(1000, _POINTS_IN_ALL // len(runs)))
    curves = [read_curves(Output(status.run.output), buckets) for status in statuses]
    logged = list({name: None for each in curves for name in each})
    monitors = {
        str(lookup(each.config, "training.monitor")): str(
            lookup(each.config, "training.monitor_mode")
        )
        for each in runs
        if each.config
    }
    if metric and metric not in logged:
        known = f"They have: {', '.join(logged) or 'none yet'}."
        raise Refusal(
            f"None of these runs has logged {metric}.", did_you_mean(metric, logged), known
        )
    losses = sorted(
        (name for name in logged if "loss" in name),
        key=lambda x: ("val" not in x, x != "train/loss", x.endswith("_step")),
    )
    usual = (name for name in (*monitors, *losses, *logged) if name in logged)
    metric = metric or next(usual, "val/loss")
    mode = mode or monitors.get(metric) or ("max" if "acc" in metric else "min")

    entries = []
    for run, settings, own in zip(runs, differing_settings(runs), curves, strict=True):
        curve = own.get(metric, Curve())
        last = next(filter(math.isfinite, curve.values[-1:]), None)
        entries.append(Entry(run, settings, own, curve.best(mode), last))
    sign = 1 if mode == "min" else -1
    entries.sort(key=lambda each: math.inf if each.best is None else sign * each.best)
    return Ranking(metric, mode, entries)


def as_table(ranking: Ranking) -> Iterator[str]:
    keys = setting_keys(ranking)
    names = short_names(ranking)
    return table(
        [
            {
                "RUN": name,
                f"{ranking.metric} ({ranking.mode})": number(each.best),
                "LAST": number(each.last),
                **{key: show(each.settings[key]) if key in each.settings else "" for key in keys},
                "STATE": state_text(each.status),
                "STEP": step_text(each.status),
            }
            for name, each in zip(names, ranking.entries, strict=True)
        ]
    )


def as_json(ranking: Ranking) -> list[dict[str, Any]]:
    """These names are public."""
    return [
        {
            "name": each.status.identity.name,
            "path": str(each.status.run.path),
            "state": each.status.state,
            "step": each.status.step,
            "metric": ranking.metric,
            "best": each.best,
            "last": each.last,
            "settings": each.settings,
        }
        for each in ranking.entries
    ]


def as_csv(ranking: Ranking) -> str:
    ours, keys = ["name", "state", "step", "metric", "best", "last"], setting_keys(ranking)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, [*ours, *keys]))
    for row in as_json(ranking):
        writer.writerow(map(_cell, [*map(row.get, ours), *map(row["settings"].get, keys)]))
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if value is None or type(value) in (int, float):
        return value
    text = printable(show(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def setting_keys(ranking: Ranking) -> list[str]:
    return list({key: None for each in ranking.entries for key in each.settings})


def short_names(ranking: Ranking) -> list[str]:
    """Trials of one sweep need not repeat its name."""
    names = [each.status.identity.name for each in ranking.entries]
    one_sweep = len({name.rpartition("/")[0] for name in names}) == 1
    return [name.rpartition("/")[2] if one_sweep else name for name in names]
