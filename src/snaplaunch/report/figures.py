"""The report's charts, as the plain data that plotly.js draws."""

import html
import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from snaplaunch.common.wording import duration, show
from snaplaunch.report.ranking import Ranking, setting_keys, short_names
from snaplaunch.report.timeline import spans

Figure = dict[str, Any]

_RUN_COLOURS = (
    *("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2"),
    *("#ca8a04", "#dc2626", "#4d7c0f", "#6366f1", "#78350f", "#475569"),
)
_SPAN_COLOURS = {
    "queued": "#cbd5e1",
    "starting": "#93c5fd",
    "training": "#16a34a",
    "interrupted": "#f59e0b",
    "failed": "#dc2626",
}


def colour(position: int) -> str:
    return _RUN_COLOURS[position % len(_RUN_COLOURS)]


def _text(text: str) -> str:
    """Plotly reads its labels as HTML."""
    return html.escape(text, quote=False)


def _figure(title: str, data: list[Any], height: int = 300, **layout: Any) -> Figure:
    margin = {"l": 50, "r": 15, "t": 10, "b": 40}
    usual = {"height": height, "margin": margin, "showlegend": False, "hovermode": "closest"}
    return {"title": title, "data": data, "layout": usual | layout}


def _axis(title: str, values: Sequence[Any]) -> dict[str, Any]:
    numbers = [each for each in values if type(each) in (int, float)]
    kind = "linear" if len(numbers) == len(values) else "category"
    if kind == "linear" and numbers and min(numbers) > 0 and max(numbers) >= 30 * min(numbers):
        kind = "log"
    return {
        "title": {"text": _text(title)},
        "type": kind,
        "automargin": True,
        "exponentformat": "e",
    }


def curve_figures(ranking: Ranking) -> Iterator[Figure]:
    logged = {name: None for each in ranking.entries for name in each.curves}
    for metric in sorted(logged, key=lambda name: name != ranking.metric):
        traces: list[dict[str, Any]] = [
            {
                "x": list(curve.steps),
                "y": [
                    None if math.isnan(value) else float(f"{value:.6g}") for value in curve.values
                ],
                "name": _text(name),
                "mode": "lines+markers" if len(curve.steps) < 30 else "lines",
                "line": {"color": colour(position), "width": 1.5},
                "hovertemplate": "%{fullData.name}<br>step %{x}: %{y}<extra></extra>",
            }
            for position, (name, each) in enumerate(
                zip(short_names(ranking), ranking.entries, strict=True)
            )
            if (curve := each.curves.get(metric))
        ]
        peaks = [abs(y) for trace in traces for y in trace["y"] if y is not None]
        yield _figure(
            metric,
            traces,
            xaxis={"title": {"text": "step"}},
            yaxis=_axis("", peaks if "loss" in metric else []),
        )


def setting_figures(ranking: Ranking) -> Iterator[Figure]:
    for key in setting_keys(ranking):
        points = [
            (each.settings[key], each.best, _text(name), colour(position))
            for position, (name, each) in enumerate(
                zip(short_names(ranking), ranking.entries, strict=True)
            )
            if key in each.settings and each.best is not None
        ]
        if len({repr(point[0]) for point in points}) < 2:
            continue
        values, results, names, colours = zip(*points, strict=True)
        axis = _axis(key, values)
        trace = {
            "x": [_text(show(value)) for value in values] if axis["type"] == "category" else values,
            "y": results,
            "text": names,
            "mode": "markers",
            "marker": {"color": colours, "size": 10},
            "hovertemplate": "%{text}<br>%{x}: %{y}<extra></extra>",
        }
        yield _figure(
            f"{ranking.metric} against {key}", [trace], xaxis=axis, yaxis=_axis("", results)
        )


def timeline_figure(ranking: Ranking, now: float) -> Figure:
    names = [_text(name) for name in short_names(ranking)]
    found = [
        (
            row,
            span,
            _text(entry.run.mask.text(f"{span.kind} {duration(span.end - span.start)} {span.why}")),
        )
        for row, entry in enumerate(ranking.entries)
        for span in spans(entry.status, now)
    ]
    traces: list[Any] = []
    for kind, shade in _SPAN_COLOURS.items():
        if not (chosen := [each for each in found if each[1].kind == kind]):
            continue
        rows, own, texts = zip(*chosen, strict=True)
        starts = [datetime.fromtimestamp(span.start).isoformat() for span in own]
        shared = {
            "y": rows,
            "hovertext": texts,
            "hoverinfo": "text",
            "name": kind,
            "legendgroup": kind,
        }
        lengths = [1000 * (span.end - span.start) for span in own]
        traces.append(
            {
                **shared,
                "type": "bar",
                "orientation": "h",
                "base": starts,
                "x": lengths,
                "width": 0.6,
                "marker": {"color": shade},
            }
        )
        if kind in ("interrupted", "failed"):  # they may last no time at all
            marker = {
                "color": shade,
                "size": 12,
                "symbol": "diamond",
                "line": {"color": "white", "width": 1},
            }
            traces.append(
                {**shared, "x": starts, "mode": "markers", "marker": marker, "showlegend": False}
            )
    return _figure(
        "",
        traces,
        height=90 + 24 * len(names),
        barmode="overlay",
        showlegend=True,
        legend={"orientation": "h", "y": 1, "yanchor": "bottom"},
        xaxis={"type": "date"},
        yaxis={
            "tickvals": list(range(len(names))),
            "ticktext": names,
            "autorange": "reversed",
            "automargin": True,
            "zeroline": False,
        },
    )
