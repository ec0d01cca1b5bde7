"""Tell a script that goes on from one that starts over, by the epochs and steps that it counts.

An attempt's opening has the first few values of each counter. One that ever goes back, as a step
within an epoch does, says nothing and is left empty.
"""

import re
from collections.abc import Mapping, Sequence

LOGGED = "logged step"
_KEPT = 3
_COUNTER = re.compile(rb"(?i)\b(epoch|(?:global_)?step|iter(?:ation)?)\W{0,4}(\d+)")
_ABOUT_A_FILE = re.compile(rb"(?i)resum|load|restor|checkpoint|sav")

Counts = Mapping[str, Sequence[int]]


class Opening:
    def __init__(self) -> None:
        self.counts: dict[str, list[int]] = {}
        self._last: dict[str, int] = {}

    def scan(self, line: bytes) -> None:
        if (found := _COUNTER.findall(line[:500])) and not _ABOUT_A_FILE.search(line):
            for name, number in found:
                self.note(name.decode().lower(), int(number))

    def note(self, name: str, number: int) -> None:
        values, last = self.counts.setdefault(name, [number]), self._last.get(name, number)
        if number < last:
            values.clear()
        elif number > last and 0 < len(values) < _KEPT:
            values.append(number)
        self._last[name] = number


def goes_on(before: Counts, after: Counts) -> bool | None:
    """Return whether an attempt began later than the one before, or None if nothing shows it."""
    pairs = [
        (before[name], values) for name, values in after.items() if before.get(name) and values
    ]
    if any(list(new[: len(old)]) > list(old[: len(new)]) for old, new in pairs):
        return True
    return False if any(min(len(old), len(new)) > 1 for old, new in pairs) else None
