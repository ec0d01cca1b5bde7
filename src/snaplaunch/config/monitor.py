"""Decide at launch whether low or high `training.monitor` is better, and store that.

An explicit `training.monitor_mode` always wins. Otherwise it is inferred from the metric's name if
that leaves no doubt. If it stays null, any feature that needs it is refused.
"""

from dataclasses import replace
from typing import cast

from omegaconf import DictConfig, OmegaConf

from snaplaunch.common.errors import Refusal
from snaplaunch.config.compose import Composition, Config
from snaplaunch.config.resolve import references
from snaplaunch.config.tree import Tree, lookup, merged
from snaplaunch.runs.folder import Run
from snaplaunch.runs.metrics.metric_names import Mode, mode_of

MODE = "training.monitor_mode"


def decided_config(composition: Composition) -> Config:
    """Resolve a new run's config, and infer `monitor_mode` from the metric's name if unset."""
    if references(composition.recipe.raw, [MODE]):  # other keys are computed from it
        name, mode = composition.values("training.monitor", MODE).values()
        top = {"training": {"monitor_mode": mode or mode_of(str(name))}}
        recipe = replace(composition.recipe, raw=merged(composition.recipe.raw, top))
        node = cast(DictConfig, OmegaConf.merge(composition.node, top))
        return replace(composition, node=node, recipe=recipe).config()
    config = composition.config()
    training = config.settings.training
    mode = training.monitor_mode or mode_of(training.monitor)
    decided = config.tree["training"] | {"monitor_mode": mode}
    return replace(config, tree=config.tree | {"training": decided})


def stored_mode(run: Run, config: Tree) -> Mode | None:
    """Return a run's direction, if it was chosen or its metric's name says it."""
    mode = lookup(config, MODE)
    if mode != "min":
        return "max" if mode == "max" else None
    by_name = mode_of(str(lookup(config, "training.monitor")))
    if by_name != "min" and run.frozen_code.may_be_default_mode(run.launch_file):
        return by_name
    return "min"


def no_direction(metric: str, use: str) -> Refusal:
    return Refusal(
        f"The name {metric} does not say whether low or high is good, and {use} goes by it.",
        f"Say which at launch: {MODE}=min or {MODE}=max",
    )
