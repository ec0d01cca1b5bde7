"""`snaplaunch compare`: a ranking of runs or of groups, as a table, JSON or CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from snaplaunch.common.wording import printable, show
from snaplaunch.report.cells import as_cells, marks_explained, note_text, state_text, step_text
from snaplaunch.report.groups import Group, Spread
from snaplaunch.report.loaded import LoadedRun
from snaplaunch.report.ranking import Metric, Ranking
from snaplaunch.report.tables import fitted, number

Record = dict[str, Any]

_LAST_COLUMNS = ("left_out", "metrics_lost")


def runs_table(ranking: Ranking) -> Iterator[str]:
    cells, keys = as_cells([run.settings for run in ranking.runs]), ranking.setting_keys
    yield from fitted(
        [
            {
                "RUN": name,
                **{title: number(value) for title, value in ranking.results(run).items()},
                **{key: settings[key] for key in keys},
                "STATE": state_text(run.status),
                "STEP": step_text(run.status),
                "NOTE": note_text(run.status.notes),
            }
            for name, run, settings in zip(ranking.short_names, ranking.runs, cells, strict=True)
        ],
        keys,
    )
    yield from ranking.notes
    yield from marks_explained(run.status for run in ranking.runs)


def group_rows(ranking: Ranking, groups: Sequence[Group]) -> list[dict[str, str]]:
    """Return a row for each group. Those with no finished run have no figures."""
    rows = []
    for group, settings in zip(groups, as_cells([group.settings for group in groups]), strict=True):
        row = {}
        for metric in ranking.metrics:
            of = "" if metric == ranking.metric else f"{metric.name} "
            columns = metric.columns | ({} if metric.mode else {f"{metric.name} (last)": "last"})
            for title, which in columns.items():
                spread = group.spread(metric, which)
                row[f"MEAN {title}"] = number(spread.mean)
                row[f"{of}STD" if metric.mode else f"{of}STD ({which})"] = number(spread.std)
            row[f"{of}COUNT"] = str(len(group.runs) - group.left_out(metric))
        row["LEFT OUT"] = str(group.left_out(ranking.metric) or "")
        figures = row if group.finished else {}
        rows.append({**figures, **settings, "STATES": group.states})
    return rows


def groups_table(ranking: Ranking, groups: Sequence[Group]) -> Iterator[str]:
    rows, ranked = group_rows(ranking, groups), sum(bool(group.finished) for group in groups)
    keys = list({key: None for group in groups for key in group.settings})
    yield from fitted(rows[:ranked], keys)
    if any(group.left_out(ranking.metric) for group in groups[:ranked]):
        yield f"Left out are runs that have not finished, or have no finite {ranking.metric.name}."
    if rows[ranked:]:
        yield from ("", "No run has finished in:") if ranked else ("No run has finished in:",)
        yield from fitted(rows[ranked:], keys)
    yield from ranking.notes
    yield from marks_explained(run.status for run in ranking.runs)


def _unranked(metric: Metric, runs: Sequence[LoadedRun]) -> Record:
    """Return the fields that stand in for the best value of a metric with no direction."""
    kinds = () if metric.mode else ("lowest", "highest", "last")
    return {which: Spread.of([metric.value(run, which) for run in runs]).mean for which in kinds}


def _lost(runs: Sequence[LoadedRun]) -> Record:
    """Return the field that marks a figure of incomplete metrics, if it applies."""
    is_lost = any(run.status.history.metrics_lost_from is not None for run in runs)
    return {"metrics_lost": True} if is_lost else {}


def run_records(ranking: Ranking) -> list[Record]:
    """Return a record for each run, for JSON and CSV. The keys are public."""
    return [
        {
            "name": run.name,
            "path": str(run.path),
            "state": run.status.state,
            "step": run.status.step,
            "metric": ranking.metric.name,
            "best": ranking.metric.value(run, "best"),
            "last": ranking.metric.value(run, "last"),
            "settings": run.settings,
            "mode": ranking.metric.mode,
            "others": {
                metric.name: {
                    "mode": metric.mode,
                    "best": metric.value(run, "best"),
                    "last": metric.value(run, "last"),
                    **_unranked(metric, [run]),
                }
                for metric in ranking.metrics[1:]
            },
            "follow_ups": run.evaluated,
            "objectives": run.returned,
            **_unranked(ranking.metric, [run]),
            **_lost([run]),
        }
        for run in ranking.runs
    ]


def group_records(ranking: Ranking, groups: Sequence[Group]) -> list[Record]:
    """Return a record for each group, for JSON and CSV. The keys are public."""
    return [
        {
            "runs": [run.name for run in group.runs],
            "states": [run.status.state for run in group.runs],
            "metric": ranking.metric.name,
            **asdict(group.spread(ranking.metric)),
            "settings": group.settings,
            "mode": ranking.metric.mode,
            "others": {
                metric.name: {"mode": metric.mode, **asdict(group.spread(metric))}
                | _unranked(metric, group.finished)
                for metric in ranking.metrics[1:]
            },
            "left_out": group.left_out(ranking.metric),
            **_unranked(ranking.metric, group.finished),
            **_lost(group.finished),
        }
        for group in groups
    ]


def as_csv(records: Sequence[Record]) -> str:
    """Return CSV of the plain fields, the settings, the direction and then the other metrics."""
    parts = [
        [
            {
                k: v
                for k, v in record.items()
                if k not in ("path", "mode", *_LAST_COLUMNS) and not isinstance(v, dict)
            },
            record["settings"],
            {"mode": record["mode"]},
            {
                f"{name} {k}": v
                for name, other in record["others"].items()
                for k, v in other.items()
            },
            record.get("follow_ups", {}),
            record.get("objectives", {}),
            {key: record[key] for key in _LAST_COLUMNS if key in record},
        ]
        for record in records
    ]
    columns = [
        (at, key)
        for at in range(len(parts[0]))
        for key in {k: None for row in parts for k in row[at]}
    ]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_cell(key) for _, key in columns)
    writer.writerows([_cell(row[at].get(key)) for at, key in columns] for row in parts)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """Format a cell, and quote text that a spreadsheet would run as a formula."""
    if value is None or type(value) in (int, float):
        return value
    text = printable(show(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
