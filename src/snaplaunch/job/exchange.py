"""How a runner and its agents reach each other, also when the attempt's folder is unwritable.

What cannot be written goes through the agents' standard input and error, which srun connects
across nodes. The runner passes on what the other agents need to hear.
"""

import base64
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from snaplaunch.common.records import decode, encode_record, write_record
from snaplaunch.runs.attempts import AttemptFolder
from snaplaunch.runs.claim import Claim

T = TypeVar("T")

_MARK = b"\x1esnaplaunch "


class Exchange(AttemptFolder):
    def __init__(self, path: Path, claim: Claim, send: Callable[[bytes], None]) -> None:
        super().__init__(path)
        self._claim, self._send = claim, send
        self._messages: dict[str, Any] = {}  # they outrank the files of their names
        self._unfinished = b""

    def names(self) -> set[str]:
        return super().names() | self._messages.keys()

    def read(self, name: str, cls: type[T]) -> T | None:
        if name in self._messages:
            return decode(cls, self._messages[name])
        return super().read(name, cls)

    def post(self, name: str, record: Any = None) -> None:
        # If the claim is not in place, the folder at this path is another run's.
        if name not in self._messages and self._claim.in_place():
            with suppress(OSError):
                write_record(self.path / name, record, durable=False)
                return
        self._messages[name] = json.loads(encode_record(record))
        # Compressed, a message is short enough for srun to pass whole, and has a checksum.
        packed = zlib.compress(json.dumps([name, self._messages[name]]).encode())
        self._send(_MARK + base64.b64encode(packed) + b"\n")

    def receive(self, data: bytes, *, pass_on: bool = False) -> bytes:
        """Take in the messages among `data`, and give back the other lines."""
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        others = []
        for line in lines:
            before, mark, packed = line.partition(_MARK)
            if before or not mark:
                others.append(before + b"\n")
            with suppress(ValueError, zlib.error):
                name, fields = json.loads(zlib.decompress(base64.b64decode(packed)))
                self._messages[name] = fields
                if pass_on and not name.startswith(("node_", "rank_")):
                    self._send(mark + packed + b"\n")
        return b"".join(others)
