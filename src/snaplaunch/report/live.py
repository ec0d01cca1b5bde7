"""`status --watch`: a table of runs that fits the terminal, drawn again as they go on."""

import functools
import itertools
import math
import os
import re
import shutil
import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from wcwidth import wcswidth

from snaplaunch.common.wording import count, duration, tally
from snaplaunch.report.cells import step_text, why_ended
from snaplaunch.report.curves import read_curves
from snaplaunch.report.forecast import forecast_of, last_measured, speed_text
from snaplaunch.report.tables import table
from snaplaunch.runs.metrics import metric_names
from snaplaunch.runs.metrics.rows import read_rows
from snaplaunch.runs.output import Output, format_metrics
from snaplaunch.runs.state import State, Status
from snaplaunch.slurm.observer import Observer

_BAR, _CURVE, _SHORTEST_NAME, _LONGEST_DETAIL = 10, 16, 24, 60
_LEVELS = "▁▂▃▄▅▆▇█"
_RECENT_BYTES = 1 << 19  # of a run's metrics, which its curve shows
_DROPPED_FIRST = ("DETAIL", "STEPS/S", "PROGRESS", "CURVE", "LEFT", "METRIC")
_FIRST = (State.RUNNING, State.FAILED, State.UNKNOWN, State.INTERRUPTED, State.QUEUED)


def frame(statuses: Sequence[Status], observer: Observer, width: int, height: int) -> list[str]:
    """Return at most `height` lines. Running and failed runs come first, and then the newest."""

    def place(status: Status) -> tuple[int, float]:
        rank = _FIRST.index(status.state) if status.state in _FIRST else len(_FIRST)
        return rank, status.identity.created * (1 if status.is_live else -1)

    states = Counter(status.state for status in statuses).most_common()
    shown = sorted(statuses, key=place)[: max(1, height - 3)]
    sweeps = {status.sweep_name for status in statuses}
    sweep = sweeps.pop() if len(sweeps) == 1 else ""
    rows = [_row(status, observer, sweep) for status in shown]
    heading = f"{count(len(statuses), 'trial' if sweep else 'run')}: {tally(states)}"
    lines = [heading, *_fitted(rows, width)]
    lines += [f"... {len(statuses) - len(shown):,} more"] if len(shown) < len(statuses) else []
    return [_cut(line, width) for line in lines]


def _row(status: Status, observer: Observer, sweep: str) -> dict[str, str]:
    is_running = status.state == State.RUNNING
    forecast = forecast_of(status, observer) if is_running else None
    done = (
        _BAR * min(status.step, status.max_steps) // status.max_steps if status.max_steps else None
    )
    metrics = Output(status.run.output).metrics
    metric, curve = (
        _metric(metrics, os.stat(metrics).st_size) if os.path.exists(metrics) else ("", "")
    )
    detail = status.problem or (status.failure.headline if status.failure else why_ended(status))
    return {
        "RUN": status.identity.name.removeprefix(f"{sweep}/"),
        "STATE": status.state,
        "PROGRESS": "" if done is None else "█" * done + "░" * (_BAR - done),
        "STEP": step_text(status),
        "STEPS/S": speed_text(last_measured(status)) if is_running else "",
        "LEFT": duration(forecast.seconds_left) if forecast else "",
        "METRIC": metric,
        "CURVE": curve,
        "DETAIL": detail[:_LONGEST_DETAIL],
    }


@functools.lru_cache(1000)
def _metric(path: Path, size: int) -> tuple[str, str]:
    """Return the latest value and the curve. `size` makes a file that has grown be read again."""
    curves = read_curves(read_rows(path, _RECENT_BYTES), None)
    if (name := metric_names.preferred(curves)) is None:
        return "", ""
    return format_metrics({name: curves[name].last}), sparkline(curves[name].values)


def sparkline(values: Sequence[float]) -> str:
    finite = list(filter(math.isfinite, values))
    size = min(_CURVE, len(finite))
    if size < 2:
        return ""
    ends = [len(finite) * n // size for n in range(size + 1)]
    means = [statistics.fmean(finite[start:end]) for start, end in itertools.pairwise(ends)]
    if min(means) > 0:  # or a loss's first values would leave the rest flat
        means = list(map(math.log, means))
    low, span = min(means), max(means) - min(means)
    return "".join(_LEVELS[round(7 * (mean - low) / span) if span else 0] for mean in means)


def _fitted(rows: list[dict[str, str]], width: int) -> list[str]:
    """Shorten the names, and then leave out columns, until the table fits."""
    for dropped in range(len(_DROPPED_FIRST) + 1):
        kept = [{k: v for k, v in row.items() if k not in _DROPPED_FIRST[:dropped]} for row in rows]
        longest = max(len(row["RUN"]) for row in rows)
        room = longest + width - max(map(wcswidth, table(kept)))
        if room >= min(longest, _SHORTEST_NAME):
            break
    room = max(room, 5)
    for row in (row for row in kept if len(row["RUN"]) > room):
        name = re.sub(r"-[0-9a-f]{7,8}$", "", row["RUN"])  # names differ just before the hash
        row["RUN"] = (
            name if len(name) <= room else f"{name[: room // 4]}…{name[room // 4 + 1 - room :]}"
        )
    return list(table(kept))


def _cut(line: str, width: int) -> str:
    while wcswidth(line) > width:
        line = line[:-1]
    return line


class Screen:
    """Shows frames in place on a terminal. Elsewhere it prints one whenever a state changes."""

    def __init__(self) -> None:
        self._is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._lines: list[str] = []
        self._states: list[State] = []

    def show(self, statuses: Sequence[Status], observer: Observer) -> None:
        states = [status.state for status in statuses]
        if self._is_terminal:
            self._lines = frame(statuses, observer, *shutil.get_terminal_size())
            print("\x1b[H" + "\n".join(f"\x1b[K{line}" for line in self._lines[:-1]))
            print(f"\x1b[J{self._lines[-1]}", end="", flush=True)
        elif states != self._states:
            print(*frame(statuses, observer, 200, len(statuses) + 3), "", sep="\n", flush=True)
        self._states = states

    @contextmanager
    def opened(self) -> Iterator["Screen"]:
        """Use the terminal's second screen, and leave the last frame on the first."""
        if self._is_terminal:
            print("\x1b[?1049h\x1b[?25l", end="")
        try:
            yield self
        finally:
            if self._is_terminal:
                print("\x1b[?1049l\x1b[?25h" + "\n".join(self._lines), flush=True)
