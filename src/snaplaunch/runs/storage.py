"""Files that are whole or absent, on a shared file system too."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from snaplaunch.runs.decoding import decode
from snaplaunch.runs.refusal import Refusal

T = TypeVar("T")

FORMAT = 1
"""The version of every record. See docs/run-folder.md before raising it."""


class Unreadable(Refusal):
    """A record that is damaged, or that a newer snaplaunch wrote."""


def hidden_twin(path: Path) -> Path:
    """A fresh name beside `path` that no listing shows."""
    return path.with_name(f".partial-{os.urandom(6).hex()}")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def publishing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a file name to write to, and rename that file to `path` if the block succeeds."""
    partial = hidden_twin(path)
    try:
        yield partial
        if durable:
            sync(partial)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def encode_record(record: Any) -> str:
    return json.dumps({"format": FORMAT, **dataclasses.asdict(record)}, indent=1) + "\n"


def write_record(path: Path, record: Any, *, durable: bool = True) -> None:
    with publishing(path, durable=durable) as partial:
        partial.write_text(encode_record(record))


def read_record(path: Path, cls: type[T]) -> T:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise Unreadable(
                f"{path} has format {data['format']}; this snaplaunch reads up to {FORMAT}.",
                "Upgrade snaplaunch to open it.",
            )
        return decode(cls, data)
    except OSError as error:
        raise Unreadable(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise Unreadable(f"{path} is damaged: {error}.") from error


def read_if_whole(path: Path, cls: type[T]) -> T | None:
    """A record that its writer may not have lived to write."""
    try:
        return read_record(path, cls)
    except Unreadable:
        return None


def names_in(folder: Path) -> list[str]:
    """List a folder that may be missing. On NFS a listing is fresh where a `stat` may be stale."""
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
