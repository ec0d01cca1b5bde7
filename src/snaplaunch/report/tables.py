"""Plain-text tables, which survive pipes and pastes."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from wcwidth import wcswidth

from snaplaunch.common.wording import printable, some

_LONGEST_CELL = 24


def table(rows: Sequence[Mapping[str, str]]) -> Iterator[str]:
    """Yield a table's lines, with a column for each key that is not empty in every row."""
    titles = [
        key
        for key in {key: None for row in rows for key in row}
        if any(row.get(key) for row in rows)
    ]
    lines = [titles, *([row.get(title, "") for title in titles] for row in rows)]
    cells = [
        [printable(" ".join(cell.splitlines())).replace("\t", " ") for cell in line]
        for line in lines
    ]
    widths = [max(map(wcswidth, column)) for column in zip(*cells, strict=True)]
    for line in cells if rows else ():
        padded = (
            cell + " " * (width - wcswidth(cell)) for cell, width in zip(line, widths, strict=True)
        )
        yield "  ".join(padded).rstrip()


def fitted(rows: Sequence[Mapping[str, str]], settings: Sequence[str]) -> Iterator[str]:
    """Yield a table that fits the terminal: long settings are cut, and then the last left out."""
    is_shown = sys.stdout.isatty() or "COLUMNS" in os.environ
    width, kept = shutil.get_terminal_size().columns, list(settings)

    def fits() -> bool:
        return not is_shown or max(map(wcswidth, table(rows)), default=0) <= width

    if not fits():
        rows = [{k: _cut(v) if k in (*kept, "NOTE") else v for k, v in row.items()} for row in rows]
    while kept and not fits():
        last = kept.pop()
        rows = [{key: cell for key, cell in row.items() if key != last} for row in rows]
    yield from table(rows)
    if left_out := settings[len(kept) :]:
        yield from textwrap.wrap(f"No room for {some(left_out, 3)}. --csv has all.", width)


def _cut(text: str) -> str:
    """Keep both ends, since paths differ in their last part."""
    half = _LONGEST_CELL // 2
    return text if len(text) <= _LONGEST_CELL else f"{text[: half - 3]}...{text[-half:]}"


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}"
