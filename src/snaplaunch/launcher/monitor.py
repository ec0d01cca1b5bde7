"""Decide at launch whether low or high `training.monitor` is better, and store that.

An explicit `training.monitor_mode` always wins. Otherwise it is inferred from the metric's name if
that leaves no doubt. If it stays null, any feature that needs it is refused.
"""

from dataclasses import replace
from typing import cast

from omegaconf import DictConfig, OmegaConf

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole
from snaplaunch.config.compose import Composition, Config, Recipe
from snaplaunch.config.overrides import value_of
from snaplaunch.config.resolve import references
from snaplaunch.config.tree import Tree, lookup, merged
from snaplaunch.launcher.source import FrozenRelease, Source
from snaplaunch.release.manifest import predates_0_3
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
    return _with_mode(config, training.monitor_mode or mode_of(training.monitor))


def readable_by(source: Source, config: Config) -> Config:
    """Replace a null mode with `min` for the frozen code of 0.1 or 0.2, which rejects null."""
    if config.settings.training.monitor_mode or not isinstance(source, FrozenRelease):
        return config
    root = source.run.release_root()
    gets_todays_code = source.released is not None and not root.archive.exists()
    return config if gets_todays_code or not predates_0_3(root) else _with_mode(config, "min")


def stored_mode(run: Run, config: Tree) -> Mode | None:
    """Return a run's direction. Under the code of 0.1 or 0.2, `min` counts only if it was set."""
    mode = lookup(config, MODE)
    if mode != "min":
        return "max" if mode == "max" else None
    by_name = mode_of(str(lookup(config, "training.monitor")))
    if by_name == "min" or not predates_0_3(run):
        return "min"
    recipe = read_if_whole(run.launch_file, Recipe)
    return "min" if recipe and value_of(MODE, [*recipe.from_file, *recipe.overrides]) else by_name


def no_direction(metric: str, use: str) -> Refusal:
    return Refusal(
        f"The name {metric} does not say whether low or high is good, and {use} goes by it.",
        f"Say which at launch: {MODE}=min or {MODE}=max",
    )


def _with_mode(config: Config, mode: Mode | None) -> Config:
    training = config.tree["training"] | {"monitor_mode": mode}
    return replace(config, tree=config.tree | {"training": training})
