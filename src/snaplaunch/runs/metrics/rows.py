"""Read a file of metrics, which has one JSON row to a line. It may be torn, or still growing."""

import json
import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from snaplaunch.common.retrying import FAULTS

Row = dict[str, Any]

_BATCH_BYTES = 1 << 15


def read_rows(path: Path, last_bytes: int | None = None) -> Iterator[Row]:
    """Yield the rows of a file, or of its end. Skip torn and unfinished lines."""
    try:
        file = path.open("rb")
    except OSError as error:
        if error.errno in FAULTS:
            raise
        return
    with file:
        if last_bytes:
            file.seek(max(0, file.seek(0, 2) - last_bytes))
        while lines := file.readlines(_BATCH_BYTES):
            yield from _parse_batch(lines)


def follow_rows(path: Path, offset: int) -> tuple[list[Row], int]:
    """Return a live file's rows from an offset on, and the offset for the next call.

    The last row comes again, since its writer may add values to it. If a resume has cut the file
    to before the offset, all rows do.
    """
    if not path.exists():
        return [], offset
    with path.open("rb") as file:
        start = file.seek(offset if offset <= file.seek(0, 2) else 0)
        lines = file.readlines()
    return list(parse_rows(lines)), start + sum(map(len, lines[:-1]))


def last_row(file: BinaryIO, step: float) -> tuple[Row, int, int]:
    """Return the last row at or before `step` with its start and end offsets, or ({}, 0, 0)."""
    if end := file.seek(0, 2):
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                row = _parse_line(text[start:end])
                if row and row["step"] <= step:
                    return row, start, end
                end = start
    return {}, 0, 0


def parse_rows(lines: Iterable[bytes]) -> Iterator[Row]:
    return filter(None, map(_parse_line, lines))


def _parse_batch(lines: list[bytes]) -> Iterator[Row]:
    """Parse the lines as one JSON list, which is faster, or one by one if any is torn."""
    with suppress(ValueError):
        rows = json.loads(b"[" + b",".join(lines) + b"]")
        if len(rows) == len(lines) and lines[-1].endswith(b"\n"):
            return filter(_is_row, rows)
    return parse_rows(lines)


def _parse_line(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and _is_row(row) else None


def _is_row(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("step"), int)
