"""Parse a launch command into a request, and find the project in which it was typed."""

import functools
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.records import read_if_whole
from snaplaunch.config.compose import Composer, Composition, Recipe, typed_launch
from snaplaunch.config.flags import split_sweeps
from snaplaunch.config.overrides import ARGUMENTS, Override, parse, quoting_advice, value_of
from snaplaunch.config.resolve import HOOKS, Context, absolute
from snaplaunch.config.schema import Launch, Settings
from snaplaunch.config.sweeps import Axis, Series, read_axis, read_series
from snaplaunch.launcher.naming import suffix_for_other_flags
from snaplaunch.launcher.programs import app_overrides
from snaplaunch.launcher.programs.hydra_settings import follow_hydra_settings
from snaplaunch.launcher.programs.script import passing_advice
from snaplaunch.launcher.reuse.code_from import CodeFrom
from snaplaunch.launcher.reuse.fork import folder_of_its_launch, forking
from snaplaunch.launcher.reuse.inheritance import Inheritance
from snaplaunch.launcher.reuse.lineage import Lineage, swept_in
from snaplaunch.launcher.sources.code import Checkout, CodeSource
from snaplaunch.launcher.sources.contents import warn_about
from snaplaunch.release.freeze import Contents, ReleaseCopy, import_roots
from snaplaunch.release.own_code import shipped
from snaplaunch.release.repository import checkout_root, commit_of
from snaplaunch.runs import catalog, variables
from snaplaunch.runs.folder import Run

_Compose = Callable[[Sequence[Override]], Composition]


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
        """The nearest configs/ folder, searching from the current folder up to the root."""
        way_up = [
            folder for folder in (self.cwd, *self.cwd.parents) if folder.is_relative_to(self.root)
        ]
        places = (folder / "configs" for folder in way_up or [self.root])
        return next((place for place in places if place.is_dir()), None)

    @functools.cached_property
    def composer(self) -> Composer:
        root, hooks = self.root, self.configs and self.configs / HOOKS
        context = Context(self.cwd, root, commit_of, time.time(), root, import_roots(root), hooks)
        return Composer(shipped("configs"), self.configs, context, os.getenv(variables.PROFILE))

    def experiments_dir(self, overrides: Sequence[Override], *, strict: bool = False) -> Path:
        """Return the folder of runs. Broken configs must not hide them, so use the default then.

        With `strict`, broken configs are refused instead, since the overrides may be what is wrong.
        """
        if typed := _plain_path("experiments_dir", overrides, self.cwd):
            return typed
        try:
            return Path(
                self.composer.compose(overrides).values("experiments_dir")["experiments_dir"]
            )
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
    composition: Composition | None  # without the swept values; None for `resume=RUN`
    is_sweep: bool
    notes: list[str]
    warnings: list[str]
    code_from: CodeFrom | None = None
    lineage: Lineage = field(default_factory=Lineage)

    @property
    def composer(self) -> Composer:
        """The composer of the checkout's configs, or with `code_from` of the frozen ones."""
        composer = (self.code_from.source if self.code_from else self.project).composer
        return replace(composer, profile=None) if self.lineage.forked else composer

    def source(self, settings: Settings, warn: Warn) -> tuple[CodeSource, Contents | ReleaseCopy]:
        """Return the source of a new run's files, and the release to make from them."""
        if self.code_from is None:
            checkout = Checkout.of(settings, self.composer)
            warn_about(checkout.contents, warn)
            return checkout, checkout.contents
        return self.code_from.source, self.code_from.release(settings, warn)

    @property
    def source_mode(self) -> int:
        """The permissions that all the user's config files share.

        A resolved config copies them, so it must not be more readable.
        """
        project = self.project
        named = (
            self.launch.series,
            self.composition and self.composition.recipe.raw.get("config_file"),
        )
        files = [absolute(str(name), project.cwd) for name in named if name]
        files += project.configs.rglob("*.yaml") if project.configs else []
        if self.code_from:
            files = [catalog.first_configured(self.code_from.source.run).config]
        mode = 0o777
        for file in filter(Path.is_file, files):
            readable = file.stat().st_mode & 0o044
            mode &= 0o700 | readable | readable >> 1 | readable >> 2
        return mode


def read_request(
    lines: Sequence[str],
    multirun: bool,
    flags: Sequence[Override] = (),
    words: Sequence[str] = (),
    fork: str | None = None,
) -> Request:
    """Parse a launch's arguments.

    `flags` stand for --config-name and --config-dir, and `words` are what follows `--`.
    `fork` names the run to go on from.
    """
    overrides, swept = parse(lines)
    overrides = [*flags, *overrides]
    project = Project.here(overrides)
    composer = project.composer
    compose: _Compose = composer.compose

    composition = code_from = inheritance = forked = None
    notes: list[str] = []
    warnings: list[str] = []
    warn = warnings.append
    resume, old_name = value_of("resume", overrides), value_of("code_from", overrides)
    is_named = isinstance(resume, str) and resume != "latest"  # a named run has its own config
    typed = [*overrides, *(Override.of(*line.split("=", 1)) for line in swept)]
    if fork is not None:
        forked, cwd = (
            catalog.find_original(fork, project.experiments_dir(_locating(overrides))),
            project.cwd,
        )
        project = Project(folder_of_its_launch(forked, project.root), project.root)
        inheritance = forking(forked, project.composer, typed, words, cwd, warn)
    elif old_name and not is_named:
        entry = catalog.find_original(str(old_name), project.experiments_dir(overrides))
        code_from = CodeFrom.of(entry, typed, words, project.cwd, warn)
        inheritance = code_from.inheritance
    if inheritance:
        composer, compose = inheritance.composer, inheritance.compose
        composition = compose(overrides)
        if composition.recipe.raw.get("hydra_app"):
            app_overrides.check_side(typed, composer)
    elif not is_named:
        composition, advice = _in_checkout(composer, overrides, typed)
        if advice:  # beside another Hydra application's configs, the keys are likely its own
            (warnings if composer.groups(overrides).foreign_config else notes).append(advice)
        hydra = composition.recipe.hydra
        multirun = multirun or str(hydra["mode"]).endswith("MULTIRUN")
        plugins = {
            hydra["runtime"]["choices"].get(f"hydra/{group}") for group in ("launcher", "sweeper")
        }
        if plugins != {"basic"} or hydra["sweeper"].get("params"):
            fixed, also_swept = follow_hydra_settings(composition, swept, multirun, warn)
            overrides, swept = [*fixed, *overrides], [*also_swept, *swept]
            composition = compose(overrides)
    groups = composer.groups(composition.recipe.overrides if composition else overrides)
    launch = composition.launch() if composition else typed_launch(overrides)
    series = read_series(absolute(launch.series, project.cwd)) if launch.series else Series()
    lineage = Lineage()
    if composition:
        lineage = _lineage(launch, composition, code_from, forked)
        series = _one_for_each_trial(series, composition, inheritance, lineage)

    if _is_hydra_app(composition, project, overrides, words):
        words, also_swept = app_overrides.split_sweeps(
            words, None if inheritance else composition, multirun, launch.sweep.trials
        )
        swept = [*swept, *also_swept]
    elif multirun or launch.sweep.trials:
        words, also_swept = split_sweeps(words)
        swept = [*swept, *also_swept]
    if words:
        overrides = [*overrides, Override(ARGUMENTS, list(words))]
        composition = composition and compose(overrides)

    if swept and not (multirun or launch.series or launch.sweep.trials):
        line = swept[0].removeprefix("-- ")
        raise Refusal(f"{line} is a sweep. To run it, add -m.", quoting_advice(line))
    axes = [read_axis(line, groups.options) for line in swept]
    is_sweep = bool(axes or series.experiments or launch.sweep.trials)

    needs_sweep = value_of("sweep.prune", overrides) or value_of("sweep.zip", overrides)
    if needs_sweep and not (is_sweep or resume):
        raise Refusal("sweep.prune and sweep.zip need a sweep, as in: -m training.lr=1e-3,3e-4")
    if value_of("sweep.sampler", overrides) == "tpe" and not (is_sweep or resume):
        raise Refusal(
            "sweep.sampler=tpe needs a number of trials and a space to search, as in: "
            "sweep.trials=50 'training.lr=tag(log,interval(1e-5,1e-2))'"
        )
    if composition:
        # A sweep must not take the folder of the single run with the same settings.
        suffix = absolute(launch.series, project.cwd).stem if launch.series else "sweep"
        is_unnamed = composition.recipe.raw.get("exp_suffix") == "default" and not inheritance
        named = [Override("exp_suffix", suffix)] if is_unnamed and is_sweep else []
        if is_sweep:
            composition = compose([*named, *series.common, *overrides])
            launch = composition.launch()
        if is_unnamed and (other := suffix_for_other_flags(composition, swept, launch, is_sweep)):
            composition = compose([Override("exp_suffix", other), *series.common, *overrides])
            overrides = [Override("exp_suffix", other), *overrides] if resume else overrides
    return Request(
        project,
        overrides,
        axes,
        series,
        launch,
        composition,
        is_sweep,
        notes,
        warnings,
        code_from,
        lineage,
    )


def _locating(overrides: Sequence[Override]) -> list[Override]:
    """Return those that may say where the runs are. The others may need an old run's config."""
    return [
        item for item in overrides if item.key in ("env", "experiments_dir", "env.project_path")
    ]


def _in_checkout(
    composer: Composer, overrides: list[Override], typed: list[Override]
) -> tuple[Composition, str]:
    """Compose from the checkout's configs. `typed` holds the overrides and the swept keys.

    Also return advice on the keys that a script is not passed, if there are any.
    """
    groups, advice = composer.groups(overrides), ""
    may_pass_them_on = composer.theirs and not groups.foreign_config
    if value_of("hydra_app", overrides):
        app_overrides.check_side(typed, composer)
    elif (script := value_of("script", overrides)) and not may_pass_them_on:
        keys = app_overrides.unpassed_keys(typed)
        advice = passing_advice(str(script), keys) if keys else ""
    try:
        return composer.compose(overrides), advice
    except Refusal as refusal:
        note = unused_note(groups.foreign_config) if groups.foreign_config else ""
        raise Refusal(str(refusal), note, advice) from refusal


def _lineage(
    launch: Launch, composition: Composition, code_from: CodeFrom | None, forked: Run | None
) -> Lineage:
    if launch.code_from and not code_from:
        raise Refusal("code_from chooses the config files, so give it on the command line.")
    old, after = code_from.source.run if code_from else None, None
    if launch.after_run:
        home = Path(composition.values("experiments_dir")["experiments_dir"])
        is_same = launch.after_run == launch.code_from
        after = old if is_same else catalog.find_original(launch.after_run, home)
    return Lineage.of(old, after, forked)


def _one_for_each_trial(
    series: Series, composition: Composition, inheritance: Inheritance | None, lineage: Lineage
) -> Series:
    """If `code_from`, `after_run` or a fork names a sweep, return a series of its trials."""
    trials, after = inheritance.trials if inheritance else {}, lineage.after
    if after and after.trial_runs():
        if trials and (lineage.code_from or lineage.forked) != after:
            raise Refusal("code_from and after_run name two sweeps. Let one of them be a run.")
        trials = trials or swept_in(after, composition.recipe.raw)
    if trials and series.experiments:
        raise Refusal("A series cannot be crossed with the trials of a sweep. Name one trial.")
    return Series([], trials) if trials else series


def _is_hydra_app(
    composition: Composition | None,
    project: Project,
    overrides: Sequence[Override],
    words: Sequence[str],
) -> bool:
    if composition:
        return bool(composition.recipe.raw.get("hydra_app"))
    if not words:
        return False
    run = catalog.find_original(value_of("resume", overrides), project.experiments_dir(overrides))
    recipes = (read_if_whole(member.launch_file, Recipe) for member in catalog.configured_in(run))
    return any(recipe and recipe.raw.get("hydra_app") for recipe in recipes)


def unused_note(foreign_config: Path) -> str:
    return f"{foreign_config} is not used, because its defaults do not list `snaplaunch`."


def _plain_path(key: str, overrides: Sequence[Override], cwd: Path) -> Path | None:
    value = value_of(key, overrides)
    return absolute(value, cwd) if isinstance(value, str) and "${" not in value else None
