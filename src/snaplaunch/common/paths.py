"""Rewrite paths inside arguments and config values, after the files have moved."""

import re
from collections.abc import Mapping

_BEFORE = r"""(?:^|(?<=[\s=,:;"'(\[{@])|(?<=^-\w)|(?<=://))"""
_AFTER = r"""(?=$|[/,:;"')\]}]|\s+[-/$])"""


def with_paths_moved(text: str, moves: Mapping[str, str]) -> str:
    """Replace each old path where it stands whole: `/a/b` in `--x=/a/b/c`, but not in `/a/b_2`."""
    olds = sorted((old for old in moves if old in text), key=len, reverse=True)
    if not olds:
        return text
    pattern = f"{_BEFORE}(?:{'|'.join(map(re.escape, olds))}){_AFTER}"
    return re.sub(pattern, lambda match: moves[match[0]], text)
