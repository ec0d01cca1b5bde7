"""A run with its settings and metrics, as `load_runs`, `compare` and `report` have it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import MASK
from snaplaunch.config.flags import ARGS
from snaplaunch.config.masking import Mask, recorded_secrets
from snaplaunch.config.resolve import references
from snaplaunch.config.schema import SCRIPT_KEYS
from snaplaunch.config.shown import NAMING, formulas_of, shown_config
from snaplaunch.config.tree import flatten
from snaplaunch.report.curves import Curve, read_curves
from snaplaunch.report.evaluations import FollowUp, follow_ups_of
from snaplaunch.report.objectives import Objective, objectives_of
from snaplaunch.runs.catalog import without_config
from snaplaunch.runs.folder import Run
from snaplaunch.runs.metrics.rows import Row
from snaplaunch.runs.output import Output
from snaplaunch.runs.state import Status


@dataclass
class LoadedRun:
    """`name`, `path`, `state`, `config`, `settings`, `metrics` and `summary` are public."""

    name: str
    path: Path = field(repr=False)
    state: str
    config: dict[str, Any] = field(repr=False)  # nested; empty if it cannot be read
    settings: dict[str, Any]  # the dotted keys that differ among the runs that were loaded with it
    status: Status = field(repr=False, compare=False)
    follow_ups: Sequence[FollowUp] = field(default=(), repr=False, compare=False)
    curves: dict[str, Curve] = field(default_factory=dict, repr=False, compare=False)

    def metrics(self, *, whole_history: bool = False) -> list[dict[str, Any]]:
        """Read its metric rows afresh. `whole_history` adds those from before `init_from`."""
        return list(_rows(self, whole_history))

    def summary(self) -> dict[str, Any]:
        """One flat row: its name, state, step and settings, and the last value of each metric."""
        last = _latest(_rows(self)) | self.returned
        for follow_up in self.follow_ups:
            last |= _latest(follow_up.rows())
        fields = {"name": self.name, "state": self.state, "step": self.status.step, **self.settings}
        return fields | {
            f"metrics.{name}" if name in fields else name: math.nan if value is None else value
            for name, value in last.items()
        }

    @cached_property
    def objectives(self) -> dict[str, Objective]:
        """What it returned to a search. A name that it also logged gets a prefix."""
        found = objectives_of(self.status.run)
        logged = _latest(_rows(self)) if found else {}
        return {
            f"returned:{name}" if name in logged else name: objective
            for name, objective in found.items()
        }

    @property
    def returned(self) -> dict[str, float | None]:
        """The value of each objective."""
        return {name: objective.value for name, objective in self.objectives.items()}

    @property
    def evaluated(self) -> dict[str, float | None]:
        """The last value of each of its curves that comes from a follow-up."""
        names = {name for follow_up in self.follow_ups for name in follow_up.columns.values()}
        return {name: curve.last for name, curve in self.curves.items() if name in names}

    @cached_property
    def mask(self) -> Mask:
        return Mask.of(self.config, self.status.masked, recorded_secrets(self.status))


def load_one(status: Status) -> LoadedRun:
    """Read a run's config, without comparing it with others."""
    try:
        config = shown_config(status)
    except Refusal:
        config = {}
    return LoadedRun(status.identity.name, status.run.path, str(status.state), config, {}, status)


def load(statuses: Sequence[Status]) -> list[LoadedRun]:
    """Load the runs, but for trials that have no config. Refuse if that leaves none."""
    first, statuses = statuses[0], [status for status in statuses if status.identity.has_config]
    if not statuses:
        raise Refusal(without_config(first.run))
    runs, follow_ups = list(map(load_one, statuses)), follow_ups_of(statuses)
    for run in runs if follow_ups else ():
        run.follow_ups = follow_ups.get(Run(run.path.resolve()), [])
    return side_by_side(runs)


def side_by_side(runs: Sequence[LoadedRun]) -> list[LoadedRun]:
    """Return the runs, each with its values of the keys that are not the same in all."""
    flat = [flatten(run.config) for run in runs]
    readable = [values for values in flat if values]
    keys = [
        key
        for key in {key: None for values in readable for key in values}
        if key not in NAMING and key not in SCRIPT_KEYS
        if len({repr(values.get(key)) for values in readable}) > 1
    ]
    return [
        replace(
            run, settings={key: _masked(run, key, values[key]) for key in keys if key in values}
        )
        for run, values in zip(runs, flat, strict=True)
    ]


def _masked(run: LoadedRun, key: str, value: object) -> object:
    """Mask a setting. Collecting secrets is slow, so a number outside `env` goes by its key."""
    if key.startswith(ARGS) and "script_args" in run.status.masked:
        return MASK if comes_from_a_variable(run, key) else Mask().value(key, value)
    by_key_alone = isinstance(value, int | float) and not key.startswith("env.")
    return (Mask(run.status.masked) if by_key_alone else run.mask).value(key, value)


def comes_from_a_variable(run: LoadedRun, key: str) -> bool:
    masked = run.status.masked
    if not (key.startswith(ARGS) and "script_args" in masked):
        return key in masked
    formula = formulas_of(run.status.run).get(key, "oc.env")  # one variable may hold several flags
    return "oc.env" in str(formula) or references(formula, masked)


def add_curves(run: LoadedRun, buckets: int | None, whole_history: bool) -> None:
    """Read the curves of a run's own metrics, of its objectives and of its follow-ups."""
    run.curves = read_curves(_rows(run, whole_history), buckets)
    run.curves |= read_curves([{"step": run.status.step, **run.returned}], None)
    for follow_up in run.follow_ups:
        run.curves |= read_curves(follow_up.rows(), buckets)


def _rows(run: LoadedRun, whole_history: bool = False) -> Iterator[Row]:
    folder = run.status.run
    return folder.whole_history() if whole_history else Output(folder.output).rows()


def _latest(rows: Iterable[Row]) -> Row:
    return {name: value for row in rows for name, value in row.items() if name != "step"}
