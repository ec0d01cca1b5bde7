"""Series files: named experiments, each a set of overrides."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.config.files import read_mapping
from snaplaunch.config.overrides import Override, from_mapping, parse

_SECTIONS = ("common_args", "experiments")


@dataclass(frozen=True)
class Series:
    common: list[Override] = field(default_factory=list)
    experiments: dict[str, list[Override]] = field(default_factory=dict)

    def names(self, only: list[str]) -> list[str]:
        if only and not self.experiments:
            raise Refusal("sweep.only chooses experiments of a series, so it needs series=FILE.")
        chosen = set()
        for typed in only:
            fits = [name for name in self.experiments if name.startswith(typed)]
            if typed not in fits and len(fits) != 1:
                known = ", ".join(self.experiments)
                raise Refusal(f"The series has no experiment {typed}. It has: {known}.")
            chosen.add(typed if typed in fits else fits[0])
        return [name for name in self.experiments if name in chosen or not only]


def read_series(path: Path) -> Series:
    content = read_mapping(path)
    for key in content.keys() - set(_SECTIONS):
        raise Refusal(
            f"{path}: a series has only common_args and experiments, not {key}.",
            did_you_mean(str(key), _SECTIONS),
        )
    experiments = content.get("experiments")
    if not experiments or not isinstance(experiments, dict):
        raise Refusal(f"{path} needs `experiments`, a mapping from names to overrides.")
    named = {
        str(name): _overrides(entry, f"{path}, experiment {name}")
        for name, entry in experiments.items()
    }
    return Series(_overrides(content.get("common_args"), f"{path}, common_args"), named)


def _overrides(entry: Any, where: str) -> list[Override]:
    """Parse a mapping, a list of `key=value` items, or one line of them."""
    if isinstance(entry, dict | None):
        return from_mapping(entry or {})
    try:
        items = shlex.split(entry) if isinstance(entry, str) else entry
        if not isinstance(items, list):
            raise Refusal("expected a mapping or a list of key=value.")
        result = []
        for item in items:
            plain, axes = (from_mapping(item), []) if isinstance(item, dict) else parse([str(item)])
            if axes:
                raise Refusal(f"{item} is a sweep. Put sweeps on the command line.")
            result += plain
    except (Refusal, ValueError) as error:
        raise Refusal(f"{where}: {error}") from error
    return result
