"""Bounds on what a config may ask for, checked before anything has to do that much work."""

import functools
import re
from typing import Any

from snaplaunch.common.errors import Refusal
from snaplaunch.config.tree import ABSENT, Tree, lookup

MAX_NESTING = 16  # of `${...}` inside `${...}`
MAX_INTERPOLATIONS = 10_000  # that one value needs, counting those of the values that it reads
MAX_TEXT = 1_000_000  # characters of one value, once it is resolved

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.[\w.]+:\s*['\"]?)?(\.*)([\w.\[\]-]+)")


def check_nesting(text: str, where: str) -> None:
    depth = 0
    for token in re.findall(r"\$\{|\}", text):
        depth = max(0, depth - 1) if token == "}" else depth + 1
        if depth > MAX_NESTING:
            raise Refusal(f"{where} nests ${{...}} deeper than the limit of {MAX_NESTING} levels.")


def check_expansion(raw: Tree) -> None:
    """Refuse values that read each other so often that resolving them would not end."""
    open_keys: set[str] = set()

    @functools.cache
    def cost(key: str) -> tuple[int, int]:
        """The interpolations that a key needs, and the characters that it comes to."""
        value = lookup(raw, key)
        if value is ABSENT:  # the way to it may lead through an interpolation
            parent = key.rpartition(".")[0]
            return cost(parent) if isinstance(lookup(raw, parent), str) else (0, 0)
        if key in open_keys:  # a cycle, which OmegaConf names
            return 0, 0
        open_keys.add(key)
        read = _keys_read(key, value)
        costs = list(map(cost, read))
        open_keys.remove(key)
        is_text = isinstance(value, str)
        steps = sum(each[0] for each in costs) + (len(read) if is_text else 0)
        size = sum(each[1] for each in costs) + (len(value) if is_text else 0)
        if is_text and read and (steps > MAX_INTERPOLATIONS or size > MAX_TEXT):
            raise Refusal(
                f"{key} expands beyond the limits of {MAX_INTERPOLATIONS:,} interpolations "
                f"and {MAX_TEXT:,} characters."
            )
        return steps, size

    for key in raw:
        cost(str(key))


def _keys_read(key: str, value: Any) -> list[str]:
    """A container's children, or the keys that a text interpolates."""
    if isinstance(value, dict | list):
        names = value if isinstance(value, dict) else range(len(value))
        return [f"{key}.{name}" for name in names]
    if not isinstance(value, str) or "${" not in value:
        return []
    check_nesting(value, key)
    return [
        ".".join([*(key.split(".")[: -len(dots)] if dots else []), *re.findall(r"[\w-]+", name)])
        for dots, name in _REFERENCE.findall(value)
    ]
