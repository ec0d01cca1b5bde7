"""Write a file and take its checksum in one go."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from snaplaunch.checkpoints.manifest import Checksum
from snaplaunch.common.records import sync


class _Summing:
    """A file wrapper that keeps the size and CRC-32 of what is written to it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None
        self.size = self.crc32 = 0
        self.flush, self.tell, self.close = file.flush, file.tell, file.close

    def write(self, data: bytes) -> int:
        try:
            written = self._file.write(data)
        except OSError as error:
            self.error = error
            raise
        self.size, self.crc32 = self.size + written, zlib.crc32(data, self.crc32)
        return written


@contextmanager
def summed(path: Path, checksums: dict[str, Checksum]) -> Iterator[Any]:
    """Open a file for torch to write. Then sync it, and add its checksum under its name."""
    with path.open("wb") as file:
        summing = _Summing(file)
        try:
            yield summing
        except RuntimeError:
            if summing.error:  # torch would report a full disk as "unexpected pos"
                raise summing.error from None
            raise
    sync(path)
    checksums[path.name] = Checksum(summing.size, summing.crc32)
