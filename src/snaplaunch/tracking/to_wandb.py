"""One W&B run for all of a run's attempts.

W&B's own process, wandb-core, holds rows back for seconds, and dies of the SIGTERM that Slurm sends
to every process. So each row is numbered and written to a journal first. Every new connection
finds out which number W&B has reached, and sends the journal from there. Online the server says so.
Offline it is the end of the last connection that was closed.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import wandb

from snaplaunch.common.records import discard, read_if_whole, write_record
from snaplaunch.config.files import read_frozen
from snaplaunch.config.masking import Mask
from snaplaunch.config.schema import typed
from snaplaunch.job.trackers import unsent_upload, upload_marker
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.metrics.rows import Row, read_rows
from snaplaunch.runs.output import Output

_TRIES = 4  # Slurm signals twice, and the second may hit the new connection
_ROWS_PER_FOLDER = 5000  # offline, so that a stop leaves time to send a folder's rows again

Marks = dict[str, tuple[int, int]]  # for each metric, its last step and how many values that has


@dataclass(frozen=True)
class Delivered:
    """What closed connections have taken. The record outlasts `wandb clean`."""

    rows: int = 0
    folders: list[str] = field(default_factory=list)  # the offline ones that they left


class Journal:
    """The rows that are meant for W&B, each with its `_step`. No value is added twice."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._file = path.open("a", buffering=1)
        self._file.write("\n")  # the last line may be torn
        self.next_number = 0
        self._earlier: Marks = {}
        self._offered: Marks = {}
        for row in read_rows(path):
            self.next_number = row.pop("_step") + 1
            _advance(self._earlier, row)

    def add(self, row: Row) -> Row | None:
        """Append and return the values that earlier attempts lacked, numbered. None if none."""
        _advance(self._offered, row)
        news = {
            name: value
            for name, value in row.items()
            if name not in self._earlier or self._offered[name] > self._earlier[name]
        }
        if not news.keys() - {"step"}:
            return None
        news |= {"step": row["step"], "_step": self.next_number}
        self._file.write(json.dumps(news) + "\n")
        self.next_number += 1
        return news

    def since(self, number: int) -> Iterator[Row]:
        return (row for row in read_rows(self._path) if row["_step"] >= number)


def _advance(marks: Marks, row: Row) -> None:
    for name in row.keys() - {"step"}:
        step, count = marks.get(name, (None, 0))
        marks[name] = row["step"], count + 1 if step == row["step"] else 1


class WeightsAndBiases:
    first_step = 0  # the journal skips the rows that it already has

    def __init__(self, run: Run) -> None:
        identity, config = run.identity(), read_frozen(run.config)
        self._ours, project = run, typed(config).tracker.project
        self._config = Mask.of(config, identity.masked, run.spec().secrets).tree(config)
        own = Output(run.output).own
        self._folder = (own if (run.output / "wandb").is_file() else run.output) / "wandb"
        self._journal = Journal(own / "wandb_journal.jsonl")
        self._delivered_file = own / "wandb_delivered.json"
        self._delivered = read_if_whole(self._delivered_file, Delivered) or Delivered()
        self._id = hashlib.sha256(f"{identity.name}/{identity.created}".encode()).hexdigest()[:16]
        self._init = partial(
            wandb.init,
            id=self._id,
            resume="allow",
            name=identity.name,
            group=run.release_root().path.name if identity.swept else None,
            project=project or os.environ.get("WANDB_PROJECT", "snaplaunch"),
            dir=self._folder.parent,
            # Its links, such as latest-run, would replace those of a script's own W&B run.
            settings=wandb.Settings(console="off", disable_git=True, silent=True, symlink=False),
        )
        os.environ.pop("WANDB_SERVICE", None)  # a script's own wandb-core could not be replaced
        self._is_connected = False
        self._next_number = 0  # of the first row that this connection lacks
        self._with_reconnect(lambda: None)

    def log(self, row: Row) -> None:
        if numbered := self._journal.add(row):
            self._with_reconnect(partial(self._send, numbered))
            if self._run.offline and self._next_number >= self._delivered.rows + _ROWS_PER_FOLDER:
                self._with_reconnect(self._close)

    def flush(self) -> None:
        """W&B's own process sends the rows."""

    def finish(self, outcome: Outcome) -> None:
        self._with_reconnect(partial(self._finish, outcome))

    def _with_reconnect(self, action: Callable[[], None]) -> None:
        """Run the action, and retry with a new wandb-core if the present one is gone."""
        for tries in range(1, _TRIES + 1):
            try:
                if not self._is_connected:
                    self._connect()
                return action()
            except (Exception, SystemExit) as error:  # `teardown` passes on wandb-core's status
                if tries == _TRIES:
                    raise RuntimeError(repr(error)) from error
                self._is_connected = False
                _let_core_end()

    def _connect(self) -> None:
        # `wandb sync` would stop at a file that was not closed. Its rows are in the journal.
        for folder in self._offline_folders():
            if folder.name not in self._delivered.folders:
                discard(folder)
        self._run = run = self._init()
        run.config.update(self._config, allow_val_change=True)
        # W&B's own step may never go back, so ours is an axis of its own.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        if run.offline:
            self._next_number = self._delivered.rows
        else:
            run.log({}, commit=False)  # until a first call, a resumed run's `step` reads 0
            self._next_number = run.step
        self._journal.next_number = max(self._journal.next_number, self._next_number)
        for row in self._journal.since(self._next_number):
            self._send(row)
        self._is_connected = True

    def _offline_folders(self) -> list[Path]:
        return list(self._folder.glob(f"offline-run-*-{self._id}*"))

    def _send(self, row: Row) -> None:
        if row["_step"] >= self._next_number:
            values = {name: value for name, value in row.items() if name != "_step"}
            self._run.log(values, step=row["_step"], commit=True)
            self._next_number = row["_step"] + 1

    def _finish(self, outcome: Outcome) -> None:
        best = unsent_upload(self._ours) if outcome == Outcome.FINISHED else None
        if best:
            artifact = self._run.log_artifact(best, name=f"best-{self._run.id}", type="model")
            if not self._run.offline:
                artifact.wait()  # `finish` would not raise if it failed
        self._close(exit_code=1 if outcome == Outcome.FAILED else 0)
        if best:
            upload_marker(self._ours).unlink()

    def _close(self, exit_code: int = 0) -> None:
        with _put_back(self._folder / "wandb-resume.json"):
            self._run.finish(exit_code=exit_code)
        wandb.teardown()  # only now is the offline file whole
        self._is_connected = False
        folders = [path.name for path in self._offline_folders()]
        self._delivered = Delivered(self._next_number, folders)
        with suppress(OSError):  # the next attempt then sends these rows again
            write_record(self._delivered_file, self._delivered)


@contextmanager
def _put_back(path: Path) -> Iterator[None]:
    """Restore a file of the script's own W&B run, which any run in its folder deletes on exit."""
    content = path.read_bytes() if path.is_file() else None
    try:
        yield
    finally:
        if content is not None and not path.exists():
            path.write_bytes(content)


def _let_core_end() -> None:
    """Give up the connection, and wait a little for wandb-core, which may still be writing."""
    with suppress(Exception, SystemExit):
        wandb.teardown()
    deadline = time.monotonic() + 3
    with suppress(ChildProcessError):  # none is left
        while time.monotonic() < deadline:
            os.waitpid(-1, os.WNOHANG)
            time.sleep(0.01)
