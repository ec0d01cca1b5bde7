"""How a runner and its agents reach each other, with little use of the file system.

Flags, stops and addresses go to the attempt's folder, and at once through the agents' standard
error and input, which srun connects across nodes. The runner passes them on to all. So the folder
needs listing only now and then. A node's or a rank's record is too long for srun to keep whole
among many, and goes that way only while it cannot be written.
"""

import base64
import json
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from snaplaunch.common.backoff import Backoff
from snaplaunch.common.records import decode, encode_record, write_record
from snaplaunch.common.retrying import FAULTS
from snaplaunch.runs.attempts import AttemptFolder
from snaplaunch.runs.lock import Lock
from snaplaunch.runs.spec import JobSpec

T = TypeVar("T")

_MARK = b"\x1esnaplaunch "
_LABEL = re.compile(rb"( *\d+: )?")  # that `srun --label` puts before a line
_RECORDS = ("node_", "rank_")
_RECENT = 60  # seconds


def report_pace(spec: JobSpec, under_srun: bool) -> Backoff:
    """Return the back-off for node records. The watchdog needs several within its timeout."""
    shortest, longest = (0.5, 10) if under_srun else (0.1, 1)
    return Backoff(shortest, min(longest, spec.recovery.step_seconds / 8))


class Exchange(AttemptFolder):
    def __init__(self, path: Path, lock: Lock, send: Callable[[bytes], None]) -> None:
        super().__init__(path)
        self._lock, self._send = lock, send
        self._listed: set[str] = set()
        self._messages: dict[str, Any] = {}  # they take precedence over the files of the same names
        self._unfinished = b""
        self._fault = 0.0, ""
        self.on_news: Callable[[], None] = lambda: None

    def refresh(self) -> None:
        """List the folder. Until the next listing, only messages add to `names`."""
        try:
            self._listed = super().names()
        except OSError as error:
            self.note_fault(error)
            raise

    def names(self) -> set[str]:
        return self._listed | self._messages.keys()

    def read(self, name: str, cls: type[T]) -> T | None:
        if name in self._messages:
            return decode(cls, self._messages[name])
        record = super().read(name, cls)
        if record and not name.startswith(_RECORDS):  # it is written once
            self._messages[name] = json.loads(encode_record(record))
        return record

    def write_file(self, name: str, record: Any = None) -> None:
        if self._write(name, record) and name.startswith(_RECORDS):
            if self._messages.pop(name, None):
                self._send_message(name, None)
        else:
            self._messages[name] = json.loads(encode_record(record))
            self._send_message(name, self._messages[name])
            self.on_news()

    def notify_runner(self) -> None:
        """Tell the runner that a record has changed."""
        self._send_message(_RECORDS[0], None)

    def _write(self, name: str, record: Any) -> bool:
        if not self._lock.in_place():  # the folder at this path is another run's
            return False
        try:
            write_record(self.path / name, record, durable=False)
        except OSError as error:
            self.note_fault(error)
            return False
        return True

    def _send_message(self, name: str, fields: Any) -> None:
        """Send a message. With `fields` None, withdraw the message of that name."""
        # Compressed, a message is short enough for srun to pass whole, and has a checksum.
        packed = zlib.compress(json.dumps([name, fields]).encode())
        self._send(_MARK + base64.b64encode(packed) + b"\n")

    def receive(self, data: bytes, *, pass_on: bool = False) -> bytes:
        """Store the messages in `data`, and return the other lines."""
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        others = []
        for line in lines:
            before, mark, packed = line.partition(_MARK)
            if not (mark and _LABEL.fullmatch(before)):
                others.append(before + b"\n")
            with suppress(ValueError, zlib.error):
                name, fields = json.loads(zlib.decompress(base64.b64decode(packed)))
                if fields is None:
                    self._messages.pop(name, None)
                elif name.startswith(_RECORDS):
                    self._messages[name] = fields
                elif name not in self._messages:
                    self._messages[name] = fields
                    if pass_on:
                        self._send_message(name, fields)
                self.on_news()
        return b"".join(others)

    def note_fault(self, error: OSError) -> None:
        if error.errno in FAULTS:
            self._fault = time.monotonic(), str(error.strerror)

    @property
    def recent_fault(self) -> str:
        """The file system's error if it failed in the last minute, else an empty string."""
        when, text = self._fault
        return text if time.monotonic() < when + _RECENT else ""
