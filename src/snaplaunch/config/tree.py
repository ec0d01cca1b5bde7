"""Configs as plain nested dicts, addressed by dotted keys."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

Tree = dict[str, Any]


class _Absent:
    def __repr__(self) -> str:
        return "(absent)"


ABSENT: Any = _Absent()


def lookup(tree: Tree, key: str) -> Any:
    """The value at `key`, or ABSENT."""
    node: Any = tree
    for part in key.split("."):
        if isinstance(node, list) and part.isdigit() and int(part) < len(node):
            node = node[int(part)]
        elif isinstance(node, dict) and part in node:
            node = node[part]
        else:
            return ABSENT
    return node


def assign(tree: Tree, key: str, value: Any) -> None:
    """Set `key`, or remove it if `value` is ABSENT."""
    parent_key, _, name = key.rpartition(".")
    parent = lookup(tree, parent_key) if parent_key else tree
    index: Any = name
    if isinstance(parent, list) and lookup(tree, key) is not ABSENT:
        index = int(name)
    elif not isinstance(parent, dict):
        assign(tree, parent_key, parent := {})
    if value is ABSENT:
        parent.pop(index)
    else:
        parent[index] = value


def merged(base: Any, top: Any) -> Any:
    """Return a copy of `base` updated with `top`: mappings merge, and anything else is replaced."""
    if not (isinstance(base, dict) and isinstance(top, dict)):
        return copy.deepcopy(top) if isinstance(top, dict | list) else top
    return {
        key: merged(base.get(key), top[key]) if key in top else copy.deepcopy(base[key])
        for key in {**base, **top}
    }


def flatten(tree: Tree, whole: Callable[[Tree], bool] = lambda node: False) -> Tree:
    """Return the leaves by dotted key. A mapping for which `whole` is true counts as a leaf."""
    leaves: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict) and not whole(value):
            leaves |= {f"{key}.{inner}": leaf for inner, leaf in flatten(value, whole).items()}
        else:
            leaves[str(key)] = value
    return leaves


def differences(before: Tree, after: Tree) -> dict[str, tuple[Any, Any]]:
    old, new = flatten(before), flatten(after)
    pairs = {key: (old.get(key, ABSENT), new.get(key, ABSENT)) for key in {**old, **new}}
    return {key: (a, b) for key, (a, b) in pairs.items() if a != b and repr(a) != repr(b)}


def under(key: str, sections: Iterable[str]) -> bool:
    for section in sections:  # a sweep calls this too often for a generator
        if key.startswith(section) and key[len(section) : len(section) + 1] in ("", "."):
            return True
    return False


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    """Return a copy of `value` with `change` applied to every string."""
    if isinstance(value, dict):
        return {key: map_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def is_target(node: object) -> bool:
    return isinstance(node, dict) and "_target_" in node
