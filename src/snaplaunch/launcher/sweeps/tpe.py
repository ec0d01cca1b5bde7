"""Optuna's view of a sweep: a study that is built in memory from its trials' folders."""

import functools
import math
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import Unreadable
from snaplaunch.config.sweeps import Axis, Point, Wheel, as_key, draws, point_at, rounded
from snaplaunch.config.tree import Tree
from snaplaunch.runs.attempts import PRUNED
from snaplaunch.runs.failures import NOTHING_TO_LEARN, SEARCH_STOPPED
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Action, Outcome
from snaplaunch.runs.output import Output
from snaplaunch.runs.pruning import rungs_of

_MOST_FAILURES = 10  # before any trial has a value
_ASKS = 10  # for a point that no trial has had, before one is drawn at random

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Space:
    """The wheels as Optuna's distributions, each over an interval or over indexes of values."""

    def __init__(self, wheels: Sequence[Wheel]) -> None:
        self.wheels = {", ".join(_keys(wheel)): wheel for wheel in wheels}
        self.distributions = {name: _distribution(w.lead) for name, w in self.wheels.items()}
        self._indexes = functools.cache(self._indexes_of)

    def point(self, params: dict[str, Any]) -> Point:
        row = [
            rounded(wheel.lead, params[name]) if wheel.lead.interval else params[name]
            for name, wheel in self.wheels.items()
        ]
        return point_at(list(self.wheels.values()), row)

    def params(self, swept: Tree) -> dict[str, Any] | None:
        """Return where a trial's values lie, or None if they are outside the space."""
        found = {name: self._position(name, swept) for name in self.wheels}
        return None if None in found.values() else found

    def _position(self, name: str, swept: Tree) -> Any:
        wheel = self.wheels[name]
        own, axis = {key: swept.get(key) for key in _keys(wheel)}, wheel.axes[0]
        value = next(iter(own.values()))
        if axis.interval:
            kinds = (int,) if axis.whole_numbers else (int, float)
            low, high = axis.interval
            return value if isinstance(value, kinds) and low <= value <= high else None
        if isinstance(axis.values, range) and len(own) == 1:  # which may be too long to list
            values = axis.values
            return values.index(value) if isinstance(value, int) and value in values else None
        return self._indexes(name).get(as_key(own))

    def _indexes_of(self, name: str) -> dict[str, int]:
        wheel = self.wheels[name]
        return {as_key(Point(wheel.overrides(at)).values): at for at in wheel.lead.values}


def _keys(wheel: Wheel) -> list[str]:
    return [axis.config_key for axis in wheel.axes]


def _distribution(axis: Axis) -> BaseDistribution:
    if axis.interval is None:
        last = len(axis.values) - 1
        return IntDistribution(0, last) if axis.is_range else CategoricalDistribution(axis.values)
    low, high = axis.interval
    if axis.whole_numbers:
        return IntDistribution(int(low), int(high), axis.log)
    return FloatDistribution(low, high, axis.log)


@dataclass(frozen=True)
class Result:
    """What a trial has shown so far."""

    swept: Tree
    state: TrialState
    value: float | None = None
    rungs: dict[int, float] = field(default_factory=dict)
    logged: list[str] | None = None  # set if it has finished without the metric
    has_failed: bool = False  # in training


def result_of(trial: Run, metric: str, mode: str) -> Result:
    """Read a trial's result: its best value, as `compare` ranks it.

    One that has failed counts as pruned before any value. Optuna would ignore a failure, and so
    draw the same bad region again and again.
    """
    identity, last = trial.identity(), trial.history().last_current_attempt
    if last and last.outcome == Outcome.FINISHED:
        values, names = [], set[str]()
        for row in Output(trial.output).rows():
            names |= row.keys()
            values.append(row.get(metric))
        if metric not in names and (returned := trial.objectives()):
            values, names = [returned.get(metric)], names | returned.keys()
        finite = [x for x in values if isinstance(x, int | float) and math.isfinite(x)]
        if finite:
            return Result(
                identity.swept, TrialState.COMPLETE, (max if mode == "max" else min)(finite)
            )
        logged = None if metric in names else sorted(names - {"step"})
        return Result(identity.swept, TrialState.PRUNED, logged=logged)
    if last and last.reason == PRUNED:
        rungs = {rung.step: rung.value for rung in rungs_of(trial) if rung.value is not None}
        return Result(identity.swept, TrialState.PRUNED, rungs=rungs)
    if last and last.action == Action.GIVE_UP:
        return Result(identity.swept, TrialState.PRUNED, has_failed=True)
    return Result(identity.swept, TrialState.PRUNED if identity.refusal else TrialState.RUNNING)


class Search:
    """Draws points. A trial's folder is read again only when its records have changed."""

    def __init__(self, space: Space, metric: str, mode: str, seed: int) -> None:
        self._space, self._metric, self._mode, self._seed = space, metric, mode, seed
        self._known: dict[Run, tuple[object, Result]] = {}

    def results(self, trials: Sequence[Run]) -> Iterator[Result]:
        """Yield the results of the trials that have a point."""
        for trial in trials:
            with suppress(Unreadable, FileNotFoundError):
                stats = map(os.stat, (trial.identity_file, trial.history_file))
                stamp = [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats]
                if trial not in self._known or self._known[trial][0] != stamp:
                    self._known[trial] = stamp, result_of(trial, self._metric, self._mode)
                if (result := self._known[trial][1]).swept:
                    yield result

    def draw(self, number: int, results: Sequence[Result]) -> Point:
        """Return a point that none of the results has, unless there is no other."""
        self._check_for_values(results)
        seed = zlib.crc32(f"{self._seed}/{number}".encode())  # or parallel draws would be the same
        study = _study(_as_trials(self._space, results), self._mode, seed)
        tried = {as_key(result.swept) for result in results}
        for _ in range(_ASKS):  # a repeat stays in the study as running, which repels the next
            point = self._space.point(study.ask(self._space.distributions).params)
            if as_key(point.values) not in tried:
                return point
        wheels = list(self._space.wheels.values())
        others = (point_at(wheels, row) for row in draws(wheels, seed))
        return next((other for other in others if as_key(other.values) not in tried), point)

    def _check_for_values(self, results: Sequence[Result]) -> None:
        if any(result.value is not None or result.rungs for result in results):
            return
        failed = [r for r in results if r.has_failed and self._space.params(r.swept) is not None]
        if len(failed) >= _MOST_FAILURES:
            raise Refusal(f"{SEARCH_STOPPED}, since {len(failed)} trials failed and none finished.")
        if without := [result.logged for result in results if result.logged is not None]:
            logged = ", ".join(without[0]) or "nothing"
            raise Refusal(
                f"{NOTHING_TO_LEARN}: training.monitor is {self._metric}, "
                f"but a finished trial logged {logged}."
            )


def importances(space: Space, scored: Sequence[tuple[Tree, float]], mode: str) -> dict[str, float]:
    """Return each setting's share in what sets the best trials apart, the largest first."""
    past = _as_trials(space, [Result(swept, TrialState.COMPLETE, value) for swept, value in scored])
    if len({trial.value for trial in past}) < 2:
        return {}
    return optuna.importance.get_param_importances(_study(past, mode))


def _as_trials(space: Space, results: Sequence[Result]) -> list[FrozenTrial]:
    return [
        create_trial(
            state=result.state,
            value=result.value,
            params=params,
            distributions=space.distributions,
            intermediate_values=result.rungs,
        )
        for result in results
        if (params := space.params(result.swept)) is not None
    ]


def _study(past: Sequence[FrozenTrial], mode: str, seed: int = 0) -> optuna.Study:
    study = optuna.create_study(
        direction="maximize" if mode == "max" else "minimize",
        sampler=optuna.samplers.TPESampler(seed=seed, constant_liar=True),
    )
    study.add_trials(past)
    return study
