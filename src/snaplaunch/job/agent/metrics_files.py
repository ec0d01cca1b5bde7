"""Follow the CSV or JSON-lines files in which a script writes its metrics."""

import ast
import csv
import glob
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unicodedata import normalize

from snaplaunch.common.errors import Warn
from snaplaunch.runs.metrics.mirror import is_copy
from snaplaunch.runs.output import Output

Message = dict[str, Any]

_STEPS = (  # the first of these that a row has is its step
    *("trainer/global_step", "global_step", "total_steps", "time/total_timesteps", "current_steps"),
    *("step", "steps", "_step", "iteration", "iter", "epoch"),
)
_PHASES = ("phase", "split", "mode", "stage")
_PHASE_OF_A_FILE = re.compile(r"(?<![a-z])(train|valid|val|eval|test)")
_TENSOR = re.compile(r"(?:tensor|np\.float\d+)\(\[?([^,)\]]+)[^)]*\)")
_COMPARED_BYTES = 256


@dataclass
class _Place:
    """How far a file has been read. `seen` shows whether it has been written anew since."""

    stamp: tuple[int, int] = (0, 0)
    offset: int = 0
    seen: bytes = b""
    header: list[str] = field(default_factory=list)
    delimiter: str = ","
    rows: int = 0
    last: dict[str, tuple[float, int, int]] = field(default_factory=dict)  # epoch, step and offset


class MetricsFiles:
    def __init__(
        self, pattern: str, folder: Path, output: Output, since: float, warn: Warn
    ) -> None:
        """Files that are older than `since` are not the run's."""
        self._pattern, self._folder, self._output, self._since = pattern, folder, output, since
        self._warn = warn
        self._places: dict[str, _Place] = {}
        self._warned: set[str] = set()

    def news(self, *, is_last: bool = False) -> Iterator[Message]:
        """Yield the new rows. A line with no end counts only once the script has ended."""
        stamps = {}
        for name in glob.iglob(self._pattern, root_dir=self._folder, recursive=True):
            with suppress(OSError):
                info, path = os.stat(self._folder / name), self._folder / name
                is_ours = path.name == "metrics.jsonl" and is_copy(path, self._output.own_metrics)
                if info.st_mtime > self._since - 1 and not is_ours:
                    stamps[name] = info.st_mtime_ns, info.st_size
        for name in sorted(stamps, key=stamps.__getitem__):
            if is_last or self._places.get(name, _Place()).stamp != stamps[name]:
                with suppress(OSError):
                    yield from self._read(name, is_last)
                    self._places[name].stamp = stamps[name]

    def _read(self, name: str, is_last: bool) -> Iterator[Message]:
        place = self._places.setdefault(name, _Place())
        with open(self._folder / name, "rb") as file:
            if _around(file.fileno(), place.offset) != place.seen:
                place = self._places[name] = _Place()
            file.seek(place.offset)
            data = file.read()
            data = data if is_last else data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            place.offset += len(data)
            place.seen = _around(file.fileno(), place.offset)
        if b"\0" in place.seen[:4] or re.match(rb"\W*?\[\s*\{", place.seen):
            return self._warn_once(f"{name} is not CSV or JSON lines in UTF-8, and is not read.")
        phase = _PHASE_OF_A_FILE.search(os.path.basename(name).lower())
        is_shared = phase and glob.has_magic(os.path.basename(self._pattern))
        for line in re.split(r"[\r\n]+", normalize("NFKC", data.decode("utf-8-sig", "replace"))):
            with suppress(ValueError, SyntaxError, csv.Error):  # as for a line that a kill has cut
                row = _row_of(line.strip(" "), place)
                if message := self._message(row, place, phase[1] if phase and is_shared else ""):
                    yield message
        return None

    def _message(self, row: Mapping[str, Any], place: _Place, phase: str) -> Message | None:
        row = {name: _ungrouped(name, value, place.delimiter) for name, value in row.items()}
        numbers = {name: _number(value, place.delimiter) for name, value in row.items() if name}
        for name, value in row.items():
            if numbers.get(name) is None and re.fullmatch(r"[-+]?\d[\d., ']*\d", str(value)):
                self._warn_once(
                    f"{name} is {value} in script_metrics_file, which is no plain number."
                )
        values = {name: value for name, value in numbers.items() if value is not None}
        if not values:
            return None
        by_lower = {name.lower(): name for name in values if math.isfinite(values[name])}
        counter = next((by_lower[name] for name in _STEPS if name in by_lower), None)
        phase = next((row[key] for key in _PHASES if key in row and key not in values), phase)
        place.rows += 1
        step = int(values.pop(counter)) if counter else place.rows
        if "epoch" in by_lower and counter != by_lower["epoch"]:  # it may count within each epoch
            epoch = values[by_lower["epoch"]]
            before, last, offset = place.last.get(phase, (epoch, step, 0))
            offset += (
                last + (not step) if epoch > before and step <= last and _is_local(counter) else 0
            )
            place.last[phase] = epoch, step, offset
            step += offset
        values = {f"{phase}/{name}" if phase else name: value for name, value in values.items()}
        return {"values": values, "step": step, "may_go_back": True}

    def _warn_once(self, text: str) -> None:
        if (subject := text.partition(" is ")[0]) not in self._warned:
            self._warned.add(subject)
            self._warn(text)


def _ungrouped(name: str, value: Any, delimiter: str) -> Any:
    """A step is a whole number, so what stands between its groups of three digits is no point."""
    marks = ",' ." if delimiter == ";" else ",' "
    is_grouped = isinstance(value, str) and re.fullmatch(rf"\d{{1,3}}([{marks}]\d{{3}})+", value)
    return re.sub(r"\D", "", value) if is_grouped and name.lower() in _STEPS[:-1] else value


def _is_local(counter: str | None) -> bool:
    return counter is not None and counter.lower() in ("step", "iter", "iteration")


def _around(descriptor: int, offset: int) -> bytes:
    """Return the first and the last bytes before an offset."""
    size = min(offset, _COMPARED_BYTES)
    return os.pread(descriptor, size, 0) + os.pread(descriptor, size, offset - size)


def _row_of(line: str, place: _Place) -> Mapping[str, Any]:
    """Parse a line. One with no number in it is a header, which may come again or change."""
    if line.startswith("{"):
        try:
            return dict(_leaves(json.loads(line.rstrip(", \t"))))
        except ValueError:  # as `print` writes a dict
            text = re.sub(r": (-?(?:nan|inf))\b", r": '\1'", _TENSOR.sub(r"\1", line))
            return dict(_leaves(ast.literal_eval(text)))
    cells = _cells(line, place.delimiter)
    if line.startswith("#") and place.header:
        return {}
    if place.header and any(_number(cell, place.delimiter) is not None for cell in cells):
        return (
            dict(zip(place.header, cells, strict=False))
            if cells[1:] or not place.header[1:]
            else {}
        )
    delimiter = max(",;\t|", key=line.count) if re.search("[,;\t|]", line) else " "
    names = _cells(line.lstrip("# "), delimiter)
    is_header = sum(map(bool, names)) > (len(place.header) / 2 if place.rows else 0)
    if not place.rows and len(names) == len(place.header):  # as for a row of units
        is_header = not {name.lower() for name in place.header} & {*_STEPS}
    if is_header and all(_number(name, delimiter) is None for name in names):
        place.header, place.delimiter = names, delimiter
    return {}


def _cells(line: str, delimiter: str) -> list[str]:
    line = _TENSOR.sub(r"\1", line)
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    ]


def _leaves(row: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items() if isinstance(row, dict) else ():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}".strip(), value


def _number(value: Any, delimiter: str) -> float | None:
    """Return a cell's number, or None. Between semicolons, a comma is a decimal point."""
    if isinstance(value, str):
        value = value.rstrip("% ").replace("\u2212", "-")
        value = value.replace(",", ".") if delimiter == ";" else value
    with suppress(TypeError, ValueError, OverflowError):
        return None if isinstance(value, bool) or "_" in str(value) else float(value)
    return None
