"""Plain-text tables, which survive pipes and pastes."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence

from snaplaunch.common.wording import printable


def table(rows: Sequence[Mapping[str, str]]) -> Iterator[str]:
    """A column for each key, leaving out those that are empty throughout."""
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
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    for line in cells if rows else ():
        padded = (
            cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)
        )
        yield "  ".join(padded).rstrip()


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}"
