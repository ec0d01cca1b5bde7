"""Overrides as plain values, and their effect on a config."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from snaplaunch.common.records import alternatives, field_types
from snaplaunch.common.wording import show
from snaplaunch.config import schema
from snaplaunch.config.schema import check_key, check_text, unknown_key
from snaplaunch.config.tree import ABSENT, Tree, assign, flatten, lookup, merged, under


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    prefix: str = ""  # Hydra's `+`, `++` or `~`

    @classmethod
    def of(cls, key: str, value: Any) -> "Override":
        """From a key that may carry a prefix or be spelt in another accepted way."""
        check_key(key)
        check_text(key, f"The key {key!r}")
        bare = key.lstrip("+~")
        return cls(canonical_key(bare), value, key.removesuffix(bare))

    def __str__(self) -> str:
        return (
            f"~{self.key}" if self.prefix == "~" else f"{self.prefix}{self.key}={show(self.value)}"
        )

    def same_as(self, other: "Override") -> bool:
        return str(self).lstrip("+") == str(other).lstrip("+")


def canonical_key(key: str) -> str:
    section, _, option = key.partition(".")
    if section in ("sbatch_args", "srun_args") and option:
        return f"{section}.{option.lstrip('-').replace('-', '_')}"
    return schema.ALIASES.get(key, key)


def with_canonical_keys(tree: Tree) -> Tree:
    """`tree` with each key under its one name. Of two spellings, the later wins."""
    for section in ("sbatch_args", "srun_args"):
        if isinstance(options := tree.get(section), dict):
            names = (canonical_key(f"{section}.{name}").partition(".")[2] for name in options)
            tree[section] = dict(zip(names, options.values(), strict=True))
    for alias, key in schema.ALIASES.items():
        if (value := lookup(tree, alias)) is not ABSENT:
            assign(tree, alias, ABSENT)
            assign(tree, key, value)
    if isinstance(tree.get("resume"), bool):
        tree["resume"] = "latest" if tree["resume"] else None
    return tree


def from_mapping(mapping: Tree) -> list[Override]:
    """The overrides in a flat or nested file."""
    leaves = flatten(mapping, whole=lambda node: "_target_" in node)
    return [Override.of(key, value) for key, value in leaves.items()]


def value_of(key: str, overrides: Iterable[Override]) -> Any:
    """What the last override of `key` gives it, or None."""
    return {each.key: each.value for each in overrides}.get(key)


def wants_text(key: str) -> bool:
    """Whether `key=1.10` means the text 1.10."""
    hint: Any = schema.Settings
    for part in key.split("."):
        hint = field_types(hint).get(part) if dataclasses.is_dataclass(hint) else None  # type: ignore[arg-type]
    options = alternatives(hint)
    return (str in options and float not in options) or key.startswith("env.variables.")


def apply(tree: Tree, overrides: Iterable[Override]) -> None:
    for override in overrides:
        key, present = override.key, lookup(tree, override.key)
        if present is ABSENT and not (override.prefix.startswith("+") or _is_open(key)):
            raise unknown_key(key, tree)
        if override.prefix != "~":
            assign(tree, key, merged(present, override.value))
        elif present is not ABSENT:
            assign(tree, key, ABSENT)
        with_canonical_keys(tree)


def _is_open(key: str) -> bool:
    return under(key, schema.OPEN)
