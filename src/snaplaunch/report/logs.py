"""`snaplaunch logs`: a run's logs as one story, across links."""

import time
from collections.abc import Iterator
from pathlib import Path

from snaplaunch.common.records import read_if_whole
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History
from snaplaunch.runs.state import LIVE
from snaplaunch.slurm.observer import status_now

_QUIET_SECONDS = 5  # of silence, before asking whether the run still lives


def story(run: Run, follow: bool) -> Iterator[bytes]:
    """With `follow`, go on until the run has ended."""
    offsets: dict[Path, int] = {}
    shown: Path | None = None
    next_look = 0.0
    while True:
        for log in _in_order(run):
            with log.open("rb") as file:
                file.seek(offsets.get(log, 0))
                while block := file.read(1 << 20):
                    if log != shown:
                        yield b"\n" * bool(shown) + f"==> {log.name} <==\n".encode()
                    shown = log
                    yield block
                offsets[log] = file.tell()
        if not follow:
            return
        if time.monotonic() >= next_look:
            status = status_now(run)
            follow = status.state in LIVE and not status.problem
            next_look = time.monotonic() + (_QUIET_SECONDS if status.job_ids else 0)
        time.sleep(0.3)  # and after the end, read once more for the closing lines


def _in_order(run: Run) -> list[Path]:
    history = read_if_whole(run.history_file, History) or History()
    started = {attempt.log: attempt.started for attempt in reversed(history.attempts)}
    return sorted(run.logs(), key=lambda log: started.get(log.name) or log.stat().st_mtime)
