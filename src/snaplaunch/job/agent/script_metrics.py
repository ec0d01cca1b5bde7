"""The metrics of a script with no session, which rank 0's agent writes for it.

Each source turns what it finds into messages for `_write`: the client's pipe, the lines of
output that `script_metrics` matches, and `script_metrics_file`. A message has a `step`, which may
be None, and `values`. One without values says that an adapter resumes from that step.
"""

import json
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from snaplaunch.checkpoints.manifest import has_saved_a_loop
from snaplaunch.client import BACK_IN_LOOP
from snaplaunch.common import wording
from snaplaunch.common.backoff import scaled
from snaplaunch.common.records import decode
from snaplaunch.common.retrying import SECONDS
from snaplaunch.common.terminal import write_all
from snaplaunch.job.agent.metrics_files import MetricsFiles
from snaplaunch.job.environment import contained, run_environment
from snaplaunch.job.trackers import Trackers
from snaplaunch.runs.checks import Check
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.metrics.log import ScriptLog
from snaplaunch.runs.openings import LOGGED, Opening
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec

_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_RETRY_SECONDS = 1
_FILE_SECONDS = 2


class ScriptMetrics:
    def __init__(
        self,
        run: Run,
        spec: JobSpec,
        may_write: Callable[[], bool],
        give_receipt: Callable[[], None],
        named_pipe: Path | None = None,
    ) -> None:
        self._run, self._spec = run, spec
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
        self._log: ScriptLog | None = None
        self._trackers: Trackers | None = None
        self._unwritten: deque[dict[str, Any]] = deque()  # messages that could not be written yet
        self._tried_at = 0.0
        self.unwritten_from: int | None = None  # the first step that the disk has not taken
        self.steps: list[int] = []  # the first and the highest of this attempt
        self.caveats: list[str] = []
        self.check: Check | None = None
        self.opening = Opening()
        self._files: MetricsFiles | None = None
        self._files_due = 0.0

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
        for message in (message for message in messages if "check" in message):
            self.check = decode(Check, message["check"])
        self._write([message for message in messages if "step" in message])
        if any("receipt" in message for message in messages):
            self._give_receipt()

    def follow_files(self) -> None:
        run, script = self._run, self._spec.script
        if script.metrics_file:
            folder, since = run.path / script.folder, run.identity().created
            self._files = MetricsFiles(
                script.metrics_file, folder, Output(run.output), since, _warn
            )

    def poll(self) -> None:
        """Read the script's files, and write what the disk did not take before, when it is time."""
        if self._files and (start := time.monotonic()) > self._files_due:
            self._write(list(self._files.news()))
            self._files_due = start + max(scaled(_FILE_SECONDS), 20 * (time.monotonic() - start))
        if time.monotonic() > self._tried_at + _RETRY_SECONDS:
            self._write([])

    def scanner(self) -> Callable[[bytes], None]:
        """Return a reader of one stream's lines. It skips what a resumed loop prints again."""
        output = Output(self._run.output)
        is_repeated = bool(self._patterns) and has_saved_a_loop(output)

        def scan(line: bytes) -> None:
            nonlocal is_repeated
            self.opening.scan(line)
            if is_repeated:
                is_repeated = BACK_IN_LOOP not in line
            else:
                self._scan(line)

        return scan

    def _scan(self, line: bytes) -> None:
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
            log = self._log = self._log or self._open()
            while self._unwritten:
                if "values" in (first := self._unwritten[0]):
                    is_of_a_file = first.get("may_go_back", False)
                    log.add(first["values"], first["step"], may_go_back=is_of_a_file)
                    if first["step"] is not None and not is_of_a_file:
                        self.opening.note(LOGGED, log.step)
                    self._reach([log.step])
                else:
                    log.rewind(first["step"])
                self._unwritten.popleft()
            log.flush()
            self.unwritten_from = None
        except OSError as error:
            if self.unwritten_from is None:
                _warn(f"metrics are kept in memory: {wording.os_error(error)}")
            self.unwritten_from = self._log.step if self._log else 0
            self._reach(message["step"] for message in messages if message["step"] is not None)

    def _reach(self, steps: Iterable[int]) -> None:
        if known := [*self.steps, *steps]:
            self.steps = [known[0], max(known)]

    def _open(self) -> ScriptLog:
        run, spec = self._run, self._spec
        log = ScriptLog(Output(run.output))
        if spec.script.loggers:
            environment = run_environment(run, spec, os.environ)
            python, environment = contained(run, spec, [spec.python], environment, os.environ)
            self._trackers = Trackers(spec.script.loggers, run, None, python, environment)
            log.listener = self._trackers.send
        return log

    def close(self, outcome: Outcome, may_wait: Callable[[], bool]) -> None:
        """Flush and close. `may_wait` sends a heartbeat, and returns False once asked to stop."""
        self.pump()
        if self._files:
            self._write(list(self._files.news(is_last=outcome == Outcome.FINISHED)))
        if self._spec.slurm:  # nobody watches a job, so it waits for room
            deadline = time.monotonic() + SECONDS
            while self.unwritten_from is not None and time.monotonic() < deadline and may_wait():
                time.sleep(_RETRY_SECONDS)
                self._write([])
        if self.unwritten_from is not None:
            _warn(f"the metrics from step {self.unwritten_from} on are lost.")
        if self._trackers:
            self._trackers.close(outcome, may_wait)


def _warn(text: str) -> None:
    write_all(1, os.fsencode(f"snaplaunch: warning: {text}\n"))
