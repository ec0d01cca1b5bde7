"""`snaplaunch logs`: a run's logs in order, across links."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from snaplaunch.common.backoff import Backoff
from snaplaunch.common.records import read_if_whole
from snaplaunch.config.masking import Mask
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History
from snaplaunch.slurm.watch import watch


def read_logs(run: Run, follow: bool) -> Iterator[bytes]:
    """Yield the run's logs in blocks. With `follow`, go on until the run has ended."""
    offsets: dict[Path, int] = {}
    shown: Path | None = None
    reads = Backoff(0.3, 3)
    # Each read comes after its poll, so the last one has the closing lines.
    for is_last in (poll.all_ended for poll in watch([run])) if follow else [True]:
        if not (reads.is_due() or is_last):
            continue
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
        if is_last:
            return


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
