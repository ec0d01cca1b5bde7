"""A step is one launcher line. Post its tasks to other ranks, or take those that are for this one.

The posts are files in the attempt's folder that only their owner can read, until they are taken.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from snaplaunch.job.relay import place as places
from snaplaunch.job.relay.place import SERVER, SPAN, Place
from snaplaunch.job.relay.tasks import Task, failure_of

_END, _LAST_FAILURE = "end", "last_failure"
_IDLE_PAUSE, _BUSY_PAUSE = 1, 30  # the longest seconds between two polls of the folder


class Relay:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._tasks: list[Task] = []
        self._statuses: dict[Task, int] = {}
        self._signal = 0
        self._news, self._since = threading.Event(), time.monotonic()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._note_signal)
        signal.signal(signal.SIGUSR1, lambda *_: None)

    def _note_signal(self, number: int, frame: object) -> None:
        """A relay outlives its tasks, which may be saving."""
        self._signal = self._signal or number
        for task in self._tasks:
            task.stop()

    def lead(self, command: Sequence[str]) -> int:
        """Run the script, and return the rank's status."""
        place = self._begin()
        os.environ[SPAN] = f"0 {place.ranks}"
        status = subprocess.call(command, close_fds=False)
        status = failure_of(place) or status
        if not any(name.startswith("python_") for name in self._names()):  # nothing has trained
            status = status or self._read(_LAST_FAILURE)
        self._post(_END, status)
        return status

    def follow(self) -> int:
        """Run the tasks that are posted to this rank, until the script has ended."""
        place = self._begin()
        while not failure_of(place):
            is_busy, names = len(self._statuses) < len(self._tasks), self._names()
            if self._signal and not is_busy:
                return -self._signal
            if _END in names and not (is_busy and (self._signal or self._read(_END))):
                return 0
            for name in (name for name in names if name.startswith(f"task_{place.rank}_")):
                self._take(name)
            self._pause(_BUSY_PAUSE if is_busy else _IDLE_PAUSE)
        return failure_of(place)

    def _begin(self) -> Place:
        os.environ[SERVER] = str(os.getpid())
        places.note_start()
        return self._place

    def _take(self, name: str) -> None:
        place, step = self._place, name.rpartition("_")[2]
        try:
            command, changed, folder, span = json.loads(Path(place.file(name)).read_bytes())
            os.unlink(place.file(name))
        except OSError:  # the next poll tries again
            return
        environment = place.for_task(places.with_changes(changed), range(*span))
        self._tasks.append(task := Task(place, step, command, environment, folder))
        self._since = time.monotonic()

        def run() -> None:
            status = task.run()
            if not failure_of(place):
                self._post(f"done_{place.rank}_{step}", status)
            self._statuses[task], self._since = status, time.monotonic()
            self._news.set()

        threading.Thread(target=run, daemon=True).start()

    def step(self, command: Sequence[str], spans: Sequence[range]) -> int:
        """Run a command once for each span, and return the first status that is not 0."""
        place, step, status = self._place, os.urandom(6).hex(), 0
        others = [span for span in spans if span.start != place.rank]
        for span in others:
            request = command, places.changes(), os.getcwd(), (span.start, span.stop)
            self._post(f"task_{span.start}_{step}", request)
        for span in (span for span in spans if span.start == place.rank):
            task = Task(place, step, command, place.for_task(os.environ, span), os.getcwd())
            self._tasks.append(task)
            status = task.run()
        awaited, self._since = [f"done_{span.start}_{step}" for span in others], time.monotonic()
        while not {*awaited} <= {*self._names()}:
            if self._signal or failure_of(place):
                return status or -self._signal
            self._pause(_IDLE_PAUSE)
        if status := status or next(filter(None, map(self._read, awaited)), 0):
            self._post(_LAST_FAILURE, status)
        return status

    def _pause(self, longest: float) -> None:
        """Poll with back-off, but see a signal soon."""
        end = time.monotonic() + min(longest, 0.02 + (time.monotonic() - self._since) / 10)
        before = self._signal
        while time.monotonic() < end and self._signal == before:
            if self._news.wait(min(0.1, end - time.monotonic())):
                self._news.clear()
                return

    def _names(self) -> list[str]:
        with suppress(OSError):
            return os.listdir(self._place.folder)
        return []

    def _post(self, name: str, content: object) -> None:
        draft = self._place.file(f".{os.urandom(6).hex()}")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            json.dump(content, file)
        os.rename(draft, self._place.file(name))

    def _read(self, name: str) -> int:
        with suppress(FileNotFoundError):
            return int(Path(self._place.file(name)).read_text())
        return 0
