"""The metrics of a script with no session, which rank 0's agent writes for it.

They come as messages from the client, or from lines of output that `script_metrics` matches.
"""

import json
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snaplaunch.common import wording
from snaplaunch.common.retrying import SECONDS
from snaplaunch.common.terminal import write_all
from snaplaunch.job.environment import contained, shared_environment
from snaplaunch.job.trackers import Trackers
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.metrics.log import MetricLog, drop_from
from snaplaunch.runs.output import Output, Row
from snaplaunch.runs.spec import JobSpec

_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_RETRY_SECONDS = 1


class ScriptMetrics:
    def __init__(
        self,
        run: Run,
        spec: JobSpec,
        may_write: Callable[[], bool],
        give_receipt: Callable[[], None],
        named_pipe: Path | None = None,
    ) -> None:
        self._run, self._spec, self._output = run, spec, Output(run.output)
        self._may_write, self._give_receipt = may_write, give_receipt
        self._patterns = list(map(re.compile, spec.script.metrics))
        # Both ends stay open here, so writers may come and go.
        if named_pipe:
            self._reader, self.pipe = os.open(named_pipe, os.O_RDWR), str(named_pipe)
        else:
            self._reader, writer = os.pipe()
            self.pipe = f"/proc/{os.getpid()}/fd/{writer}"
        os.set_blocking(self._reader, False)
        self._unfinished = b""
        self._log: MetricLog | None = None
        self._trackers: Trackers | None = None
        self._earlier: dict[str, int] = {}  # the last step of each metric in the attempts before
        self._seen: dict[str, int] = {}  # and in this one
        self._values: dict[str, float] = {}  # the last of each metric in this one
        self._counts_steps = self._has_begun = False
        self._unwritten: deque[dict[str, Any]] = deque()  # messages that could not be written yet
        self._tried_at = 0.0
        self._current = 0
        self.unwritten_from: int | None = None  # the first step that the disk has not taken
        self.steps: list[int] = []  # the first and the highest of this attempt
        self.caveats: list[str] = []

    def fileno(self) -> int:
        return self._reader

    def pump(self) -> None:
        messages = []
        with suppress(BlockingIOError):
            data = self._unfinished + os.read(self._reader, 1 << 20)
            *lines, self._unfinished = data.split(b"\n")
            for line in lines:
                with suppress(ValueError):  # its writer was killed, or another cut into it
                    messages.append(json.loads(line))
        self.caveats += [message["caveat"] for message in messages if "caveat" in message]
        self._write([message for message in messages if "step" in message])
        if any("receipt" in message for message in messages):
            self._give_receipt()

    def retry(self) -> None:
        """Write what the disk did not take before, if it is time for another try."""
        if time.monotonic() > self._tried_at + _RETRY_SECONDS:
            self._write([])

    def scan(self, line: bytes) -> None:
        """Log the metrics that `script_metrics` matches in a line of rank 0's output."""
        text = _COLOURS.sub("", line.decode(errors="replace")) if self._patterns else ""
        for match in filter(None, (pattern.search(text) for pattern in self._patterns)):
            values = {}
            for name, found in match.groupdict().items():
                with suppress(TypeError, ValueError):
                    values[name] = float(re.sub(r",(?=\d{3}\b)|[.,;%]+$", "", found))
            step = values.pop("step", math.nan)
            if values or math.isfinite(step):
                self._write(
                    [{"values": values, "step": int(step) if math.isfinite(step) else None}]
                )

    def _write(self, messages: list[dict[str, Any]]) -> None:
        """Write messages in one batch, so that a slow disk does not hold up the script."""
        if not (messages or self.unwritten_from is not None) or not self._may_write():
            return
        self._unwritten += messages
        self._tried_at = time.monotonic()
        try:
            if not self._has_begun:
                self._begin()
            elif self._log is None:
                self._open()
            while self._unwritten:
                if "values" in (first := self._unwritten[0]):
                    self._add(first["values"], first["step"])
                else:
                    self._rewind(first["step"])
                self._unwritten.popleft()
            assert self._log
            self._log.flush()
            self.unwritten_from = None
        except OSError as error:
            if self.unwritten_from is None:
                text = (
                    f"snaplaunch: warning: metrics are kept in memory: {wording.os_error(error)}\n"
                )
                write_all(1, os.fsencode(text))
            self.unwritten_from = self._current
            self._reach(message["step"] for message in messages if message["step"] is not None)

    def _reach(self, steps: Iterable[int]) -> None:
        if known := [*self.steps, *steps]:
            self.steps = [known[0], max(known)]

    def _add(self, values: Mapping[str, float], step: int | None) -> None:
        """Log values. Safe to retry: no state changes until the file has what it needs."""
        values = {name: value for name, value in values.items() if name != "step"}
        self._counts_steps |= step is not None
        step = self._implied_step(values) if step is None else step
        new = values.keys() - self._seen.keys()
        if repeated := [name for name in new if self._earlier.get(name, -math.inf) >= step]:
            self._close_log()
            drop_from(self._output, step, repeated)
            self._open()
        assert self._log
        if self._would_replace(values, step):
            self._log.flush()
            with suppress(OSError):  # the values then wait for the next flush
                self._log.add_apart(step, values)
        elif values:
            self._log.add(step, values)
        self._values |= values
        self._current = step
        self._reach([step])
        self._seen |= dict.fromkeys(values, step)

    def _would_replace(self, values: Mapping[str, float], step: int) -> bool:
        """Whether this attempt has logged another value for one of these names at this step."""
        return any(
            self._seen.get(name) == step and repr(self._values[name]) != repr(value)
            for name, value in values.items()
        )

    def _implied_step(self, names: Iterable[str]) -> int:
        """Return the last step that the script named or, if it names none, a running count."""
        latest = self._earlier | self._seen
        is_taken = any(latest.get(name) == self._current for name in names)
        return self._current + 1 if is_taken and not self._counts_steps else self._current

    def _rewind(self, step: int) -> None:
        """Drop the rows after the step from which an adapter resumes, as they will come again."""
        self._current, self._counts_steps = step, True
        self._open(step)

    def _begin(self) -> None:
        self._open()  # first, so that a file of the script's own is not read as our history
        for row in self._output.rows():
            self._current = int(row.pop("step"))
            self._earlier |= dict.fromkeys(row, self._current)
        if (loggers := self._spec.script.loggers) and not self._trackers:
            environment = shared_environment(self._run, self._spec, os.environ)
            python, environment = contained(
                self._run, self._spec, [self._spec.python], environment, os.environ
            )
            self._trackers = Trackers(loggers, self._run, None, python, environment)
        self._has_begun = True

    def _open(self, last_step: float = math.inf) -> None:
        self._close_log()
        self._log = MetricLog(self._output, last_step, prints=False)
        self._log.listener = self._track

    def _close_log(self) -> None:
        if self._log:
            self._log.flush()
            log, self._log = self._log, None
            log.close()

    def _track(self, row: Row) -> None:
        """Send the trackers only the steps beyond earlier attempts', as they cannot delete any."""
        news = {k: v for k, v in row.items() if row["step"] > self._earlier.get(k, -math.inf)}
        if self._trackers and len(news) > 1:
            self._trackers.send(news)

    def close(self, outcome: Outcome, may_wait: Callable[[], bool]) -> None:
        """Flush and close. `may_wait` sends a heartbeat, and returns False once asked to stop."""
        self.pump()
        if self._spec.slurm:  # nobody watches a job, so it waits for room
            deadline = time.monotonic() + SECONDS
            while self.unwritten_from is not None and time.monotonic() < deadline and may_wait():
                time.sleep(_RETRY_SECONDS)
                self._write([])
        if self.unwritten_from is not None:
            text = f"snaplaunch: warning: the metrics from step {self.unwritten_from} on are lost."
            write_all(1, f"{text}\n".encode())
        if self._trackers:
            self._trackers.close(outcome, may_wait)
