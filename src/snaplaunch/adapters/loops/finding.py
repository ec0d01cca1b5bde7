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
_STATEMENT = (
    r"\n[ \t]{{0,{}}}(if|for|while|with|try|class)\b"  # that is indented by so much at most
)
_ALIAS = re.compile(r"\s*(?:\w+\.)*(\w+) = (?:[\w.]+\()*(?:\w+\.)*$")  # `f = torch.compile(`


def training_names(sources: Iterable[str]) -> frozenset[str]:
    texts, names = list(sources), set[str]()
    new = dict.fromkeys(TRAINING_CALLS, texts)  # each with the texts in which it is looked for
    for text, place in _mentions(texts, ".step("):
        if OPTIMIZER_STEP.search(_line_before(text, place) + ".step"):
            new.update(dict.fromkeys(_around(text, place), texts))
    searched = set[str]()
    for _ in range(_DEPTH):
        last = {name: new[name] for name in new.keys() - searched}
        last = {name: seen for name, seen in last.items() if not _CALLED_BY_OTHERS.match(name)}
        names.update(last)
        searched.update(name for name, seen in last.items() if seen is texts)
        new = {}
        for name, seen in last.items():
            for user, only_in in _users(seen, name):
                if only_in is None:
                    new[user] = texts
                elif only_in not in new.setdefault(user, []):
                    new[user].append(only_in)
    return frozenset(names)


def _mentions(texts: list[str], word: str) -> Iterator[tuple[str, int]]:
    for text in texts:
        place = -1
        while (place := text.find(word, place + 1)) >= 0:
            yield text, place


def _users(texts: list[str], name: str) -> Iterator[tuple[str, str | None]]:
    """Yield the functions that call `name`, and the other names that are given to it.

    A name that is given inside a function comes with its file's text, as it means nothing outside.
    """
    word = f"{name}(" if name in TRAINING_CALLS else name
    for text, place in _mentions(texts, word):
        before, after = _line_before(text, place), text[(end := place + len(name)) : end + 1]
        if before[-1:].isalnum() or before.endswith(("_", "def ")) or "#" in before:
            continue
        if after == "(":
            yield from ((function, None) for function in _around(text, place))
        elif after in ",) \r\n" and (alias := _ALIAS.match(before)):
            yield alias[1], text if before[:1].isspace() else None


def _line_before(text: str, place: int) -> str:
    return text[text.rfind("\n", 0, place) + 1 : place]


def _around(text: str, place: int) -> Iterator[str]:
    """Yield the names of the functions whose bodies hold this place."""
    line, end = _line_before(text, place), place
    depth = len(line) - len(line.lstrip())
    while depth and (start := text.rfind("def ", 0, place)) >= 0:
        place = text.rfind("\n", 0, start) + 1
        if (found := _DEFINITION.match(text, place)) and len(found[1]) < depth:
            depth = len(found[1])
            if not re.compile(_STATEMENT.format(depth)).search(text, start, end):
                yield found[2]
