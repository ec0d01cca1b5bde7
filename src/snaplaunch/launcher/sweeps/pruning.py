"""Choose each trial's rule for `sweep.prune`, and the steps at which it is judged."""

import math
import re
from dataclasses import replace

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.config import monitor
from snaplaunch.config.schema import Settings, Sweep, as_list
from snaplaunch.config.tree import lookup
from snaplaunch.launcher.plan import PlannedRun
from snaplaunch.runs.metrics.metric_names import Mode, mode_of
from snaplaunch.runs.pruning import RIVALS_NEEDED
from snaplaunch.runs.spec import Pruning

_PRUNE_AT = {
    "halving": (1 / 9, 1 / 3),
    "median": tuple(n / 10 for n in range(1, 8)),
}  # of max_steps


def with_pruning(planned: PlannedRun, sweep: Sweep) -> PlannedRun:
    rule = None
    if sweep.prune:
        if not planned.code.prunes:
            raise Refusal("The version of snaplaunch that is frozen in this sweep cannot prune.")
        settings = planned.config.settings
        steps = sorted(set(as_list(sweep.prune_steps))) or _usual_steps(sweep.prune, settings)
        if steps[0] < 1:
            raise Refusal(f"sweep.prune_steps must be at least 1, not {steps[0]}.")
        if not settings.program and steps[0] >= settings.training.max_steps:
            raise Refusal(
                f"sweep.prune_steps begins at {steps[0]}, "
                f"but training ends at step {settings.training.max_steps}."
            )
        rule = Pruning(
            sweep.prune, steps, settings.training.monitor, direction(planned, "sweep.prune")
        )
    elif sweep.prune_steps and planned.new:
        raise Refusal("sweep.prune_steps needs a rule: sweep.prune=median or sweep.prune=halving.")
    return replace(planned, spec=replace(planned.spec, pruning=rule))


def direction(planned: PlannedRun, use: str) -> Mode:
    """Return which end of the monitored metric is good. `use` is the key that needs to know."""
    training = planned.config.settings.training
    if planned.new is None:
        mode = monitor.stored_mode(planned.run, planned.config.tree)
    elif lookup(planned.new.recipe.raw, monitor.MODE):
        mode = training.monitor_mode
    else:  # the config may hold a `min` that is only there for the frozen code to read
        mode = mode_of(training.monitor)
    if mode is None:
        raise monitor.no_direction(training.monitor, use)
    return mode


def _usual_steps(rule: str, settings: Settings) -> list[int]:
    """Return the default pruning steps: the first validation from each of the rule's shares on."""
    if settings.program:
        raise Refusal(
            "sweep.prune cannot tell how many steps a script takes.",
            "Say when to judge it and by what: 'sweep.prune_steps=[100,300]' training.monitor=NAME",
        )
    last, every = settings.training.max_steps, settings.training.val_every
    steps = {every * math.ceil(round(last * share) / every) for share in _PRUNE_AT[rule] if every}
    if not (early := sorted(step for step in steps if 0 < step < last)):
        raise Refusal(
            "sweep.prune needs a validation before the last step.",
            f"Validate more often: training.val_every={max(1, last // 10)}",
        )
    return early


def pruning_notes(runs: list[PlannedRun]) -> list[str]:
    rules = (planned.spec.pruning for planned in runs if planned.spec.pruning)
    return [
        f"Pruning by the {'lowest' if rule.mode == 'min' else 'highest'} {rule.metric}, "
        f"at step {', '.join(map(str, rule.steps))}."
        for rule in rules
    ]


def warn_about_pruning(runs: list[PlannedRun], warn: Warn) -> None:
    """Warn, and do not refuse: a script may log the metric itself, and a sweep may grow."""
    for planned in runs:
        patterns = as_list(planned.config.settings.script_metrics)
        names = sorted(
            {name for pattern in patterns for name in re.compile(pattern).groupindex} - {"step"}
        )
        has_others = planned.config.settings.script_metrics_file
        if names and not has_others and (rule := planned.spec.pruning) and rule.metric not in names:
            warn(
                f"sweep.prune goes by {rule.metric}, which script_metrics does not name. "
                f"Choose among {', '.join(names)}, as with training.monitor={names[0]}"
            )
    if (rule := runs[0].spec.pruning) and len(runs) <= (needed := RIVALS_NEEDED[rule.name]):
        warn(f"sweep.prune={rule.name} can judge none of fewer than {needed + 1} trials.")
