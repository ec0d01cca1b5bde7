"""The points of a sweep, and the name that each gives its trial."""

import hashlib
import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import show
from snaplaunch.config.grammar import MAX_TRIALS, Axis
from snaplaunch.config.overrides import Override
from snaplaunch.config.schema import Sweep
from snaplaunch.config.tree import Tree


@dataclass(frozen=True)
class Point:
    swept: list[Override]
    experiment: str | None = None  # its name in a series

    @property
    def values(self) -> Tree:
        series = {"series": self.experiment} if self.experiment else {}
        return series | {each.key: each.value for each in self.swept}

    def __str__(self) -> str:
        return " ".join(filter(None, [self.experiment, *map(str, self.swept)]))


def points(axes: Sequence[Axis], experiments: Sequence[str], sweep: Sweep) -> list[Point]:
    """The grid or the random draws, crossed with the experiments of a series."""
    keys = [axis.key.lstrip("+") for axis in axes]
    for key in {key for key in keys if keys.count(key) > 1}:
        raise Refusal(f"{key} is swept twice.")
    if sweep.trials and not axes:
        raise Refusal("sweep.trials needs something to draw, such as 'training.lr=interval(0,1)'.")
    for axis in axes:
        if axis.interval and not sweep.trials:
            raise Refusal(f"{axis.line} is an interval. Say how many to draw: sweep.trials=20.")

    grid_size = math.prod(math.inf if axis.interval else len(axis.values) for axis in axes)
    total = min(sweep.trials or grid_size, grid_size) * max(len(experiments), 1)
    if total > MAX_TRIALS:
        raise Refusal(
            f"This sweep has {total:,} trials, over the limit of {MAX_TRIALS:,}.",
            "Narrow it, or draw from it with sweep.trials=N.",
        )
    if sweep.trials:
        rows = list(itertools.islice(_draws(axes, sweep.seed), int(min(sweep.trials, grid_size))))
    else:
        rows = list(itertools.product(*(axis.values for axis in axes)))
    return [
        Point([Override.of(axis.key, value) for axis, value in zip(axes, row, strict=True)], name)
        for name in list[str | None](experiments) or [None]
        for row in rows
    ]


def _draws(axes: Sequence[Axis], seed: int) -> Iterator[tuple[Any, ...]]:
    """Distinct rows. Each key has its own generator, so the order of the keys does not matter."""
    generators = [random.Random(f"{seed}/{axis.key.lstrip('+')}") for axis in axes]
    seen: set[str] = set()
    misses = 0
    while misses < 1000 + 20 * len(seen):  # by then there is nothing new to draw
        row = tuple(map(_draw, axes, generators))
        misses += 1
        if (key := json.dumps(_canonical(list(row)))) not in seen:
            seen.add(key)
            misses = 0
            yield row


def _draw(axis: Axis, generator: random.Random) -> Any:
    fraction = generator.random()  # the one method whose stream Python promises to keep
    if not axis.interval:
        return axis.values[int(fraction * len(axis.values))]
    low, high = axis.interval
    top = high + 1 if axis.whole_numbers else high
    value = low * (top / low) ** fraction if axis.log else low + (top - low) * fraction
    return min(max(math.floor(value) if axis.whole_numbers else float(f"{value:.6g}"), low), high)


def trial_name(values: Tree) -> str:
    """A name that depends on the swept values alone, and not on their order or spelling."""
    canonical = {key: _canonical(values[key]) for key in sorted(values)}
    digest = hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).hexdigest()[:8]
    words = [
        show(value) if key == "series" else f"{key.rpartition('.')[2]}_{show(value)}"
        for key, value in canonical.items()
        if not key.startswith("env.variables.")  # they may be secrets
    ]
    label = re.sub(r"[^\w.-]+", "_", "-".join(words), flags=re.ASCII)[:60].strip("._-")
    return f"{label or 'trial'}-{digest}"


def _canonical(value: Any) -> Any:
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value
