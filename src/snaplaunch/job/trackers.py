"""Feed metrics to tracker processes, so that one that fails or stalls cannot touch training."""

import json
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from snaplaunch.runs.history import Outcome
from snaplaunch.runs.output import Row


class Trackers:
    def __init__(self, names: Sequence[str], run: Path, step: int) -> None:
        self._feeds = [_Feed(name, run, step) for name in dict.fromkeys(names)]

    def send(self, row: Row) -> None:
        for feed in self._feeds:
            feed.lines.put(json.dumps(row))

    def close(self, outcome: Outcome) -> None:
        # What a tracker misses it takes from metrics.jsonl in the next attempt.
        deadline = time.monotonic() + (60 if outcome == Outcome.FINISHED else 8)
        for feed in self._feeds:
            feed.lines.put(json.dumps({"outcome": outcome}))
        for feed in self._feeds:
            try:
                feed.process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                feed.process.kill()
                print(
                    f"snaplaunch: warning: {feed.name} stalled; metrics.jsonl is complete.",
                    flush=True,
                )


class _Feed:
    def __init__(self, name: str, run: Path, step: int) -> None:
        self.name = name
        self.lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        # From code, not `-m`, so that a wandb/ folder in the release cannot hide the library.
        entry = "import sys; del sys.path[0]; from snaplaunch.tracking.relay import main; main()"
        command = [sys.executable, "-c", entry, name, str(run), str(step)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, bufsize=1)
        threading.Thread(target=self._forward, daemon=True).start()

    def _forward(self) -> None:
        with suppress(OSError):
            while True:
                print(self.lines.get(), file=self.process.stdin)
