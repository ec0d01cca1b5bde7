"""A tracker's process: catch up from the history, then pass on each new row."""

import json
import signal
import sys
import time
from itertools import takewhile
from pathlib import Path
from typing import Protocol

from snaplaunch.client import STOP_SIGNALS
from snaplaunch.job.trackers import upload_marker
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.metrics.rows import Row, parse_rows


class Tracker(Protocol):
    first_step: int  # the first step that it wants, given what it already has

    def log(self, row: Row) -> None: ...

    def flush(self) -> None: ...

    def finish(self, outcome: Outcome) -> None: ...


def main() -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # rank 0 tells us when to exit
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    name, folder, step = sys.argv[1:]
    try:
        relay(name, Run(Path(folder)), json.loads(step))
    except Exception as error:
        print(f"snaplaunch: warning: {name} failed, and training goes on without it: {error!r}")


def relay(name: str, run: Run, resumed_at: int | None) -> None:
    """Feed a tracker from stdin: the history, an empty line, new rows, and last the outcome."""
    tracker = _open(name, run, resumed_at)
    for row in parse_rows(takewhile(bytes.strip, sys.stdin.buffer)):
        if row["step"] >= tracker.first_step:
            tracker.log(row)

    outcome, flushed_at = Outcome.INTERRUPTED, time.monotonic()
    for row in map(json.loads, sys.stdin.buffer):
        if "step" not in row:
            outcome = Outcome(row["outcome"])
            break
        if row["step"] >= tracker.first_step or row["step"] == resumed_at:  # a redone validation
            tracker.log(row)
        if time.monotonic() > flushed_at + 5:
            tracker.flush()
            flushed_at = time.monotonic()
    tracker.finish(outcome)


def _open(name: str, run: Run, resumed_at: int | None) -> Tracker:
    if name == "tensorboard":
        from snaplaunch.tracking.to_tensorboard import TensorBoard

        return TensorBoard(run, resumed_at)
    from snaplaunch.config.files import read_frozen  # TensorBoard does without PyYAML
    from snaplaunch.config.schema import typed

    if typed(read_frozen(run.config)).tracker.upload_best:  # before anything that may fail
        upload_marker(run).touch()
    else:
        upload_marker(run).unlink(missing_ok=True)
    from snaplaunch.tracking.to_wandb import WeightsAndBiases

    return WeightsAndBiases(run)
