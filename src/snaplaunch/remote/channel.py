"""Records and files over a pair of pipes. Each read raises EOFError if the other end has gone."""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from snaplaunch.common.records import decode, encode_record

T = TypeVar("T")


@dataclass(frozen=True)
class Channel:
    incoming: IO[bytes]
    outgoing: IO[bytes]

    @classmethod
    def to_caller(cls) -> "Channel":
        """Take over standard output, and send what else is printed to standard error."""
        outgoing = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        return cls(sys.stdin.buffer, outgoing)

    def send(self, record: Any) -> None:
        self._write(encode_record(record).encode())
        self.outgoing.flush()

    def receive(self, cls: type[T]) -> T:
        return decode(cls, json.loads(self._read()))

    def send_file(self, file: IO[bytes]) -> None:
        while block := file.read(1 << 20):
            self._write(block)
        self._write(b"")

    def receive_file(self) -> Iterator[bytes]:
        self.outgoing.flush()
        return iter(self._read, b"")

    def _write(self, block: bytes) -> None:
        self.outgoing.write(len(block).to_bytes(4, "big") + block)

    def _read(self) -> bytes:
        return self._exactly(int.from_bytes(self._exactly(4), "big"))

    def _exactly(self, size: int) -> bytes:
        if len(data := self.incoming.read(size)) < size:
            raise EOFError
        return data
