"""Check a resolved config against the schema."""

import dataclasses
import functools
import math

from snaplaunch.common.errors import Refusal, nearest
from snaplaunch.common.records import Mismatch, decode
from snaplaunch.config import schema
from snaplaunch.config.limits import check_key, check_text
from snaplaunch.config.overrides import unknown_key
from snaplaunch.config.schema import Settings
from snaplaunch.config.tree import Tree, flatten, lookup, map_text, merged, under

_BUILT_IN_THE_JOB = [key for key in schema.OPEN if key.startswith(("dataset.", "training."))]


def defaults() -> Tree:
    return dataclasses.asdict(Settings())


def typed(tree: Tree) -> Settings:
    try:
        return decode(Settings, tree)
    except Mismatch as error:
        is_number = isinstance(lookup(tree, error.key), float) and "text" in str(error)
        raise Refusal(
            f"{error}.", "Put it in quotes to keep it as text." if is_number else ""
        ) from error


def validated(tree: Tree) -> Tree:
    """`tree` with our values in their proper types."""
    ours = dataclasses.asdict(typed(tree))
    for section in schema.CLOSED:
        for name in tree.get(section, {}).keys() - ours[section].keys():
            raise unknown_key(f"{section}.{name}", ours)
    for key, value in flatten(ours).items():
        if type(value) in (int, float) and not under(key, schema.OPEN):
            least = 1 if key in schema.AT_LEAST_ONE else 0
            if not least <= value < math.inf:
                raise Refusal(f"{key} must be a finite number of at least {least}, not {value}.")
            if value > schema.AT_MOST.get(key, math.inf):
                raise Refusal(f"{key}={value} is over the limit of {schema.AT_MOST[key]:,}.")
        if not under(key, _BUILT_IN_THE_JOB):
            check_key(key)
            map_text([key, value], functools.partial(check_text, where=key))
    result: Tree = merged(tree, ours)
    return result


def likely_typos(tree: Tree) -> list[str]:
    """A project's own top-level keys are welcome, but one that nearly matches ours is suspect."""
    ours = defaults()
    return [
        f"{key} is taken as a key of your own. Did you mean {match[0]}?"
        for key in tree.keys() - ours.keys()
        if (match := nearest(str(key), ours, cutoff=0.85))
    ]
