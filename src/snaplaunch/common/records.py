"""Records: dataclasses in JSON files that are written atomically, on a shared file system too."""

import dataclasses
import enum
import errno
import functools
import json
import math
import os
import re
import shutil
import time
import types
import typing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import process_tag, tag_alive
from snaplaunch.common.retrying import FAULTS, with_retries

T = TypeVar("T")

FORMAT = 1
"""The version of every record but a manifest. See docs/development.md before raising it."""

PARTIAL = ".partial-"
_TWIN = re.compile(rf"{re.escape(PARTIAL)}((?:[0-9a-f]+\.){{3}}\d+)-[0-9a-f]{{8}}")
_DAY = 24 * 3600
_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    type(None): "null",
}


class Unreadable(Refusal):
    """A record that cannot be read, or that a newer snaplaunch wrote."""


class Damaged(Unreadable):
    """A record that is missing, empty or torn."""


def hidden_twin(path: Path) -> Path:
    """Return a new hidden path beside `path`, whose name tells which process made it."""
    return path.with_name(f"{PARTIAL}{process_tag()}-{os.urandom(4).hex()}")


def twins_in(folder: Path) -> dict[Path, str]:
    """The paths in a folder that `hidden_twin` has named, each with its maker's tag."""
    matches = map(_TWIN.fullmatch, names_in(folder))
    return {folder / match[0]: match[1] for match in matches if match}


def abandoned_in(folder: Path) -> Iterator[Path]:
    """Yield a folder's hidden twins whose process has ended or, if that is unknown, a day old."""
    for path, tag in twins_in(folder).items():
        alive = tag_alive(tag)
        with suppress(FileNotFoundError):
            if alive is False or (alive is None and path.lstat().st_mtime < time.time() - _DAY):
                yield path


def discard(path: Path) -> None:
    """Remove a file or folder that nothing needs, as far as that is possible."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # as from a file system that cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def sync_all(paths: Iterable[Path]) -> None:
    """Fsync many files and folders in parallel, so that they share the disk's flushes."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(sync, paths))


def sync_tree(top: Path) -> None:
    paths = (Path(folder, name) for folder, _, names in os.walk(top) for name in ("", *names))
    sync_all(path for path in paths if not path.is_symlink())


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
        discard(partial)
        raise
    if durable:
        sync(path.parent)


def encode_record(record: Any) -> str:
    fields = {} if record is None else _fields_of(record)
    # One value to a line. `indent` would make json use its slow encoder.
    return (
        json.dumps({"format": FORMAT, **fields}, separators=(",\n", ": "), default=_fields_of)
        + "\n"
    )


def _fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def write_record(path: Path, record: Any, *, durable: bool = True, private: bool = False) -> None:
    with publishing(path, durable=durable) as partial:
        if private:
            partial.touch(0o600)
        partial.write_text(encode_record(record))


def read_record(path: Path, cls: type[T]) -> T:
    """Read a record or raise `Unreadable`. A file system fault stays an `OSError`."""
    try:
        data = json.loads(with_retries(path.read_bytes, seconds=0.2))  # on NFS, as it is replaced
        if data["format"] > (newest := getattr(cls, "NEWEST_FORMAT", FORMAT)):
            raise Unreadable(
                f"{path} has format {data['format']}; this snaplaunch reads up to {newest}.",
                "Upgrade snaplaunch to open it.",
            )
        return decode(cls, data)
    except FileNotFoundError as error:
        raise Damaged(f"{path} is missing.") from error
    except OSError as error:
        if error.errno in FAULTS:
            raise
        raise Unreadable(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from error


def read_if_whole(path: Path, cls: type[T]) -> T | None:
    """Return the record, or None if it is unreadable, as when its writer was killed."""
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


class Word(str, enum.Enum):
    """An enum whose members are their text in messages and in JSON, as 3.11's StrEnum is."""

    def __str__(self) -> str:
        return str(self.value)


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The range of a field that is a key of the config too."""

    least: float = 0
    most: float = math.inf


class Mismatch(ValueError):
    def __init__(self, key: str, hint: Any, value: object) -> None:
        super().__init__(f"{key or 'the content'} must be {_describe(hint)}, not {value!r}")
        self.key = key


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls)


@functools.cache
def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the type alone."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def decode(cls: type[T], data: object) -> T:
    """Build `cls` from `data`, ignoring fields that `cls` does not have."""
    return typing.cast(T, _decode(cls, data, ""))


def _decode(hint: Any, value: Any, key: str) -> Any:
    options = alternatives(hint)
    if hint is Any or type(value) in options:
        return value
    for option in options:
        origin, args = typing.get_origin(option), typing.get_args(option)
        if origin is Literal and value in args:
            return value
        if origin is list and isinstance(value, list):
            return [_decode(args[0], item, f"{key}[{i}]") for i, item in enumerate(value)]
        if origin is dict and isinstance(value, dict):
            return {str(k): _decode(args[1], item, f"{key}.{k}") for k, item in value.items()}
        if (
            isinstance(value, dict)
            and isinstance(option, type)
            and dataclasses.is_dataclass(option)
        ):
            return _build(option, value, key)
        if isinstance(option, enum.EnumMeta) and isinstance(value, str):
            return option(value)
        if _converts_without_loss(value, option):
            return option(value)
    raise Mismatch(key, hint, value)


def _build(cls: type, data: dict[str, Any], key: str) -> Any:
    values = {
        name: _decode(hint, data[name], f"{key}.{name}".lstrip("."))
        for name, hint in field_types(cls).items()
        if name in data
    }
    try:
        return cls(**values)
    except TypeError as error:
        raise Mismatch(key, cls, data) from error


def _converts_without_loss(value: object, target: Any) -> bool:
    if type(value) is int:
        return target in (float, str)
    if type(value) is float:
        return target is int and value.is_integer()
    if type(value) is str:  # as `${oc.env:SEED}` gives
        pattern = {int: r"[-+]?\d+", float: r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"}.get(target)
        return bool(pattern and re.fullmatch(pattern, value))
    return False


def _describe(hint: Any) -> str:
    words: list[str] = []
    for option in alternatives(hint):
        origin = typing.get_origin(option)
        if origin is Literal:
            words += typing.get_args(option)
        else:
            words.append("a list" if origin is list else _NAMES.get(option, "a mapping"))
    return " or ".join(dict.fromkeys(words))
