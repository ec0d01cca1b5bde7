"""The report's charts, as the plain data that plotly.js draws."""

import html
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from snaplaunch.common.wording import duration
from snaplaunch.report.cells import as_cells
from snaplaunch.report.groups import Group
from snaplaunch.report.ranking import Ranking
from snaplaunch.report.searches import searches_in
from snaplaunch.report.timeline import spans
from snaplaunch.runs.state import State, Status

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
    "pruned": "#8b5cf6",
    "failed": "#dc2626",
}


def colour(position: int) -> str:
    return _RUN_COLOURS[position % len(_RUN_COLOURS)]


def _text(text: str) -> str:
    """Escape a label, since Plotly reads it as HTML."""
    return html.escape(text, quote=False)


def _figure(title: str, data: list[Any], height: int = 300, **layout: Any) -> Figure:
    margin = {"l": 50, "r": 15, "t": 10, "b": 40}
    usual = {"height": height, "margin": margin, "showlegend": False, "hovermode": "closest"}
    return {"title": title, "data": data, "layout": usual | layout}


def _axis(title: str, values: Sequence[Any]) -> dict[str, Any]:
    numbers = [value for value in values if type(value) in (int, float)]
    kind = "linear" if len(numbers) == len(values) else "category"
    if kind == "linear" and numbers and min(numbers) > 0 and max(numbers) >= 30 * min(numbers):
        kind = "log"
    return {
        "title": {"text": _text(title)},
        "type": kind,
        "automargin": True,
        "exponentformat": "e",
    }


def run_colours(ranking: Ranking, groups: Sequence[Group]) -> list[str]:
    """Return each run's colour, which is its group's if there are groups."""
    places = {id(run): at for at, group in enumerate(groups) for run in group.runs}
    return [colour(places.get(id(run), at)) for at, run in enumerate(ranking.runs)]


def curve_figures(ranking: Ranking, groups: Sequence[Group]) -> Iterator[Figure]:
    logged = {name: None for run in ranking.runs for name in run.curves}
    asked = [metric.name for metric in ranking.metrics if metric.name in logged]
    for metric in dict.fromkeys([*asked, *logged]):
        traces = list(_bands(groups, metric) if groups else _lines(ranking, metric))
        peaks = [
            abs(y) for trace in traces if "fill" not in trace for y in trace["y"] if y is not None
        ]
        yield _figure(
            f"{metric}: mean and standard deviation" if groups else metric,
            traces[::-1],  # the best on top
            xaxis={"title": {"text": "step"}},
            yaxis=_axis("", peaks if "loss" in metric else []),
        )


def _line(name: str, steps: Sequence[int], values: Iterable[float], shade: str) -> Figure:
    return {
        "x": list(steps),
        "y": [None if math.isnan(value) else float(f"{value:.6g}") for value in values],
        "name": _text(name),
        "mode": "lines+markers" if len(steps) < 30 else "lines",
        "line": {"color": shade, "width": 1.5},
        "hovertemplate": "%{fullData.name}<br>step %{x}: %{y}<extra></extra>",
    }


def _lines(ranking: Ranking, metric: str) -> Iterator[Figure]:
    for at, (name, run) in enumerate(zip(ranking.short_names, ranking.runs, strict=True)):
        if curve := run.curves.get(metric):
            line = _line(name, curve.steps, curve.values, colour(at))
            yield line | ({"opacity": 0.4} if run.status.state == State.PRUNED else {})


def _bands(groups: Sequence[Group], metric: str) -> Iterator[Figure]:
    for at, group in enumerate(groups):
        if not (band := group.band(metric)):
            continue
        steps, spreads = (
            list(band),
            [(spread.mean or 0, spread.std or 0) for spread in band.values()],
        )
        line = _line(group.label, steps, (mean for mean, _ in spreads), colour(at))
        if len(steps) == 1:  # a band would have no width
            yield line | {"error_y": {"array": [std for _, std in spreads]}}
            continue
        yield line
        around = [
            *(mean + std for mean, std in spreads),
            *(mean - std for mean, std in spreads[::-1]),
        ]
        outline = _line(group.label, [*steps, *steps[::-1]], around, colour(at))
        del outline["hovertemplate"]
        yield outline | {
            "mode": "none",
            "fill": "toself",
            "fillcolor": f"{colour(at)}33",
            "hoverinfo": "skip",
        }


def setting_figures(ranking: Ranking, shades: Sequence[str]) -> Iterator[Figure]:
    cells = as_cells([run.settings for run in ranking.runs])
    runs = list(zip(ranking.runs, cells, ranking.short_names, shades, strict=True))
    which, lead = ("best", "") if ranking.metric.mode else ("last", "last ")
    for key in ranking.setting_keys:
        points = [
            (run.settings[key], _text(own[key]), best, _text(name), shade, _symbol(run.status))
            for run, own, name, shade in runs
            if key in run.settings and (best := ranking.metric.value(run, which)) is not None
        ]
        if len({repr(point[0]) for point in points}) < 2:
            continue
        values, texts, results, names, colours, symbols = zip(*points, strict=True)
        axis = _axis(key, values)
        trace = {
            "x": texts if axis["type"] == "category" else values,
            "y": results,
            "text": names,
            "mode": "markers",
            "marker": {"color": colours, "size": 10, "symbol": symbols},
            "hovertemplate": "%{text}<br>%{x}: %{y}<extra></extra>",
        }
        hollow = "; hollow if pruned" if "circle-open" in symbols else ""
        title = f"{lead}{ranking.metric.name} against {key}{hollow}"
        yield _figure(title, [trace], xaxis=axis, yaxis=_axis("", results))


def search_figures(ranking: Ranking) -> Iterator[Figure]:
    found, metric = list(searches_in(ranking)), ranking.metric
    for search in found:
        of = f" in {search.sweep}" if len(found) > 1 else ""
        scored = [
            (number, value, _text(run.path.name), _symbol(run.status))
            for number, (run, value) in enumerate(search.trials, 1)
            if value is not None
        ]
        if not scored:
            continue
        numbers, values, names, symbols = zip(*scored, strict=True)
        best = itertools.accumulate(values, max if metric.mode == "max" else min)
        dots = {
            "x": numbers,
            "y": values,
            "text": names,
            "mode": "markers",
            "marker": {"color": "#94a3b8", "size": 7, "symbol": symbols},
            "hovertemplate": "%{text}<br>%{y}<extra></extra>",
        }
        line = {
            "x": numbers,
            "y": list(best),
            "mode": "lines",
            "line": {"color": colour(0), "shape": "hv"},
            "hoverinfo": "skip",
        }
        title = f"best {metric.name} so far{of}"
        title += "; hollow if pruned" if "circle-open" in symbols else ""
        yield _figure(title, [dots, line], xaxis=_axis("trials", []), yaxis=_axis("", values))
        if len(shares := search.importances) > 1:
            bars = {
                "type": "bar",
                "orientation": "h",
                "x": list(shares.values()),
                "y": list(map(_text, shares)),
                "marker": {"color": colour(0)},
                "hovertemplate": "%{y}: %{x:.0%}<extra></extra>",
            }
            yield _figure(
                f"which settings mattered{of}",
                [bars],
                xaxis={"tickformat": ".0%", "title": {"text": "importance (PED-ANOVA)"}},
                yaxis={"type": "category", "autorange": "reversed", "automargin": True},
            )


def _symbol(status: Status) -> str:
    return "circle-open" if status.state == State.PRUNED else "circle"


def timeline_figure(ranking: Ranking, now: float) -> Figure:
    names = [_text(name) for name in ranking.short_names]
    found = [
        (
            row,
            span,
            _text(run.mask.text(f"{span.kind} {duration(span.end - span.start)} {span.why}")),
        )
        for row, run in enumerate(ranking.runs)
        for span in spans(run.status, now)
    ]
    traces: list[Any] = []
    for kind, shade in _SPAN_COLOURS.items():
        if not (chosen := [item for item in found if item[1].kind == kind]):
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
        if kind in ("interrupted", "pruned", "failed"):  # they may last no time at all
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
