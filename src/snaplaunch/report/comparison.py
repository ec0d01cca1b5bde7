"""`snaplaunch compare`: a ranking of runs or of groups, as a table, JSON or CSV."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from snaplaunch.common.wording import printable, show
from snaplaunch.report.cells import marks_explained, note_text, state_text, step_text
from snaplaunch.report.groups import Group
from snaplaunch.report.ranking import Entry, Metric, Ranking
from snaplaunch.report.settings import as_cells
from snaplaunch.report.tables import number, table

Record = dict[str, Any]

_LAST_COLUMNS = ("left_out", "metrics_lost")


def runs_table(ranking: Ranking) -> Iterator[str]:
    cells = as_cells([each.settings for each in ranking.entries])
    yield from table(
        [
            {
                "RUN": name,
                **{title: number(value) for title, value in ranking.results(each).items()},
                **settings,
                "STATE": state_text(each.status),
                "STEP": step_text(each.status),
                "NOTE": note_text(each.status.notes),
            }
            for name, each, settings in zip(
                ranking.short_names, ranking.entries, cells, strict=True
            )
        ]
    )
    yield from ranking.notes
    yield from marks_explained(each.status for each in ranking.entries)


def group_rows(ranking: Ranking, groups: Sequence[Group]) -> list[dict[str, str]]:
    """Return a row for each group. Those with no finished run have no figures."""
    rows = []
    for group, settings in zip(groups, as_cells([each.settings for each in groups]), strict=True):
        row = {}
        for metric in ranking.metrics:
            of = "" if metric == ranking.metric else f"{metric.name} "
            columns = metric.columns | ({} if metric.mode else {f"{metric.name} (last)": "last"})
            for title, which in columns.items():
                spread = group.spread(metric, which)
                row[f"MEAN {title}"] = number(spread.mean)
                row[f"{of}STD" if metric.mode else f"{of}STD ({which})"] = number(spread.std)
            row[f"{of}COUNT"] = str(len(group.entries) - group.left_out(metric))
        row["LEFT OUT"] = str(group.left_out(ranking.metric) or "")
        figures = row if group.finished else {}
        rows.append({**figures, **settings, "STATES": group.states})
    return rows


def groups_table(ranking: Ranking, groups: Sequence[Group]) -> Iterator[str]:
    rows, ranked = group_rows(ranking, groups), sum(bool(each.finished) for each in groups)
    yield from table(rows[:ranked])
    if any(each.left_out(ranking.metric) for each in groups[:ranked]):
        yield f"Left out are runs that have not finished, or have no finite {ranking.metric.name}."
    if rows[ranked:]:
        yield from ("", "No run has finished in:") if ranked else ("No run has finished in:",)
        yield from table(rows[ranked:])
    yield from ranking.notes
    yield from marks_explained(each.status for each in ranking.entries)


def _unranked(metric: Metric, value: Callable[[Metric, str], float | None]) -> Record:
    """Return the fields that stand in for the best value of a metric with no direction."""
    return {} if metric.mode else {x: value(metric, x) for x in ("lowest", "highest", "last")}


def _lost(entries: Sequence[Entry]) -> Record:
    """Return the field that marks a figure of incomplete metrics, if it applies."""
    is_lost = any(each.status.history.metrics_lost_from is not None for each in entries)
    return {"metrics_lost": True} if is_lost else {}


def _means(group: Group) -> Callable[[Metric, str], float | None]:
    return lambda metric, which: group.spread(metric, which).mean


def run_records(ranking: Ranking) -> list[Record]:
    """These names are public."""
    return [
        {
            "name": each.status.identity.name,
            "path": str(each.status.run.path),
            "state": each.status.state,
            "step": each.status.step,
            "metric": ranking.metric.name,
            "best": each.best(ranking.metric),
            "last": each.last(ranking.metric),
            "settings": each.settings,
            "mode": ranking.metric.mode,
            "others": {
                metric.name: {
                    "mode": metric.mode,
                    "best": each.best(metric),
                    "last": each.last(metric),
                    **_unranked(metric, each.value),
                }
                for metric in ranking.metrics[1:]
            },
            "follow_ups": each.follow_ups,
            "objectives": each.objectives,
            **_unranked(ranking.metric, each.value),
            **_lost([each]),
        }
        for each in ranking.entries
    ]


def group_records(ranking: Ranking, groups: Sequence[Group]) -> list[Record]:
    """These names are public."""
    return [
        {
            "runs": [each.status.identity.name for each in group.entries],
            "states": [each.status.state for each in group.entries],
            "metric": ranking.metric.name,
            **asdict(group.spread(ranking.metric)),
            "settings": group.settings,
            "mode": ranking.metric.mode,
            "others": {
                metric.name: {"mode": metric.mode, **asdict(group.spread(metric))}
                | _unranked(metric, _means(group))
                for metric in ranking.metrics[1:]
            },
            "left_out": group.left_out(ranking.metric),
            **_unranked(ranking.metric, _means(group)),
            **_lost(group.finished),
        }
        for group in groups
    ]


def as_csv(records: Sequence[Record]) -> str:
    """The plain fields, the settings, and then the direction and the other metrics."""
    parts = [
        [
            {
                k: v
                for k, v in each.items()
                if k not in ("path", "mode", *_LAST_COLUMNS) and not isinstance(v, dict)
            },
            each["settings"],
            {"mode": each["mode"]},
            {f"{name} {k}": v for name, other in each["others"].items() for k, v in other.items()},
            each.get("follow_ups", {}),
            each.get("objectives", {}),
            {key: each[key] for key in _LAST_COLUMNS if key in each},
        ]
        for each in records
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
    """A spreadsheet would run text that starts like a formula."""
    if value is None or type(value) in (int, float):
        return value
    text = printable(show(value))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
