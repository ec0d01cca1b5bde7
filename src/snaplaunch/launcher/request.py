"""What the command line asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.config import grammar
from snaplaunch.config.compose import Recipe, typed_launch
from snaplaunch.config.grammar import Axis
from snaplaunch.config.overrides import Override, value_of
from snaplaunch.config.resolve import absolute
from snaplaunch.config.schema import Launch
from snaplaunch.config.series import Series, read_series
from snaplaunch.launcher.project import Project


@dataclass(frozen=True)
class Request:
    project: Project
    overrides: list[Override]
    axes: list[Axis]
    series: Series
    launch: Launch
    recipe: Recipe | None  # without the swept values; None for `resume=RUN`, which composes nothing
    is_sweep: bool

    @property
    def source_mode(self) -> int:
        """What all of the user's config files allow. A resolved config is a copy of them."""
        project = self.project
        named = (self.launch.series, self.recipe and self.recipe.raw["config_file"])
        files = [absolute(str(name), project.cwd) for name in named if name]
        files += project.configs.rglob("*.yaml") if project.configs else []
        mode = 0o777
        for file in filter(Path.is_file, files):
            readable = file.stat().st_mode & 0o044
            mode &= 0o700 | readable | readable >> 1 | readable >> 2
        return mode


def read_request(lines: Sequence[str], multirun: bool) -> Request:
    overrides, axes = grammar.parse(lines, Project.here().composer.groups.options)
    project = Project.here(overrides)
    composer = project.composer

    resume = value_of("resume", overrides)
    names_a_run = isinstance(resume, str) and resume != "latest"
    recipe = None if names_a_run else composer.recipe(overrides)
    launch = composer.launch(recipe) if recipe else typed_launch(overrides)
    series = read_series(absolute(launch.series, project.cwd)) if launch.series else Series()

    is_sweep = bool(multirun or launch.series or launch.sweep.trials)
    if axes and not is_sweep:
        line = axes[0].line
        raise Refusal(f"{line} is a sweep. To run it, add -m.", grammar.quoting_advice(line))
    is_sweep = bool(axes or launch.series or launch.sweep.trials)

    if recipe and is_sweep:
        # A sweep must not take the folder of the single run with the same settings.
        suffix = absolute(launch.series, project.cwd).stem if launch.series else "sweep"
        named = [Override("exp_suffix", suffix)] if recipe.raw["exp_suffix"] == "default" else []
        recipe = composer.recipe([*named, *series.common, *overrides])
        launch = composer.launch(recipe)
    return Request(project, overrides, axes, series, launch, recipe, is_sweep)
