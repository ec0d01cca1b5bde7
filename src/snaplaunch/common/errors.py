"""Refusals, warnings, and suggestions for a mistyped name."""

from collections.abc import Callable, Iterable

Warn = Callable[[str], None]
"""Reports one warning."""


class Refusal(Exception):
    """A request that cannot be met. Each line names a cause or a way out."""

    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(line for line in lines if line))


def nearest(word: str, candidates: Iterable[str], cutoff: float = 0.6) -> list[str]:
    import difflib

    return difflib.get_close_matches(word, sorted(set(candidates)), n=3, cutoff=cutoff)


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A line that suggests the nearest candidates, or nothing if none is near."""
    matches = nearest(word, candidates)
    return f"Did you mean {' or '.join(matches)}?" if matches else ""
