"""Find the names of a project's functions that train, directly or through others.

It searches the text, since to parse a large project would take seconds. A name too many costs a
little time. With a name too few, a step is taken outside the loops, and that is refused.
"""

import re
from collections.abc import Iterable, Iterator

TRAINING_CALLS = ("backward", "manual_backward", "zero_grad", "grad")
OPTIMIZER_STEP = re.compile(r"(?i)opt.*\.step$")
_DEPTH = 5  # of calls between a loop and the training that it leads to
_CALLED_BY_OTHERS = re.compile(r"__\w+__$|forward$|main$|test_")
_DEFINITION = re.compile(r"(\s*)(?:async )?def (\w+)")
_TOP_LEVEL = re.compile(r"\n(if|for|while|with|try|class)\b")
_ALIAS = re.compile(r"\s*(?:\w+\.)*(\w+) = (?:[\w.]+\()*(?:\w+\.)*$")  # `f = torch.compile(`
_NEXT_FILE = "\nclass _:\n"


def training_names(sources: Iterable[str]) -> frozenset[str]:
    text = _NEXT_FILE + _NEXT_FILE.join(sources)
    steps = (match.end() - 1 for match in re.finditer(r"\.step\(", text))
    places = [at for at in steps if OPTIMIZER_STEP.search(_line_before(text, at))]
    names, new = set[str](), {*TRAINING_CALLS, *(f for at in places for f in _around(text, at))}
    for _ in range(_DEPTH):
        new = {name for name in new - names if not _CALLED_BY_OTHERS.match(name)}
        names |= new
        new = {user for name in new for user in _users(text, name)}
    return frozenset(names)


def _users(text: str, name: str) -> Iterator[str]:
    """Yield the functions that call `name`, and the other names that are given to it."""
    for match in re.finditer(rf"{name}\b(\(?)", text):
        before = _line_before(text, match.start())
        if before[-1:].isalnum() or before.endswith(("_", "def ")) or "#" in before:
            continue
        if match[1]:
            yield from _around(text, match.start())
        elif alias := _ALIAS.match(before):
            yield alias[1]


def _line_before(text: str, place: int) -> str:
    return text[text.rfind("\n", 0, place) + 1 : place]


def _around(text: str, place: int) -> Iterator[str]:
    """Yield the names of the functions whose bodies hold this place."""
    line = _line_before(text, place)
    depth = len(line) - len(line.lstrip())
    while depth and (start := text.rfind("def ", 0, place)) > 0:
        if _TOP_LEVEL.search(text, start, place):
            return
        place = text.rfind("\n", 0, start) + 1
        if (found := _DEFINITION.match(text, place)) and len(found[1]) < depth:
            depth = len(found[1])
            yield found[2]
