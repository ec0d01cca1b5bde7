"""Paths whose files are not where they seem: moved since they were written, or in our zip file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import zipfile

ARCHIVE = "snaplaunch.zip"

_BEFORE = r"""(?:^|(?<=[\s=,:;"'(\[{@])|(?<=^-\w)|(?<=://))"""
_AFTER = r"""(?=$|[/,:;"')\]}]|\s+[-/$])"""


def with_paths_moved(text: str, moves: Mapping[str, str]) -> str:
    """Replace each old path where it stands whole: `/a/b` in `--x=/a/b/c`, but not in `/a/b_2`."""
    olds = sorted((old for old in moves if old in text), key=len, reverse=True)
    if not olds:
        return text
    pattern = f"{_BEFORE}(?:{'|'.join(map(re.escape, olds))}){_AFTER}"
    return re.sub(pattern, lambda match: moves[match[0]], text)


def opened(path: Path) -> "Path | zipfile.Path":
    """Something to list or read at a path that may lead into a release's zip of our own code."""
    folder, archive, inside = str(path).partition(f"/{ARCHIVE}/")
    if not archive:
        return path
    import zipfile

    return zipfile.Path(f"{folder}/{ARCHIVE}") / inside
