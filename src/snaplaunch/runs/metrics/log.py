"""metrics.jsonl: one line for each logged step, in one history across all attempts."""

import json
import math
import mmap
import time
from collections.abc import Callable, Collection, Mapping
from typing import BinaryIO

from snaplaunch.common.records import publishing
from snaplaunch.runs.metrics.mirror import Mirror, withdraw
from snaplaunch.runs.output import Output, Row, format_metrics, parse_row

_PRINT_SECONDS = 2


class MetricLog:
    def __init__(self, output: Output, step: float | None, *, prints: bool = True) -> None:
        """Open the log, and drop the lines after `step` (all if None), whose steps run again."""
        output.own.mkdir(exist_ok=True)
        self._file = output.own_metrics.open("a+b", buffering=0)
        self._mirror = Mirror(output.public_metrics, output.own_metrics)
        self._last, self._last_start, end = _last_row(self._file, step)
        self._cut(end)
        self._mirror.catch_up()
        self._pending: Row = {}
        self._torn_at: int | None = None  # where a line starts that could not be finished
        self._prints = prints
        self._printed_at = -math.inf
        self._names: set[str] = set()
        self.listener: Callable[[Row], None] = lambda row: None

    def _cut(self, size: int) -> int:
        self._mirror.cut(size)
        return self._file.truncate(size)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        if self._pending and self._pending["step"] != step:
            self.flush()
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._pending |= {"step": step} | finite | {"step": step}

    def add_apart(self, step: int, values: Mapping[str, float]) -> None:
        """Write values from outside the loop, on a new line if they would replace any."""
        self.flush()
        if self._last.keys() & values.keys() - {"step"}:
            self._last = {}
        self.add(step, values)
        self.flush()

    def flush(self) -> None:
        """Write the pending row. If that fails, the values stay for the next call."""
        if not (news := self._pending):
            return
        row, start = news, self._torn_at
        if self._last.get("step") == news["step"]:  # as when a cut validation is redone
            row, start = self._last | news, self._last_start
        start = self._torn_at = self._file.seek(0, 2) if start is None else self._cut(start)
        line = json.dumps(row).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]
        self._last, self._last_start, self._pending, self._torn_at = row, start, {}, None
        self._mirror.catch_up()
        self.listener(news)
        if self._prints:
            self._print(news)

    def _print(self, row: Row) -> None:
        """Show a line every few seconds, and any that has rarer metrics than the usual ones."""
        self._names = self._names & row.keys() or set(row)
        if time.monotonic() > self._printed_at + _PRINT_SECONDS or row.keys() - self._names:
            self._printed_at = time.monotonic()
            print(f"step {row['step']}  {format_metrics(row)}", flush=True)

    def close(self) -> None:
        self._file.close()


def drop_from(output: Output, step: int, names: Collection[str]) -> None:
    """Take the values of some metrics out of the history, from a step on."""
    withdraw(output.public_metrics, output.own_metrics)  # the next `MetricLog` makes it again
    with publishing(output.own_metrics) as partial, partial.open("w") as file:
        for row in output.rows():
            kept = {k: v for k, v in row.items() if row["step"] < step or k not in names}
            if len(kept) > 1:
                print(json.dumps(kept), file=file)


def _last_row(file: BinaryIO, step: float | None) -> tuple[Row, int, int]:
    """Return the last row at or before `step`, with its start and end offsets in the file."""
    end, start, last = file.seek(0, 2), 0, None
    if end and step is not None:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                row = parse_row(text[start:end])
                if row and row["step"] <= step:
                    last = row
                    break
                end = start
    return last or {}, start, end if last else 0
