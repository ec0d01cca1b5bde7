"""Plain-text tables, which survive pipes and pastes."""

from collections.abc import Iterator, Mapping, Sequence

from wcwidth import wcswidth

from snaplaunch.common.wording import printable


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


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.5g}"
