"""Format numbers and untrusted text for people to read."""

import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

MASK = "***"
"""The text that is shown in place of a secret."""

ON_VARIABLE = "_SNAPLAUNCH_ON"  # the name by which the reader knows this machine
_ADVISED = re.compile(
    r"(?<=\bsnaplaunch )(?=(launch|rehearse|fork|status|logs|cancel|exec|verify|compare|gc)\b)"
)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey or could not encode."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def for_reader(text: str) -> str:
    """Add `--on NAME` to the commands that a text advises, if it is read on another machine."""
    name = os.environ.get(ON_VARIABLE)
    return _ADVISED.sub(f"--on {name} ", text) if name else text


def say(*lines: str, to_stderr: bool = False) -> None:
    for line in lines:
        print(printable(for_reader(line)), file=sys.stderr if to_stderr else sys.stdout, flush=True)


def say_warning(text: str) -> None:
    say(f"warning: {text}", to_stderr=True)


def show(value: object) -> str:
    """Format a value as one would type it on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{show(item)}' for key, item in value.items())}}}"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def tally(counts: Iterable[tuple[str, int]]) -> str:
    """Format states with their numbers of runs, as in `3 finished, 1 failed`."""
    return ", ".join(f"{number} {state}" for state, number in counts if number)


def size(amount: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if amount < 1000:
            return f"{amount:.0f} {unit}" if unit == "B" else f"{amount:.1f} {unit}"
        amount /= 1000
    return f"{amount:.1f} TB"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def moment(seconds: float) -> str:
    """A time since the epoch, as the local date and minute."""
    return time.strftime("%b %d %H:%M", time.localtime(min(seconds, 2**32)))


def some(items: Sequence[str], limit: int = 5) -> str:
    """The first few items, and how many were left out."""
    shown = ", ".join(items[:limit])
    return f"{shown} and {len(items) - limit:,} more" if len(items) > limit else shown


def os_error(error: OSError, place: Path | None = None) -> str:
    """Format an `OSError` in one line. `place` is the path to show if it names no file."""
    path = str(error.filename or place or "").partition("/.partial-")[0]
    return f"{error.strerror or error}: {path[:300]}" if path else str(error.strerror or error)
