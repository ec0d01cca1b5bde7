"""How a runner and its agents reach each other, with little use of the file system.

Flags, stops and addresses go to the attempt's folder, and at once through the agents' standard
error and input, which srun connects across nodes. The runner passes them on to all. So the folder
needs listing only now and then. A node's or a rank's record is too long for srun to keep whole
among many, and goes that way only while it cannot be written. srun may then tear it, so an agent
repeats what has no file until the runner confirms it.
"""

import base64
import json
import random
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from snaplaunch.common.backoff import Backoff, scaled
from snaplaunch.common.records import decode, encode_record, write_record
from snaplaunch.common.retrying import FAULTS
from snaplaunch.runs.attempts import AttemptFolder
from snaplaunch.runs.lock import Lock
from snaplaunch.runs.spec import JobSpec

T = TypeVar("T")

_MARK = b"\x1esnaplaunch "
_LABEL = re.compile(rb"( *\d+: )?")  # that `srun --label` puts before a line
_RECORDS = ("node_", "rank_")
_RECEIPT = "receipt"  # the name of a message that confirms another, by its checksum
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
        self._unconfirmed: dict[str, bytes] = {}  # by name, the packed messages that must arrive
        self._repeat_at = 0.0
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
        is_written = self._write(name, record)
        if is_written and name.startswith(_RECORDS):
            if self._messages.pop(name, None):
                self._send_message(name, None, must_arrive=True)
        else:
            self._messages[name] = json.loads(encode_record(record))
            self._send_message(name, self._messages[name], must_arrive=not is_written)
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

    def _send_message(self, name: str, fields: Any, *, must_arrive: bool = False) -> None:
        """Send a message. With `fields` None, withdraw the message of that name."""
        # Compressed, a message is seldom torn, and has a checksum.
        packed = base64.b64encode(zlib.compress(json.dumps([name, fields, must_arrive]).encode()))
        if must_arrive:
            self._unconfirmed[name] = packed
            self._put_off_repeating()
        self._send(_MARK + packed + b"\n")

    @property
    def is_delivered(self) -> bool:
        """Whether the runner has confirmed every message that has no file."""
        return not self._unconfirmed

    def repeat_if_due(self) -> None:
        """Send the unconfirmed messages again. An agent calls this as it polls."""
        if self._unconfirmed and time.monotonic() >= self._repeat_at:
            self._put_off_repeating()
            for packed in self._unconfirmed.values():
                self._send(_MARK + packed + b"\n")

    def _put_off_repeating(self) -> None:
        """Wait for a random time, since messages tear each other when nodes send together."""
        self._repeat_at = time.monotonic() + scaled(random.uniform(0.3, 1))

    def receive(self, data: bytes, *, pass_on: bool = False) -> bytes:
        """Store the messages in `data`, and return the other lines. The runner sets `pass_on`."""
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        others = []
        for line in lines:
            before, mark, packed = line.partition(_MARK)
            if not (mark and _LABEL.fullmatch(before)):
                others.append(before + b"\n")
            with suppress(ValueError, zlib.error):
                name, fields, must_arrive = json.loads(zlib.decompress(base64.b64decode(packed)))
                if name == _RECEIPT:
                    self._take_receipt(fields)
                    continue
                self._store(name, fields, pass_on)
                if must_arrive and pass_on:
                    self._send_message(_RECEIPT, _checksum(packed))
        return b"".join(others)

    def _store(self, name: str, fields: Any, pass_on: bool) -> None:
        if fields is None:
            self._messages.pop(name, None)
        elif name.startswith(_RECORDS):
            self._messages[name] = fields
        elif name not in self._messages:
            self._messages[name] = fields
            if pass_on:
                self._send_message(name, fields)
        self.on_news()

    def _take_receipt(self, checksum: int) -> None:
        self._unconfirmed = {
            name: packed
            for name, packed in self._unconfirmed.items()
            if _checksum(packed) != checksum
        }

    def note_fault(self, error: OSError) -> None:
        if error.errno in FAULTS:
            self._fault = time.monotonic(), str(error.strerror)

    @property
    def recent_fault(self) -> str:
        """The file system's error if it failed in the last minute, else an empty string."""
        when, text = self._fault
        return text if time.monotonic() < when + _RECENT else ""


def _checksum(packed: bytes) -> int:
    return zlib.crc32(packed.strip())  # a terminal adds a carriage return
