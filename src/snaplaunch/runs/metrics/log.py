"""Write metrics.jsonl: one line for each logged step, in one history across all attempts.

An attempt has one `MetricLog`. A session holds it in rank 0, since it also works with no agent.
For any other script the first node's agent holds it, through a `ScriptLog`.
"""

import json
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress

from snaplaunch.common.records import publishing
from snaplaunch.runs.metrics.mirror import Mirror, withdraw
from snaplaunch.runs.metrics.rows import Row, last_row
from snaplaunch.runs.output import Output, format_metrics

_PRINT_SECONDS = 2


class MetricLog:
    def __init__(self, output: Output, step: float | None, *, prints: bool = True) -> None:
        """Open the log, and drop the lines after `step` (all if None), whose steps run again."""
        self._output = output
        self._open(-math.inf if step is None else step)
        self._pending: Row = {}
        self._torn_at: int | None = None  # where a line starts that could not be finished
        self._prints = prints
        self._printed_at = -math.inf
        self._names: set[str] = set()
        self.listener: Callable[[Row], None] = lambda row: None

    def _open(self, step: float) -> None:
        output = self._output
        output.own.mkdir(exist_ok=True)
        self._file = output.own_metrics.open("a+b", buffering=0)
        self._mirror = Mirror(output.public_metrics, output.own_metrics)
        self._last, self._last_start, end = last_row(self._file, step)
        self._cut(end)
        self._mirror.catch_up()

    def rewind(self, step: int) -> None:
        """Drop the lines after `step`. After an error, call this again before anything else."""
        self.flush()
        self.close()
        self._open(step)

    def drop(self, names: Collection[str], step: int) -> None:
        """Drop some metrics from a step on. After an error, call this again first."""
        self.flush()
        self.close()
        output = self._output
        withdraw(output.public_metrics, output.own_metrics)  # `_open` makes it again
        with publishing(output.own_metrics) as partial, partial.open("w") as file:
            for row in output.rows():
                kept = {k: v for k, v in row.items() if row["step"] < step or k not in names}
                if len(kept) > 1:
                    print(json.dumps(kept), file=file)
        self._open(math.inf)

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


class ScriptLog:
    """Fits a script's values into the history, though it may skip, repeat or omit their steps.

    A call that fails with an `OSError` changes nothing that its repetition would not.
    """

    def __init__(self, output: Output) -> None:
        # This comes first, so that a file of the script's own is not read as our history.
        self._log = MetricLog(output, math.inf, prints=False)
        self._log.listener = self._pass_on
        self.listener: Callable[[Row], None] = lambda row: None
        self.step = 0
        self._counts_steps = False
        self._earlier: dict[str, int] = {}  # the last step of each metric in the attempts before
        self._seen: dict[str, int] = {}  # and in this one
        self._values: dict[str, float] = {}  # the last of each metric in this one
        for row in output.rows():
            self.step = int(row.pop("step"))
            self._earlier |= dict.fromkeys(row, self.step)

    def add(self, values: Mapping[str, float], step: int | None, may_go_back: bool = False) -> None:
        """Log values. A metric that starts again at an earlier step loses its values from there.

        That is when an attempt first logs it, and with `may_go_back` at any time.
        """
        values = {name: value for name, value in values.items() if name != "step"}
        self._counts_steps |= step is not None
        step = self._implied_step(values) if step is None else step
        for name in (name for name in values if may_go_back and self._seen.get(name, step) > step):
            self._earlier[name] = max(self._earlier.get(name, step), self._seen.pop(name))
        new = values.keys() - self._seen.keys()
        if repeated := [name for name in new if self._earlier.get(name, -math.inf) >= step]:
            self._log.drop(repeated, step)
        if self._would_replace(values, step):
            self._log.flush()
            with suppress(OSError):  # the values then wait for the next flush
                self._log.add_apart(step, values)
        elif values:
            self._log.add(step, values)
        self._values |= values
        self.step = step
        self._seen |= dict.fromkeys(values, step)

    def rewind(self, step: int) -> None:
        """Drop the rows after the step from which an adapter resumes, as they will come again."""
        self.step, self._counts_steps = step, True
        self._log.rewind(step)

    def flush(self) -> None:
        self._log.flush()

    def _would_replace(self, values: Mapping[str, float], step: int) -> bool:
        """Whether this attempt has logged another value for one of these names at this step."""
        return any(
            self._seen.get(name) == step and repr(self._values[name]) != repr(value)
            for name, value in values.items()
        )

    def _implied_step(self, names: Iterable[str]) -> int:
        """Return the last step that the script named or, if it names none, a running count."""
        latest = self._earlier | self._seen
        is_taken = any(latest.get(name) == self.step for name in names)
        return self.step + 1 if is_taken and not self._counts_steps else self.step

    def _pass_on(self, row: Row) -> None:
        """Give the listener only the steps beyond earlier attempts'. A tracker cannot delete."""
        news = {k: v for k, v in row.items() if row["step"] > self._earlier.get(k, -math.inf)}
        if len(news) > 1:
            self.listener(news)
