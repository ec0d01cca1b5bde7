"""What a command asks for, and the project that it is typed in."""

import functools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.config import grammar
from snaplaunch.config.compose import Composer, Recipe, typed_launch
from snaplaunch.config.grammar import Axis
from snaplaunch.config.groups import Groups
from snaplaunch.config.overrides import Override, value_of
from snaplaunch.config.resolve import Context, absolute
from snaplaunch.config.schema import Launch
from snaplaunch.config.series import Series, read_series
from snaplaunch.release.freeze import import_roots
from snaplaunch.release.own_code import shipped
from snaplaunch.release.repository import checkout_root, commit_of


@dataclass(frozen=True)
class Project:
    cwd: Path
    root: Path

    @classmethod
    def here(cls, overrides: Sequence[Override] = ()) -> "Project":
        try:
            cwd = Path(os.getcwd())
        except FileNotFoundError as error:
            raise Refusal("The current folder no longer exists.") from error
        typed = _plain_path("env.project_path", overrides, cwd)
        return cls(cwd, typed.resolve() if typed else checkout_root(cwd) or cwd)

    @functools.cached_property
    def configs(self) -> Path | None:
        """The nearest configs/ on the way up to the root."""
        way_up = [each for each in (self.cwd, *self.cwd.parents) if each.is_relative_to(self.root)]
        places = (folder / "configs" for folder in way_up or [self.root])
        return next((place for place in places if place.is_dir()), None)

    @functools.cached_property
    def composer(self) -> Composer:
        context = Context(self.cwd, self.root, commit_of, time.time(), import_roots(self.root))
        return Composer(Groups(shipped("configs"), self.configs), context)

    def experiments_dir(self, overrides: Sequence[Override], *, strict: bool = False) -> Path:
        """Where the runs are. Broken configs must not hide them, so they give the default.

        With `strict` they are refused instead, since the overrides may be what is wrong.
        """
        if typed := _plain_path("experiments_dir", overrides, self.cwd):
            return typed
        try:
            recipe = self.composer.recipe(overrides)
            return Path(self.composer.values(recipe, "experiments_dir")["experiments_dir"])
        except Refusal:
            if strict:
                raise
            return self.root / "experiments"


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


def _plain_path(key: str, overrides: Sequence[Override], cwd: Path) -> Path | None:
    value = value_of(key, overrides)
    return absolute(value, cwd) if isinstance(value, str) and "${" not in value else None
