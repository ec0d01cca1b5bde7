"""What a TPE sweep has found: its best value over the trials, and which settings mattered."""

import importlib.util
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole
from snaplaunch.config.sweeps import wheels_of
from snaplaunch.launcher.plan import SweepRecipe
from snaplaunch.launcher.sweeps.trials import axes_of
from snaplaunch.report.loaded import LoadedRun
from snaplaunch.report.ranking import Ranking
from snaplaunch.runs.folder import Run
from snaplaunch.runs.state import State

_FEWEST_TO_EXPLAIN = 10  # trials with a result


@dataclass(frozen=True)
class Progress:
    sweep: str
    trials: list[tuple[LoadedRun, float | None]]  # in the order of their starts, with their best
    importances: dict[str, float]  # empty with too few results, or without Optuna


def searches_in(ranking: Ranking) -> Iterator[Progress]:
    by_sweep = defaultdict(list)
    for run in ranking.runs if ranking.metric.mode else ():
        if "/" in run.name and run.status.history.attempts:
            by_sweep[Run(run.path.parents[1])].append(run)
    for root, runs in by_sweep.items():
        recipe = read_if_whole(root.launch_file, SweepRecipe)
        if recipe and recipe.sweep.is_search:
            runs.sort(key=lambda run: run.status.history.attempts[0].started)
            trials = [(run, ranking.metric.value(run, "best")) for run in runs]
            shares = _importances(root, recipe, trials, str(ranking.metric.mode))
            yield Progress(root.path.name, trials, shares)


def _importances(
    root: Run, recipe: SweepRecipe, trials: Sequence[tuple[LoadedRun, float | None]], mode: str
) -> dict[str, float]:
    """Optuna's method goes by rank alone, so a pruned trial can count with its value so far."""
    scored = [
        (run.status.identity.swept, value)
        for run, value in trials
        if value is not None and run.status.state in (State.FINISHED, State.PRUNED)
    ]
    if len(scored) >= _FEWEST_TO_EXPLAIN and importlib.util.find_spec("optuna"):
        from snaplaunch.launcher.sweeps import tpe

        with suppress(Refusal):  # its frozen configs may be gone
            space = tpe.Space(wheels_of(axes_of(root, recipe), recipe.sweep.zip))
            return tpe.importances(space, scored, mode)
    return {}
