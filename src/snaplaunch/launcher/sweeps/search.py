"""Plan a sweep with `sweep.sampler=tpe`: check its space, and make room for its trials.

Each trial gets its folder at the launch, and is queued like any other. Only the first has a point
and a config by then. The others get theirs from `drawing`, when a slot takes them.
"""

import importlib.util
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole
from snaplaunch.common.wording import count
from snaplaunch.config.overrides import Override
from snaplaunch.config.schema import Sweep
from snaplaunch.config.sweeps import (
    MAX_TRIALS,
    Axis,
    Point,
    Wheel,
    as_key,
    points,
    size_of,
    wheels_of,
)
from snaplaunch.config.tree import under
from snaplaunch.launcher import shared_places
from snaplaunch.launcher.plan import PlannedRun, SweepRecipe
from snaplaunch.launcher.sweeps.pruning import direction, with_pruning
from snaplaunch.launcher.sweeps.trials import (
    TrialPlanner,
    check_agreement,
    check_may_differ,
    naming_trial,
)
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Identity
from snaplaunch.runs.state import Status

T = TypeVar("T")

_SAMPLES = 30  # points that are tried before the space, or a value in it, is refused
_MOST_CHOICES_CHECKED = 50  # of one key
_RESOURCES = ("num_nodes", "num_gpus", "procs_per_node", "sbatch_args", "srun_args")


def name_of(number: int) -> str:
    return f"trial_{number:04}"


def samples(sweep: SweepRecipe, axes: Sequence[Axis]) -> dict[str, Point]:
    """Return some random points to check the space with. Refuse a sweep that TPE cannot search."""
    if not sweep.sweep.trials:
        raise Refusal("sweep.sampler=tpe needs to know how many trials to draw: sweep.trials=50.")
    if sweep.sweep.trials > MAX_TRIALS:
        raise Refusal(f"sweep.trials={sweep.sweep.trials} is over the limit of {MAX_TRIALS:,}.")
    if sweep.series.experiments:
        raise Refusal(
            "sweep.sampler=tpe searches one experiment, and not a series or the trials of a sweep.",
            "Launch a search for each, or use sweep.sampler=random.",
        )
    if not importlib.util.find_spec("optuna"):
        raise Refusal(
            "sweep.sampler=tpe needs Optuna.",
            f"Install it: {sys.executable} -m pip install 'optuna>=5,<6'",
        )
    keys = [axis.config_key for axis in axes]
    check_may_differ(keys)
    for key in (key for key in keys if under(key, _RESOURCES)):
        raise _other_resources(f"{key} cannot be swept")
    found = points(axes, [], replace(sweep.sweep, trials=_SAMPLES))
    return {name_of(number): point for number, point in enumerate(found)}


def _other_resources(problem: str) -> Refusal:
    return Refusal(
        f"Under sweep.sampler=tpe any slot takes any trial, so {problem}.",
        "Give all trials the same resources, or use sweep.sampler=random.",
    )


def first_accepted(named: Sequence[tuple[str, Point]], use: Callable[[str, Point], T]) -> T:
    """Return the result for the first point that is not refused, or raise the first refusal."""
    refusals = []
    for name, point in named:
        try:
            with naming_trial(point):
                return use(name, point)
        except Refusal as refusal:
            refusals.append(refusal)
    raise refusals[0]


def plan_trials(
    trials: TrialPlanner, axes: Sequence[Axis], undrawn: Sequence[Status]
) -> list[PlannedRun]:
    """Queue the `undrawn` trials again, and as many new ones as `sweep.trials` asks for."""
    root, sweep = trials.root, trials.sweep.sweep
    wheels = wheels_of(axes, sweep.zip)
    first = _checked_example(trials, wheels, list(samples(trials.sweep, axes).values()))
    assert first.new
    taken = {trial.path.name for trial in root.trial_runs()} if trials.exists else set()
    runs = [] if trials.exists else [first]
    for status in undrawn:
        history = status.history.submitted(
            on_slurm=first.history.submission.on_slurm,
            max_steps=None,
            overrides=[],
            folder=status.run.path,
        )
        runs.append(replace(first, run=status.run, history=history, new=None, awaits_draw=True))
    taken |= {planned.run.path.name for planned in runs}
    names = (name for name in map(name_of, itertools.count(len(taken))) if name not in taken)
    missing = _most_trials(root, wheels, sweep.trials or 0) - len(taken)
    for name in itertools.islice(names, max(0, missing)):
        run = Run(root.trials / name)
        identity = replace(first.new.identity, name=name, swept={}, awaits_draw=True)
        history = first.history.with_submission(folder=str(run.path), max_steps=None)
        new = replace(first.new, identity=identity)
        runs.append(replace(first, run=run, history=history, new=new, awaits_draw=True))
    return runs


def _most_trials(root: Run, wheels: Sequence[Wheel], wanted: int) -> int:
    """No point is drawn twice, but trials of an earlier space use up none of this one's."""
    if (size := size_of(wheels)) < wanted and (existing := root.trial_runs()):
        from snaplaunch.launcher.sweeps.tpe import Space

        space, known = Space(wheels), (read_if_whole(t.identity_file, Identity) for t in existing)
        size += sum(bool(own and own.swept and space.params(own.swept) is None) for own in known)
    return int(min(wanted, size))


def _checked_example(
    trials: TrialPlanner, wheels: Sequence[Wheel], sampled: Sequence[Point]
) -> PlannedRun:
    """Return the plan of one valid point, once each listed value has been part of a valid one."""
    checked: list[PlannedRun] = []

    def check(candidates: Sequence[Point]) -> None:
        number = len(checked)
        named = [(name_of(number), point) for point in candidates]
        checked.append(first_accepted(named, lambda name, point: trials.plan(name, number, point)))

    check(sampled)
    for chosen in _choices(wheels):
        wanted, with_them = Point(chosen).values, partial(_with, chosen)
        swept = (planned.new.identity.swept for planned in checked if planned.new)
        if as_key(wanted) not in (as_key({key: own[key] for key in wanted}) for own in swept):
            check(list(map(with_them, sampled)))
    if len(checked) == 1 and len(sampled) > 1:  # the checks below compare trials
        check(sampled[::-1])
    check_agreement(checked)
    shared_places.check_apart(checked)
    specs = [planned.spec for planned in checked]
    if len({repr((s.nodes, s.ranks_per_node, s.gpus_per_node, s.slurm)) for s in specs}) > 1:
        raise _other_resources("the swept keys must not change what a trial asks for")
    first = checked[0]
    if not first.spec.built_in and "training.monitor" not in first.config.given:
        how = "A sweep keeps its config, so launch a new one" if trials.exists else "Name it"
        raise Refusal(
            "sweep.sampler=tpe cannot tell by which of a script's metrics to search.",
            f"{how} with training.monitor=NAME. For the number that a Hydra application "
            "returns, write: training.monitor=objective training.monitor_mode=min",
        )
    direction(first, "sweep.sampler=tpe")
    return with_pruning(first, trials.sweep.sweep)


def _choices(wheels: Sequence[Wheel]) -> Iterator[list[Override]]:
    for wheel in wheels:
        if not (wheel.lead.interval or wheel.lead.is_range):
            yield from map(wheel.overrides, wheel.lead.values[:_MOST_CHOICES_CHECKED])


def _with(chosen: Sequence[Override], point: Point) -> Point:
    by_key = {override.key: override for override in chosen}
    return Point([by_key.get(override.key, override) for override in point.swept])


def notes(sweep: Sweep, planned: PlannedRun) -> list[str]:
    training = planned.config.settings.training
    end = "highest" if training.monitor_mode == "max" else "lowest"
    lines = [f"Searching for the {end} {training.monitor}."]
    if not sweep.max_parallel:
        lines.append(
            f"At most {count(sweep.at_a_time or 1, 'trial')} will run at a time, so that each draw "
            "has results to learn from. sweep.max_parallel changes that."
        )
    return lines
