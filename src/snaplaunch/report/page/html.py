"""`snaplaunch report`: one HTML file that needs no network and no server."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import publishing
from snaplaunch.report.cells import as_cells, gpu_texts, state_text, step_text, why_ended
from snaplaunch.report.comparison import group_rows
from snaplaunch.report.forecast import last_measured, speed_text
from snaplaunch.report.groups import Group
from snaplaunch.report.loaded import LoadedRun
from snaplaunch.report.page import figures
from snaplaunch.report.ranking import Ranking
from snaplaunch.report.tables import number
from snaplaunch.report.timeline import allocation

_OURS = b"content=\"default-src 'none'; script-src 'unsafe-inline'; style-src"  # in every version


def default_path(home: Path) -> Path:
    """Return report.html in the folder of the runs, unless that is a file of the user's."""
    path = home / "report.html"
    if path.exists() and not (path.is_file() and _OURS in path.read_bytes()[:1000]):
        raise Refusal(f"{path} exists, and is no report of ours.", "Choose a place with -o FILE.")
    return path


def write_page(ranking: Ranking, groups: Sequence[Group], title: str, path: Path) -> None:
    loader = jinja2.PackageLoader("snaplaunch.report.page", "assets")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    now, keys = time.time(), ranking.setting_keys
    named = list(zip(ranking.short_names, ranking.runs, strict=True))
    has_gpus = any(attempt.gpus for run in ranking.runs for attempt in run.status.history.attempts)
    settings = as_cells([run.settings for run in ranking.runs])
    colours = figures.run_colours(ranking, groups)
    coloured = list(
        zip(
            groups,
            map(figures.colour, range(len(groups))),
            group_rows(ranking, groups),
            strict=True,
        )
    )
    text = environment.get_template("page.html").render(
        title=title,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        ranking=ranking,
        keys=keys,
        has_gpus=has_gpus,
        has_notes=any(run.status.notes for run in ranking.runs),
        titles=list(ranking.results(ranking.runs[0])),
        groups=[(colour, row) for group, colour, row in coloured if group.finished],
        unfinished=[(colour, row) for group, colour, row in coloured if not group.finished],
        rows=[
            _row(name, run, ranking, cells, now, has_gpus) | {"colour": colour}
            for (name, run), cells, colour in zip(named, settings, colours, strict=True)
        ],
        failures=[failure for name, run in named for failure in _failures(name, run)],
        searches=list(figures.search_figures(ranking)),
        curves=list(figures.curve_figures(ranking, groups)),
        settings=list(figures.setting_figures(ranking, colours)),
        timeline=figures.timeline_figure(ranking, now),
        plotly=get_plotlyjs(),
    )
    try:
        with publishing(path, durable=False) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise Refusal(
            f"Cannot write {path}: {error.strerror}.", "Choose a place with -o FILE."
        ) from error


def _row(
    name: str,
    run: LoadedRun,
    ranking: Ranking,
    settings: dict[str, str],
    now: float,
    has_gpus: bool,
) -> dict[str, Any]:
    """Return a run's table row. A cell is its text, and the number to sort by if it has one."""
    status, share = run.status, allocation(run.status, now).kept_share
    measured = last_measured(status)
    numbers = {key: value for key, value in run.settings.items() if type(value) in (int, float)}
    cells: list[tuple[str, Any]] = [
        *((number(value), value) for value in ranking.results(run).values()),
        *((text, numbers.get(key)) for key, text in settings.items()),
        (step_text(status), status.step),
        (str(len(status.history.attempts)), len(status.history.attempts)),
        ("" if share is None else f"{share:.0%}", share),
        (speed_text(measured), measured and measured.steps_per_second),
    ]
    if has_gpus:
        gpus = next(
            (attempt.gpus for attempt in reversed(status.history.attempts) if attempt.gpus), None
        )
        use, memory = gpu_texts(gpus)
        cells += [(use, gpus and gpus.use), (memory, gpus and gpus.peak_memory)]
    state = {"state": status.state, "state_text": state_text(status), "why": why_ended(status)}
    return {"name": name, "cells": cells, "note": "; ".join(status.notes), **state}


def _failures(name: str, run: LoadedRun) -> list[dict[str, Any]]:
    status = run.status
    hide = replace(run.mask, spared=str(status.run.path)).text
    if status.problem:
        return [{"run": name, "headline": status.problem, "advice": "", "text": "", "open": True}]
    failures = [
        (f"{name}, attempt {attempt.number}", attempt.failure)
        for attempt in status.history.attempts
    ]
    return [
        {
            "run": place,
            "headline": hide(failure.headline),
            "advice": failure.advice,
            "text": hide(f"{failure.details}\n{failure.traceback}".strip()),
            "open": failure is status.failure,
        }
        for place, failure in [*failures, (name, status.false_start)]
        if failure
    ]
