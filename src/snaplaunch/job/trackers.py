"""Feed metrics to tracker processes, so that one that fails or stalls cannot touch training."""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from snaplaunch.client import STOP_SIGNALS, StatusBlock
from snaplaunch.common import descendants
from snaplaunch.common.terminal import write_all
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.metrics.rows import Row
from snaplaunch.runs.output import Output

_GRACE = 8  # seconds that a tracker gets whatever it does. A stop must fit in Slurm's KillWait
_STALL_TIMEOUT = 60  # seconds without progress after which a finished run gives up on its tracker
_PROGRESS_BYTES = 1 << 20  # an idle wandb-core reads and writes a little too
_HASHED_PER_SECOND = 50e6  # W&B maps a file to hash it, which shows as no reading


class Trackers:
    def __init__(
        self,
        names: Sequence[str],
        run: Run,
        step: int | None,
        python: Sequence[str] = (sys.executable,),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Start the trackers, and send them the history. Open the `MetricLog` before this.

        Steps after `step` will be sent again; with None, none will.
        """
        self._run = run
        history = Output(run.output).metrics
        lines = history.read_text(errors="replace") if history.exists() else ""
        self._feeds = [_Feed(name, run, step, python, environment) for name in dict.fromkeys(names)]
        for feed in self._feeds:
            feed.lines.put(lines)  # which then end in an empty one

    def send(self, row: Row) -> None:
        for feed in self._feeds:
            feed.lines.put(json.dumps(row))

    def close(self, outcome: Outcome, may_wait: Callable[[], bool] | None = None) -> None:
        """Wait for the trackers, and name what they did not send.

        `may_wait` sends a heartbeat, and returns False once a stop is requested. The default is
        for a rank.
        """
        for feed in self._feeds:
            feed.lines.put(json.dumps({"outcome": outcome}))
        is_last = outcome == Outcome.FINISHED
        if is_last:  # no later attempt would make up for them
            self._wait_while_they_work(may_wait or partial(_rank_may_wait, StatusBlock.inherited()))
        deadline = time.monotonic() + _GRACE
        for feed in self._feeds:
            try:
                feed.process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                feed.process.kill()
                _warn(f"{feed.name} stalled, and may lack the last rows of metrics.jsonl.")
        if is_last and (upload := unsent_upload(self._run)):
            _warn(f"{upload} was not sent to W&B.")

    def _wait_while_they_work(self, may_wait: Callable[[], bool]) -> None:
        upload = unsent_upload(self._run)
        timeout = _STALL_TIMEOUT + (upload.stat().st_size / _HASHED_PER_SECOND if upload else 0)
        for feed in self._feeds:
            counted, deadline = 0, time.monotonic() + timeout
            while feed.process.poll() is None and time.monotonic() < deadline and may_wait():
                if abs((moved := _bytes_moved(feed.process.pid)) - counted) >= _PROGRESS_BYTES:
                    counted, deadline = moved, time.monotonic() + timeout
                with suppress(subprocess.TimeoutExpired):
                    feed.process.wait(1)


def unsent_upload(run: Run) -> Path | None:
    """Return the weights that `tracker.upload_best` asks for, unless W&B has them."""
    if not upload_marker(run).exists():
        return None
    ours, scripts = Output(run.output).weights("best"), run.output / "best.safetensors"
    return next(filter(Path.is_file, (ours, scripts)), None)


def upload_marker(run: Run) -> Path:
    return run.meta / "upload_owed"


def _rank_may_wait(status_block: StatusBlock) -> bool:
    status_block.tick()
    return not status_block.stop_signal()


def _bytes_moved(pid: int) -> int:
    """Return how much a process and its descendants have read and written, or 0 if unknown."""
    total = 0
    for member in (pid, *descendants.of(pid)):
        with suppress(OSError):
            counts = Path(f"/proc/{member}/io").read_text()
            total += sum(map(int, re.findall(r"[rw]char: (\d+)", counts)))
    return total


def _warn(text: str) -> None:
    write_all(1, os.fsencode(f"snaplaunch: warning: {text}\n"))


class _Feed:
    def __init__(
        self,
        name: str,
        run: Run,
        step: int | None,
        python: Sequence[str],
        environment: Mapping[str, str] | None,
    ) -> None:
        self.name = name
        self.lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        # From code, not `-m`, so that a wandb/ folder in the release cannot hide the library.
        entry = "import sys; del sys.path[0]; from snaplaunch.tracking.relay import main; main()"
        command = [*python, "-c", entry, name, str(run.path), json.dumps(step)]
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until it ignores them
        try:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, env=environment, text=True, bufsize=1
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        threading.Thread(target=self._forward, daemon=True).start()

    def _forward(self) -> None:
        with suppress(OSError):
            while True:
                print(self.lines.get(), file=self.process.stdin)
