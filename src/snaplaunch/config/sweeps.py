"""Read the axes and the series of a sweep, enumerate its points, and name their trials."""

import hashlib
import itertools
import json
import math
import random
import re
import shlex
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser import types

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.common.wording import show
from snaplaunch.config import flags
from snaplaunch.config.files import read_mapping
from snaplaunch.config.masking import named_secrets
from snaplaunch.config.overrides import APP, Override, from_mapping, parse, parse_line
from snaplaunch.config.schema import Sweep
from snaplaunch.config.tree import Tree

MAX_TRIALS = 10_000
_SECTIONS = ("common_args", "experiments")


@dataclass(frozen=True)
class Axis:
    """A swept key: a list of values, or an interval to draw from."""

    key: str  # with its prefix
    line: str
    values: Sequence[Any]
    interval: tuple[float, float] | None = None
    log: bool = False
    whole_numbers: bool = False
    is_range: bool = False  # its values are in order, and near ones are alike

    @property
    def config_key(self) -> str:
        """The key that it sets: without its prefix, and never an alias."""
        return Override.of(self.key, None).key


@dataclass(frozen=True)
class Point:
    swept: list[Override]
    experiment: str | None = None  # its name in a series

    @property
    def values(self) -> Tree:
        series = {"series": self.experiment} if self.experiment else {}
        return series | settings_of({override.key: override.value for override in self.swept})

    def __str__(self) -> str:
        return " ".join(filter(None, [self.experiment, *map(str, self.swept)]))


@dataclass(frozen=True)
class Wheel:
    """An axis, or several that are zipped together and so advance as one."""

    axes: list[Axis]

    @property
    def lead(self) -> Axis:
        """The axis to draw from: over the interval, or over the indexes of the values."""
        first = self.axes[0]
        return first if first.interval else replace(first, values=range(len(first.values)))

    def overrides(self, position: Any) -> list[Override]:
        """Return what a value of `lead` stands for."""
        return [
            Override.of(axis.key, position if axis.interval else axis.values[position])
            for axis in self.axes
        ]


def point_at(wheels: Sequence[Wheel], row: Sequence[Any]) -> Point:
    pairs = zip(wheels, row, strict=True)
    return Point([override for wheel, position in pairs for override in wheel.overrides(position)])


def settings_of(values: Tree) -> Tree:
    """Return swept values as they are shown. A flag's is passed on as it was typed."""
    return {k: flags.as_setting(v) if k.startswith(flags.ARGS) else v for k, v in values.items()}


def points(axes: Sequence[Axis], experiments: Sequence[str], sweep: Sweep) -> list[Point]:
    """Return the grid or the random draws, crossed with the experiments of a series."""
    keys = [axis.key.lstrip("+") for axis in axes]
    for key in {key for key in keys if keys.count(key) > 1}:
        raise Refusal(f"{key} is swept twice.")
    if sweep.trials and not axes:
        raise Refusal(
            "sweep.trials needs something to draw, such as 'training.lr=interval(0,1)'.",
            "For a script's flag, write: -- --lr 'tag(log,interval(1e-5,1e-2))'",
        )
    for axis in axes:
        if axis.interval and not sweep.trials:
            raise Refusal(f"{axis.line} is an interval. Say how many to draw: sweep.trials=20.")

    wheels = wheels_of(axes, sweep.zip)
    grid_size = size_of(wheels)
    total = min(sweep.trials or grid_size, grid_size) * max(len(experiments), 1)
    if total > MAX_TRIALS:
        raise Refusal(
            f"This sweep has {total:,} trials, over the limit of {MAX_TRIALS:,}.",
            "Narrow it, or draw from it with sweep.trials=N.",
        )
    if sweep.trials:
        rows = list(itertools.islice(draws(wheels, sweep.seed), int(min(sweep.trials, grid_size))))
    else:
        rows = list(itertools.product(*(wheel.lead.values for wheel in wheels)))
    plain = [point_at(wheels, row) for row in rows]
    return [
        replace(point, experiment=name)
        for name in list[str | None](experiments) or [None]
        for point in plain
    ]


def size_of(wheels: Sequence[Wheel]) -> float:
    """Return the number of points, which is infinite with an interval of real numbers."""

    def size(axis: Axis) -> float:
        if axis.interval:
            return axis.interval[1] - axis.interval[0] + 1 if axis.whole_numbers else math.inf
        return len(axis.values)

    return math.prod(size(wheel.lead) for wheel in wheels)


def wheels_of(axes: Sequence[Axis], paired: Sequence[str | list[str]]) -> list[Wheel]:
    """Group the axes that are zipped together. `paired` is a list of keys, or several lists."""
    groups = [
        [entry for entry in paired if isinstance(entry, str)],
        *(entry for entry in paired if isinstance(entry, list)),
    ]
    by_key = {axis.key.lstrip("+"): axis for axis in axes}
    wheels = []
    for group in filter(None, groups):
        keys = [full_key(name.lstrip("+"), by_key) for name in group]
        for key, typed in zip(keys, group, strict=True):
            if key not in by_key or by_key[key].interval or keys.count(key) > 1:
                raise Refusal(
                    f"sweep.zip has {typed}, which is not swept over a list, or is paired twice.",
                    did_you_mean(typed, by_key.keys() - {key}),
                )
        wheel = [by_key.pop(key) for key in keys]
        if len({len(axis.values) for axis in wheel}) > 1:
            sizes = ", ".join(f"{axis.key} has {len(axis.values)}" for axis in wheel)
            raise Refusal(f"sweep.zip pairs values, so each key needs as many: {sizes}.")
        wheels.append(Wheel(wheel))
    return [*wheels, *(Wheel([axis]) for axis in by_key.values())]


def full_key(name: str, known: Container[str]) -> str:
    """Return the known key that a name means: one of ours, an application's, or a flag."""
    return next((key for key in (name, APP + name, flags.key_for(name)) if key in known), name)


def draws(wheels: Sequence[Wheel], seed: int) -> Iterator[tuple[Any, ...]]:
    """Yield distinct random rows. Each key has its own generator, so their order is irrelevant."""
    axes = [wheel.lead for wheel in wheels]
    generators = [random.Random(f"{seed}/{axis.key.lstrip('+')}") for axis in axes]
    seen: set[str] = set()
    misses = 0
    while misses < 1000 + 20 * len(seen):  # by then there is nothing new to draw
        row = tuple(map(_draw, axes, generators))
        misses += 1
        if (key := as_key(point_at(wheels, row).values)) not in seen:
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
    return rounded(axis, value)


def rounded(axis: Axis, value: float) -> float:
    """Return a value of an interval as one that can be typed again."""
    assert axis.interval
    low, high = axis.interval
    return min(max(math.floor(value) if axis.whole_numbers else float(f"{value:.6g}"), low), high)


def as_key(values: Tree) -> str:
    """Return the same text for the same swept values, whatever their order or spelling."""
    return json.dumps(_canonical(values), sort_keys=True)


def trial_name(values: Tree) -> str:
    """Name a trial from its swept values alone, whatever their order or spelling.

    Values that may be secrets count only in the hash.
    """
    canonical = {key: _canonical(values[key]) for key in sorted(values)}
    digest = hashlib.sha256(as_key(values).encode()).hexdigest()[:8]
    words = [
        show(value) if key == "series" else f"{key.rpartition('.')[2]}_{show(value)}"
        for key, value in canonical.items()
        if not key.startswith("env.variables.") and not any(named_secrets(value, key))
    ]
    label = re.sub(r"[^\w.-]+", "_", "-".join(words), flags=re.ASCII)[:60].strip("._-")
    return f"{label or 'trial'}-{digest}"


def _canonical(value: Any) -> Any:
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_axis(line: str, options_of: Callable[[str], list[str]]) -> Axis:
    """Parse a sweep line, which starts with `-- ` for a Hydra application, and `--` for a flag.

    `options_of` returns a group's options, for `glob`.
    """
    name, _, text = line.partition("=")
    is_flag = bool(re.match(r"--\S", line))
    if is_flag and not flags.is_function(text):
        return Axis(flags.key_for(name), line, flags.choices(text))
    parsed = parse_line(f"{flags.key_for(name)}={text}" if is_flag else line.removeprefix("-- "))
    key = parsed.get_key_element()
    if line.startswith("-- "):
        key = re.sub(r"^[+~]*", rf"\g<0>{APP}", key)
    if not parsed.is_sweep_override():
        return Axis(key, line, [text])
    sweep = parsed.value()
    if isinstance(sweep, types.IntervalSweep):
        assert sweep.start is not None
        assert sweep.end is not None
        low, high = sorted((sweep.start, sweep.end))
        if unknown := sweep.tags - {"log"}:
            raise Refusal(f"{line}: the only tag of an interval is log, not {min(unknown)}.")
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
        values = map(plain_value, parsed.sweep_iterator())
    if isinstance(values, range) and abs(values.stop - values.start) > sys.maxsize:
        raise Refusal(f"{line} spans more than the limit of {sys.maxsize:,}.")
    if not isinstance(values, range):  # a huge range costs nothing, and can still be drawn from
        values = list(itertools.islice(values, 100 * MAX_TRIALS))
    if not values:
        raise Refusal(f"{line} has no values.")
    return Axis(key, line, values, is_range=isinstance(sweep, types.RangeSweep))


def plain_value(value: Any) -> Any:
    if isinstance(value, list):
        return [plain_value(item) for item in value]
    if isinstance(value, dict):
        return {key: plain_value(item) for key, item in value.items()}
    return value.text if isinstance(value, types.QuotedString) else value


@dataclass(frozen=True)
class Series:
    """A series file: named experiments, each a set of overrides."""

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
