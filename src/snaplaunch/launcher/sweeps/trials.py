"""Compose and plan one new trial of a sweep, and read the axes that trials are made from."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.config import monitor
from snaplaunch.config.compose import Composer, Composition
from snaplaunch.config.overrides import APP, SEARCH_KEYS, Override, value_of
from snaplaunch.config.resolve import literal
from snaplaunch.config.schema import LAUNCH_KEYS
from snaplaunch.config.sweeps import Axis, Point, read_axis, settings_of
from snaplaunch.config.tree import under
from snaplaunch.launcher.new_run import RunPlanner
from snaplaunch.launcher.plan import PlannedRun, SweepRecipe
from snaplaunch.launcher.reuse.inheritance import SHARED
from snaplaunch.launcher.reuse.lineage import Lineage
from snaplaunch.launcher.slurm_requests import SlurmRequests
from snaplaunch.launcher.sources.code import FrozenRelease
from snaplaunch.launcher.sources.contents import RELEASE_KEYS, link_changes
from snaplaunch.release.manifest import Release, read_release
from snaplaunch.runs.folder import Run

_SHARED = (*LAUNCH_KEYS, *SEARCH_KEYS, *SHARED, "experiments_dir", "project_release_dir")


@dataclass
class TrialPlanner:
    root: Run
    sweep: SweepRecipe
    planner: RunPlanner
    exists: bool = False  # whether the sweep has been written
    _last: Composition | None = None

    @classmethod
    def of(
        cls, root: Run, sweep: SweepRecipe, requests: SlurmRequests, warn: Warn
    ) -> "TrialPlanner":
        """Return the planner for a sweep that exists, which composes from its frozen configs."""
        source = FrozenRelease.of(root, sweep.base)
        return cls(root, sweep, RunPlanner(source, requests, Lineage.of_sweep(root), warn), True)

    def plan(self, name: str, number: int, point: Point) -> PlannedRun:
        root, sweep, planner = self.root, self.sweep, self.planner
        own = sweep.series.experiments.get(point.experiment or "", [])
        swept = {
            override.key: override.value
            for override in own
            if not override.key.startswith(f"{APP}hydra.job.")
            and not (planner.lineage.forked and override.key.startswith("init_"))
        } | point.values
        swept = settings_of(swept)
        swept.pop("series", None)  # the trial's name says it
        last, self._last = self._last, None  # a refusal may leave it half changed
        composed = compose(root, name, number, point, sweep, planner.source.composer, last)
        config = monitor.decided_config(composed)
        planned = planner.plan(composed.recipe, config, swept, point.experiment)
        self._last = composed
        if not self.exists:
            return planned
        has, wanted = self._release.symlinks, config.settings.env.symlinks_to_create
        links = link_changes(root, Path(self._release.project), [*has], [*has, *wanted])
        return replace(planned, links=links)

    @cached_property
    def _release(self) -> Release:
        return read_release(self.root)


def axes_of(root: Run, sweep: SweepRecipe) -> list[Axis]:
    """Read the axes of a sweep that exists."""

    def options(group: str) -> list[str]:  # only `glob` needs the frozen configs
        composer = FrozenRelease.of(root, sweep.base).composer
        return composer.groups(sweep.base.overrides).options(group)

    return [read_axis(line, options) for line in sweep.axes]


def check_may_differ(keys: Iterable[str]) -> None:
    for key in (key for key in keys if under(key, _SHARED)):
        hint = f"For a list, write '{key}=[a,b]'."
        raise Refusal(f"{key} cannot differ between the trials of a sweep.", hint)


def check_agreement(runs: Sequence[PlannedRun]) -> None:
    settings = [planned.config.settings for planned in runs]
    shared = {
        repr([trial.slurm, *(getattr(trial.env, key) for key in RELEASE_KEYS)])
        for trial in settings
    }
    if len(shared) > 1:
        raise Refusal(
            f"The trials of a sweep must agree on slurm and env.{', env.'.join(RELEASE_KEYS)}."
        )


def compose(
    root: Run,
    name: str,
    number: int,
    point: Point,
    sweep: SweepRecipe,
    composer: Composer,
    last: Composition | None = None,
) -> Composition:
    """Compose a trial. The command line overrides its experiment, which overrides `common_args`."""
    base = sweep.base
    below = [
        override
        for override in base.overrides
        if override in sweep.series.common or override.key == "exp_suffix"
    ]
    above = [override for override in base.overrides if override not in below]
    own = sweep.series.experiments.get(point.experiment or "", [])
    folder = Override("project_release_dir", literal(str(root.trials / name)))
    overrides = [*below, *own, *above, *point.swept, folder]
    if base.raw.get("hydra_app"):  # as Hydra's own launchers number their jobs
        overrides += [Override(f"{APP}hydra.job.{key}", number) for key in ("num", "id")]
    same_file = value_of("config_file", overrides) == value_of("config_file", base.overrides)
    varied = last.varied(overrides) if last else None
    return varied or composer.compose(overrides, base.from_file if same_file else None)


@contextmanager
def naming_trial(trial: object) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"In the trial {trial}:", str(refusal), "Nothing was started.") from refusal
