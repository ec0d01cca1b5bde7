"""The plan: every run, file and command of a launch, as a plain value."""

from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import Owner
from snaplaunch.common.records import read_if_whole
from snaplaunch.config.compose import Config, Recipe
from snaplaunch.config.masking import Mask
from snaplaunch.config.schema import Launch, Sweep
from snaplaunch.config.series import Series
from snaplaunch.release.freeze import Contents
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History, Identity
from snaplaunch.runs.spec import JobSpec
from snaplaunch.slurm.commands import Job


@dataclass(frozen=True)
class NewRun:
    """What a new run gets once."""

    identity: Identity
    recipe: Recipe
    output: Path | None  # a fresh folder on other storage
    init: Path | None  # a checkpoint or a weights file


@dataclass(frozen=True)
class PlannedRun:
    run: Run
    config: Config
    spec: JobSpec
    history: History  # with this launch as its last submission
    new: NewRun | None = None  # None for a resume
    exclude: str | None = None  # nodes to avoid just now; kept out of the spec, which links read
    variables: dict[str, str] = field(default_factory=dict)  # whose values the config holds
    links: dict[str, str | None] = field(default_factory=dict)  # symlinks to add, or to remove
    rewrites_command: bool = False  # for a resume, which otherwise keeps training_cmd.sh
    prepares: bool = True  # as in the release's record; false for the runners of some old ones

    def is_current(self) -> bool:
        """Whether the folder, once written, still holds this run with this submission last."""
        history, ours = read_if_whole(self.run.history_file, History), self.history.submission
        last = history.submissions[-1:] if history else []
        return [(each.owner, each.time) for each in last] == [(ours.owner, ours.time)]

    def check_current(self) -> None:
        if not self.is_current():
            raise Refusal(f"{self.run.path} was moved, deleted or started by another command.")


@dataclass(frozen=True)
class SweepRecipe:
    """How a sweep's trials came about, so that a resume can add more."""

    base: Recipe
    axes: list[str]
    series: Series
    sweep: Sweep


@dataclass(frozen=True)
class Waits:
    """What must end first."""

    processes: list[Owner] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    job_ids: list[str] = field(default_factory=list)  # Slurm does this waiting


@dataclass(frozen=True)
class Plan:
    root: Run  # the run, or the sweep
    launch: Launch
    runs: list[PlannedRun]
    release: Contents | None = None  # None for a resume
    sweep: SweepRecipe | None = None
    sweep_identity: Identity | None = None  # for a new sweep
    live_job_ids: list[str] = field(default_factory=list)  # of a resumed sweep's other trials
    held_jobs: list[Job] = field(default_factory=list)  # of an earlier command, to be released
    waits: Waits = Waits()
    mode: int = 0o777  # the most that the files which hold the config may allow
    notes: list[str] = field(default_factory=list)  # said even under `quiet`
    warnings: list[str] = field(default_factory=list)

    @property
    def on_slurm(self) -> bool:
        return any(each.spec.slurm for each in self.runs)

    @property
    def origins(self) -> list[Path]:
        """What the new runs copy for `init_from`, each once."""
        news = (each.new for each in self.runs if each.new)
        return list(dict.fromkeys(new.init for new in news if new.init))

    @property
    def mask(self) -> Mask:
        secrets = {secret for each in self.runs for secret in each.spec.secrets}
        return Mask(["env.variables"], sorted(secrets), spared=str(self.root.path))

    @property
    def max_parallel(self) -> int | None:
        return self.sweep.sweep.max_parallel if self.sweep else None

    @property
    def trash(self) -> Path:
        experiments_dir = Path(self.runs[0].config.settings.experiments_dir)
        inside = self.root.path.parent.is_relative_to(experiments_dir)
        return (experiments_dir if inside else self.root.path.parent) / ".trash"
