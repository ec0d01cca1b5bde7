"""`snaplaunch logs`: a run's logs in order, across links."""

import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from snaplaunch.common.backoff import Backoff
from snaplaunch.common.records import read_if_whole
from snaplaunch.config.masking import Mask
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History
from snaplaunch.runs.state import LIVE
from snaplaunch.slurm.observer import status_now


def read_logs(run: Run, follow: bool) -> Iterator[bytes]:
    """Yield the run's logs in blocks. With `follow`, go on until the run has ended."""
    offsets: dict[Path, int] = {}
    shown: Path | None = None
    reads, status_polls, known = Backoff(0.3, 3), Backoff(2, 60, share=2), None
    while True:
        history = read_if_whole(run.history_file, History) or History()
        for log in _in_order(run, history):
            with log.open("rb") as file:
                file.seek(offsets.get(log, 0))
                while block := file.read(1 << 20):
                    if log != shown:
                        gap = "\n" if shown else ""
                        yield f"{gap}==> {log.name} <==\n".encode()
                    shown = log
                    reads.reset()
                    yield block
                offsets[log] = file.tell()
        if not follow:
            return
        if history != known:  # an attempt has begun or ended
            known = history
            status_polls.reset()
        is_on_slurm = history.submissions and history.submission.job_ids
        if status_polls.is_due() or not is_on_slurm:
            status = status_now(run)
            follow = status.state in LIVE and not status.problem
        while not reads.is_due():  # after the end, read once more for the closing lines
            time.sleep(0.05)


def without_secrets(blocks: Iterable[bytes], mask: Mask) -> Iterator[bytes]:
    """Mask a stream. A block's tail that may start a secret is held until the next block."""

    def as_read(text: str) -> str:
        return os.fsencode(text).decode("latin-1")  # one character for each byte

    mask = Mask(secrets=list(map(as_read, mask.secrets)), spared=as_read(mask.spared))
    held = ""
    for block in blocks:
        text = mask.text(held + block.decode("latin-1"))
        starts = (secret[:size] for secret in mask.secrets for size in range(1, len(secret)))
        held = max(filter(text.endswith, starts), key=len, default="")
        yield text.removesuffix(held).encode("latin-1")
    yield held.encode("latin-1")


def _in_order(run: Run, history: History) -> list[Path]:
    started = {attempt.log: attempt.started for attempt in reversed(history.attempts)}
    return sorted(run.logs(), key=lambda log: started.get(log.name) or log.stat().st_mtime)
