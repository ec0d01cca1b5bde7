"""The plan: every run, file and command of a launch, as a plain value."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import Owner
from snaplaunch.common.records import names_in, read_if_whole
from snaplaunch.common.wording import say, some
from snaplaunch.config.compose import Config, Recipe
from snaplaunch.config.masking import Mask
from snaplaunch.config.schema import Launch, Sweep
from snaplaunch.config.sweeps import Series
from snaplaunch.config.tree import Tree
from snaplaunch.environments import clones
from snaplaunch.launcher.sources.interpreters import why_not_frozen
from snaplaunch.release.freeze import Contents, ReleaseCopy
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History, Identity
from snaplaunch.runs.old_formats import TODAY, FrozenCode
from snaplaunch.runs.packs import Pack
from snaplaunch.runs.spec import Clone, JobSpec
from snaplaunch.slurm.commands import Job


@dataclass(frozen=True)
class NewRun:
    """What is written only when a run is created."""

    identity: Identity
    recipe: Recipe
    output: Path | None  # a fresh folder on other storage
    init: Path | None  # a checkpoint or a weights file
    app_config: Tree | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PlannedRun:
    run: Run
    config: Config
    spec: JobSpec
    history: History  # with this launch as its last submission
    new: NewRun | None = None  # None for a resume
    exclude: str | None = None  # nodes to avoid now; not in the spec, which later links read
    # Variables whose values the config stores.
    variables: dict[str, str] = field(default_factory=dict)
    links: dict[str, str | None] = field(default_factory=dict)  # symlinks to add, or to remove
    after_jobs: list[str] = field(default_factory=list)  # the jobs of its `after_run` parent
    rewrites_command: bool = False  # otherwise a resume keeps training_cmd.sh
    code: FrozenCode = TODAY
    awaits_draw: bool = False  # then its config and spec are an example's, and are not written

    def is_current(self) -> bool:
        """Whether the run's folder still exists, with this submission as its latest."""
        history, ours = read_if_whole(self.run.history_file, History), self.history.submission
        last = history.submissions[-1:] if history else []
        return [(submission.owner, submission.time) for submission in last] == [
            (ours.owner, ours.time)
        ]

    def check_current(self) -> None:
        if not self.is_current():
            raise Refusal(f"{self.run.path} was moved, deleted or started by another command.")


@dataclass(frozen=True)
class SweepRecipe:
    """The inputs from which a sweep's trials were made, kept so that a resume can add more."""

    base: Recipe
    axes: list[str]
    series: Series
    sweep: Sweep


@dataclass(frozen=True)
class Waits:
    """The processes, runs and jobs that must end before a launch starts."""

    processes: list[Owner] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    job_ids: list[str] = field(default_factory=list)  # Slurm waits for these, as dependencies

    def __add__(self, other: "Waits") -> "Waits":
        job_ids = list(dict.fromkeys(self.job_ids + other.job_ids))  # packed trials share theirs
        return Waits(self.processes + other.processes, self.runs + other.runs, job_ids)

    @property
    def names(self) -> list[str]:
        """The names of the processes and runs that the launcher itself must wait for."""
        return [*map(str, self.processes), *(run.path.name for run in self.runs)]


@dataclass(frozen=True)
class Question:
    problem: str
    prompt: str
    ways_out: str


@dataclass(frozen=True)
class Plan:
    root: Run  # the run, or the sweep
    launch: Launch
    runs: list[PlannedRun]  # empty if there is nothing to start
    release: Contents | ReleaseCopy | None = None  # None for a resume
    sweep: SweepRecipe | None = None
    sweep_identity: Identity | None = None  # for a new sweep
    live_job_ids: list[str] = field(default_factory=list)  # of a resumed sweep's other trials
    # Submitted by an earlier command, to release.
    held_jobs: list[Job] = field(default_factory=list)
    damaged_clones: list[Clone] = field(default_factory=list)  # to be rebuilt
    waits: Waits = Waits()
    packs: list[Pack] = field(default_factory=list)
    mode: int = 0o777  # the widest permissions for files that hold the config
    notes: list[str] = field(default_factory=list)  # printed even with `quiet`
    warnings: list[str] = field(default_factory=list)

    @property
    def on_slurm(self) -> bool:
        return any(planned.spec.slurm for planned in self.runs)

    @property
    def origins(self) -> list[Path]:
        """The distinct paths that the new runs copy for `init_from`."""
        news = (planned.new for planned in self.runs if planned.new)
        return list(dict.fromkeys(new.init for new in news if new.init))

    @property
    def clones(self) -> list[Clone]:
        return list(
            {
                planned.spec.clone.path: planned.spec.clone
                for planned in self.runs
                if planned.spec.clone
            }.values()
        )

    @property
    def mask(self) -> Mask:
        secrets = {secret for planned in self.runs for secret in planned.spec.secrets}
        return Mask(["env.variables"], sorted(secrets), spared=str(self.root.path))

    @property
    def max_parallel(self) -> int | None:
        return self.sweep.sweep.at_a_time if self.sweep else None

    @property
    def drawing_python(self) -> str | None:
        """The interpreter that draws the trials' points: this one, or its clone if it has one."""
        spec = next((planned.spec for planned in self.runs if planned.awaits_draw), None)
        if spec and (clone := spec.clone) and os.path.realpath(sys.prefix) == clone.prefix:
            path = Path(clone.path)
            if not clones.exists(clone) or "optuna" in clones.distributions_in(path):
                return spec.python
        return sys.executable if spec else None

    @property
    def trash(self) -> Path:
        experiments_dir = Path(self.runs[0].config.settings.experiments_dir)
        inside = self.root.path.parent.is_relative_to(experiments_dir)
        return (experiments_dir if inside else self.root.path.parent) / ".trash"

    @property
    def replaces_a_run(self) -> bool:
        path = self.root.path
        return self.release is not None and (os.path.isfile(path) or bool(names_in(path)))

    def questions(self) -> Iterator[Question]:
        if self.release is None:
            return
        if self.replaces_a_run and not self.launch.overwrite:
            yield Question(
                f"{self.root.path} already exists.",
                "Move it to .trash/ and start afresh?",
                "Continue it with resume=latest, replace it with overwrite=true, "
                "or choose another exp_suffix.",
            )
        changed = self.release.to_confirm
        if changed and not self.launch.ignore_uncommitted_changes:
            yield Question(
                f"There are uncommitted changes to released files: {some(changed)}.",
                "Freeze them as they are?",
                "Commit them, or freeze them as they are with ignore_uncommitted_changes=true.",
            )

    def headline(self) -> Iterator[str]:
        yield f"{'Sweep:' if self.sweep else 'Run:':9}{self.root.path}"
        if self.release:
            yield f"Release: {self.release.description}"
        for clone in self.clones:
            yield f"Packages: {clones.describe(clone)}"
        live = (planned for planned in self.runs if planned.new and not planned.spec.clone)
        for reason in {
            why_not_frozen(planned.spec.python, planned.config.settings) for planned in live
        } - {None}:
            yield f"Packages: not frozen, since {reason}. A change to one in use stops the run."
        for origin in self.origins:
            yield f"From:    {self.mask.text(str(origin))}"
        identity = self.sweep_identity or next(
            (planned.new.identity for planned in self.runs if planned.new), None
        )
        if identity and identity.after:
            yield f"After:   {identity.after.path}"
        if awaited := self.waits.names:
            yield f"Waits:   for {some(awaited)}"

    def tell(self, *lines: str) -> None:
        if not self.launch.quiet:
            say(*lines)
