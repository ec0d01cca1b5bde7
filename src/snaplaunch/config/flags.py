"""A script's flags as settings: `--lr 0.1` is `args.lr`. The script's parser is not asked."""

import math
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.common.wording import show
from snaplaunch.config.tree import Tree

ARGS = "args."
SWEPT = "{swept}"  # stands for a flag's value in the words that all trials share

_FLAG = re.compile(r"(?s)(--?(?P<name>[A-Za-z][\w.-]*))(?P<equals>=.*)?")
_ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_][\w.-]*)=")
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_FUNCTION = re.compile(  # anything around an interval counts, so that a wrong name is refused
    r"(interval|range|choice|tag|int|float|sort|shuffle|\w+(?=\(.*\binterval\())\(.*\)"
)
_PIECE = re.compile(r"""(?s)\\,|"[^"]*"|'[^']*'|, |.""")


@dataclass(frozen=True)
class _Flag:
    key: str
    first: int  # its words, of which the last are its values
    end: int
    values: list[str]
    prefix: str = ""  # what stands before its value in the same word

    def with_value(self, words: Sequence[str], value: str) -> list[str]:
        return [*words[: self.end - 1], self.prefix + value, *words[self.end :]]


def _flags_in(words: Sequence[str]) -> list[_Flag]:
    """A flag has one value, or several numbers. Any other word counts as `args.1` and so on."""
    found: list[_Flag] = []
    at = positions = 0
    while at < len(words):
        word, end = words[at], at + 1
        flag = _FLAG.fullmatch(word)
        if flag and not flag["equals"]:
            end += end < len(words) and not (_FLAG.fullmatch(words[end]) or words[end] == "--")
            while end < len(words) and all(map(_NUMBER.fullmatch, words[end - 1 : end + 1])):
                end += 1
            found.append(_Flag(key_for(flag["name"]), at, end, list(words[at + 1 : end])))
        elif named := flag or _ASSIGNMENT.match(word):
            before, _, value = word.partition("=")
            found.append(_Flag(key_for(named["name"]), at, end, [value], f"{before}="))
        elif word != "--":
            positions += 1
            found.append(_Flag(key_for(str(positions)), at, end, [word]))
        at = end
    return found


def key_for(name: str) -> str:
    return ARGS + name.lstrip("-").removeprefix(ARGS).replace("-", "_")


def words_of(arguments: object) -> list[str]:
    """Return the words of a key such as `script_args`, which holds a list or a string."""
    if isinstance(arguments, list):
        return [show(argument) for argument in arguments]
    try:
        return shlex.split(str(arguments))
    except ValueError as error:
        raise Refusal(f"Cannot split {arguments} into words: {error}.") from error


def as_setting(text: object) -> object:
    """Return a flag's value as a number if it is one. Text such as 007 stays text."""
    if not (isinstance(text, str) and _NUMBER.fullmatch(text)):
        return text
    with suppress(ValueError):
        return int(text)
    return float(text) if math.isfinite(float(text)) else text


def settings_in(words: Sequence[str]) -> Tree:
    """Return the flags by their dotted keys. One with no value is true."""
    found: dict[str, list[object]] = {}
    for flag in _flags_in(words):
        found.setdefault(flag.key, []).extend(
            map(as_setting, flag.values) if flag.values else [True]
        )
    return {key: values if values[1:] else values[0] for key, values in found.items()}


def with_settings(words: Sequence[str], settings: Tree) -> list[str]:
    """Give some flags other values."""
    words = list(words)
    flags = {flag.key: flag for flag in _flags_in(words) if len(flag.values) == 1}
    for key, value in settings.items():
        if (flag := flags.get(key_for(key))) is None:
            known = did_you_mean(key, flags) or "Give it there, with a value."
            raise Refusal(f"{key} is no flag of those after --.", known)
        words = flag.with_value(words, show(value))
    return words


def with_swept_values(words: Sequence[str], settings: Tree) -> list[str]:
    """Return a trial's words, from those that all trials share."""
    swept = {flag.key for flag in _flags_in(words) if flag.values == [SWEPT]}
    return with_settings(words, {key: settings[key] for key in swept & settings.keys()})


def check_none_is_swept(words: Sequence[str]) -> None:
    for flag in (flag for flag in _flags_in(words) if flag.values == [SWEPT]):
        raise Refusal(f"{flag.key} is swept, and has no value here.", "Give its values too.")


def merged_words(old: Sequence[str], new: Sequence[str]) -> list[str]:
    """Add new arguments to old ones. A flag that each has once, with one value, is replaced."""
    before, flags, added = _flags_in(old), _flags_in(new), list[str | None](new)
    if list(old) == list(new):
        return list(old)
    words = list(old)
    for flag in flags:
        same = [other for other in (*before, *flags) if other.key == flag.key]
        is_named = flag.prefix or _FLAG.fullmatch(new[flag.first]) or SWEPT in same[0].values
        if len(same) != 2 or same[0] is flag or len(same[0].values) != len(flag.values):
            continue
        if same[0] in before and (is_named or same[0].values == flag.values):
            start = same[0].end - len(flag.values)
            words[start : same[0].end] = [same[0].prefix + value for value in flag.values]
            added[flag.first : flag.end] = [None] * (flag.end - flag.first)
    return [*words, *(word for word in added if word is not None)]


def split_sweeps(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the words that all trials share, and a line for each flag that is swept."""
    shared, lines = [word.replace("\\,", ",") for word in words], []
    for flag in _flags_in(words):
        if len(flag.values) == 1 and (is_function(flag.values[0]) or choices(flag.values[0])[1:]):
            shared = flag.with_value(shared, SWEPT)
            lines.append(f"--{flag.key.removeprefix(ARGS)}={flag.values[0]}")
    return shared, lines


def is_function(text: str) -> bool:
    """Whether a value is one of Hydra's, such as `interval(0,1)`."""
    return bool(_FUNCTION.fullmatch(text))


def choices(text: str) -> list[str]:
    """Split a value at each comma that is not in brackets or quotes, escaped or before a space."""
    parts, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in "([{") - (piece in ")]}")
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += "," if piece == "\\," else piece
    name = _ASSIGNMENT.match(text)  # as in --set lr=0.1,0.01
    if name and "=" not in "".join(parts[1:]):
        parts[1:] = [name[0] + part for part in parts[1:]]
    return parts if all(parts) else [text]
