"""Parse a command line's overrides and sweeps, in Hydra's grammar."""

import functools
import itertools
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser import types
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from snaplaunch.common.errors import Refusal
from snaplaunch.config.limits import check_nesting
from snaplaunch.config.overrides import Override, wants_text
from snaplaunch.config.schema import check_key

MAX_TRIALS = 10_000
_NAMES_AND_FILES = ("resume", "init_from", "config_file", "series")


@dataclass(frozen=True)
class Axis:
    """A swept key: a list of values, or an interval to draw from."""

    key: str  # with its prefix
    line: str
    values: Sequence[Any]
    interval: tuple[float, float] | None = None
    log: bool = False
    whole_numbers: bool = False


def parse(
    lines: Iterable[str], options_of: Callable[[str], list[str]]
) -> tuple[list[Override], list[Axis]]:
    """Split into plain overrides and swept keys. Settings for Hydra itself are dropped."""
    overrides, axes = [], []
    for line in lines:
        if re.match(r"[+~]*hydra[./]", line):
            continue
        parsed = _parse_line(line)
        key = parsed.get_key_element()
        if parsed.is_sweep_override():
            axes.append(_axis(key, line, parsed, options_of))
            continue
        value = parsed.value()
        name = Override.of(key, value).key
        is_switch = name == "resume" and isinstance(value, bool)
        if isinstance(value, int | float) and wants_text(name) and not is_switch:
            value = line.partition("=")[2].strip()
        elif isinstance(value, list) and wants_text(name):
            words = line.partition("=")[2].strip()[1:-1].split(",")
            if len(words) == len(value):  # so that 1.10 stays 1.10 in a list too
                pairs = zip(value, map(str.strip, words), strict=True)
                value = [word if type(item) in (int, float) else item for item, word in pairs]
        overrides.append(Override.of(key, value))
    return overrides, axes


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def _parse_line(line: str) -> types.Override:
    key, equals, value = line.partition("=")
    check_key(key if equals else "")
    check_nesting(value, key)
    if re.search("[\ud800-\udfff]", line):
        raise Refusal(f"The override {line!a} is not valid UTF-8.")
    try:
        return _parser().parse_overrides([line])[0]
    except (HydraException, RecursionError) as error:
        if not equals or not re.fullmatch(r"[+~]*[\w.@/$-]+", key, re.ASCII):
            raise Refusal(
                f"Cannot read {line!r}. An override has the form key=value.",
                "A script's own arguments go in script_args='...'.",
            ) from error
        is_text = key in _NAMES_AND_FILES or (key == "script_args" and value[:1] != "[")
        if is_text:  # and often full of `=`
            return _parser().parse_overrides([_quoted(line)])[0]
        if value.endswith(","):
            raise Refusal(
                f"{line} ends in a comma. Put no space between its values.", quoting_advice(line)
            ) from error
        reason = str(error).partition("\n")[0].partition(" expecting ")[0]
        raise Refusal(f"Hydra cannot parse {line}: {reason}", quoting_advice(line)) from error


def _quoted(line: str) -> str:
    key, _, value = line.partition("=")
    return f"{key}={types.QuotedString(value, types.Quote.double).with_quotes()}"


def quoting_advice(line: str) -> str:
    return f"If the value is plain text, quote it like this: {shlex.quote(_quoted(line))}"


def _axis(
    key: str, line: str, parsed: types.Override, options_of: Callable[[str], list[str]]
) -> Axis:
    sweep = parsed.value()
    if isinstance(sweep, types.IntervalSweep):
        assert sweep.start is not None
        assert sweep.end is not None
        low, high = sorted((sweep.start, sweep.end))
        log = "log" in sweep.tags
        if log and low <= 0:
            raise Refusal(f"{line}: a log interval must lie above 0.")
        return Axis(key, line, [], (low, high), log, isinstance(low, int))
    values: Iterable[Any]
    if isinstance(sweep, types.Glob):
        values = sweep.filter(options_of(parsed.key_or_group))
    elif isinstance(sweep, types.RangeSweep):
        values = sweep.range() if sweep.step else []
        if not isinstance(values, range):  # 0.1 + 0.2 is the same trial as 0.3
            values = (float(f"{value:.12g}") for value in values)
    else:
        values = map(_plain, parsed.sweep_iterator())
    if isinstance(values, range) and abs(values.stop - values.start) > sys.maxsize:
        raise Refusal(f"{line} spans more than the limit of {sys.maxsize:,}.")
    if not isinstance(values, range):  # a huge range costs nothing, and can still be drawn from
        values = list(itertools.islice(values, 100 * MAX_TRIALS))
    if not values:
        raise Refusal(f"{line} has no values.")
    return Axis(key, line, values)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.text if isinstance(value, types.QuotedString) else value
