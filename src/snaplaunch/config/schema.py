"""Every key, with its type and default. docs/configuration.md explains them.

Defaults that depend on other keys are in configs/snaplaunch.yaml.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from snaplaunch.runs.spec import Recovery

Target = dict[str, Any]
"""A `_target_` node that is built in the job."""

Scalar = str | int | float | bool | None


@dataclass(frozen=True)
class Env:
    project_path: str = "."
    python_bin: str | None = None
    before_train_commands: list[str] | str = field(default_factory=list)
    objects_to_copy: list[str] | None = None
    packages_to_copy: list[str] = field(default_factory=list)
    symlinks_to_create: list[str] = field(default_factory=list)
    symlink_output: str | None = None
    torch_extensions_dir: str | None = None
    variables: dict[str, Scalar] = field(default_factory=dict)
    max_release_mb: float = 1000
    max_release_files: int = 100_000


@dataclass(frozen=True)
class Model:
    name: str = "model"


@dataclass(frozen=True)
class Dataset:
    name: str = "data"
    path: str | None = None
    path_for_slurm_job: str | None = None
    augment: Target | None = None


@dataclass(frozen=True)
class Training:
    max_steps: int = 1000
    batch_size: int = 16
    micro_batch_size: int | None = None
    seed: int = 0
    num_workers: int = 0

    optimizer: Target = field(default_factory=lambda: {"_target_": "torch.optim.AdamW"})
    lr: float = 1e-3
    schedule: Target | None = None
    warmup_steps: int = 0
    decay_steps: int = 0
    min_lr_ratio: float = 0.1
    clip_grad_norm: float | None = None
    loss: Target | None = field(default_factory=lambda: {"_target_": "torch.nn.CrossEntropyLoss"})
    metrics: dict[str, Target | None] = field(default_factory=dict)

    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    deterministic: bool = False
    sync_batch_norm: bool = True
    find_unused_parameters: bool = False

    log_every: int | None = 10
    val_every: int | None = 500
    monitor: str = "val/loss"
    monitor_mode: Literal["min", "max"] = "min"
    patience: int | None = None

    checkpoint_every: int | None = 500
    checkpoint_minutes: float | None = 15
    keep_checkpoints: int = 3
    milestone_every: int | None = None


@dataclass(frozen=True)
class Sweep:
    trials: int | None = None
    seed: int = 0
    max_parallel: int | None = None
    only: list[str] | str | None = None


@dataclass(frozen=True)
class Tracker:
    project: str | None = None
    upload_best: bool = False


Logger = Literal["tensorboard", "wandb"]


@dataclass(frozen=True)
class Launch:
    """The keys that steer one launch and are no part of the run."""

    print_only: bool = False
    quiet: bool = False
    resume: str | None = None
    overwrite: bool = False
    ignore_uncommitted_changes: bool = False
    wait_for: list[str] | str = field(default_factory=list)
    series: str | None = None
    sweep: Sweep = Sweep()


@dataclass(frozen=True)
class Settings(Launch):
    exp_suffix: str = "default"
    experiment_name: str = ""
    experiments_dir: str = ""
    git_hash: str = "nogit"
    project_release_dir: str = ""
    config_file: str | None = None

    init_from: str | None = None
    init_weights_only: bool = False
    allow_changed_release: bool = False

    script: str | None = None
    script_args: list[Scalar] | str = field(default_factory=list)
    script_signal: str | None = None

    num_nodes: int = 1
    num_gpus: int = 0
    procs_per_node: int = 1
    device: Literal["cpu", "cuda"] = "cpu"

    slurm: bool = False
    executor: Literal["sbatch", "submitit"] = "sbatch"
    job_sequence_length: int | Literal["auto"] = 1
    max_sequence_length: int = 100
    max_num_timeout: int = 20
    signal_lead_seconds: int | None = None
    use_qos: bool = False
    sbatch_args: dict[str, Scalar] = field(default_factory=dict)
    srun_args: dict[str, Scalar] = field(default_factory=dict)

    logger: list[Logger] | Logger | None = None
    tracker: Tracker = Tracker()
    recovery: Recovery = Recovery()

    env: Env = Env()
    model: Model = Model()
    dataset: Dataset = Dataset()
    training: Training = Training()

    @property
    def ranks(self) -> int:
        return self.num_nodes * self.procs_per_node


LAUNCH_KEYS = tuple(each.name for each in fields(Launch))

ALIASES = {
    "training.resume": "resume",
    "ignore_uncommited_changes": "ignore_uncommitted_changes",
}

CLOSED = ("env", "training", "recovery", "sweep", "tracker")
"""Sections that hold our keys alone, so any other key there is a mistake."""

OPEN = (
    "sbatch_args",
    "srun_args",
    "env.variables",
    "dataset.augment",
    "training.optimizer",
    "training.schedule",
    "training.loss",
    "training.metrics",
)
"""Mappings that take new keys without a `+`."""

PATHS = (
    "env.project_path",
    "experiments_dir",
    "project_release_dir",
    "env.symlink_output",
    "env.torch_extensions_dir",
    "dataset.path",
    "dataset.path_for_slurm_job",
)
"""They become absolute at launch, in this order."""

AT_LEAST_ONE = (
    "num_nodes",
    "procs_per_node",
    "job_sequence_length",
    "max_sequence_length",
    "signal_lead_seconds",
    "sweep.trials",
    "sweep.max_parallel",
    "recovery.max_without_progress",
    "recovery.hang_seconds",
    "recovery.busy_seconds",
    "training.max_steps",
    "training.batch_size",
    "training.micro_batch_size",
    "training.patience",
    "training.keep_checkpoints",
)
"""Any other number of ours must be at least 0."""

AT_MOST = {
    "num_nodes": 65_536,
    "num_gpus": 1024,
    "procs_per_node": 1024,
    "job_sequence_length": 1000,
    "training.num_workers": 1024,
    "training.batch_size": 10**12,
}
"""Beyond these, a launch would run for hours or swamp the machine."""

SITE = (
    "env.python_bin",
    "env.before_train_commands",
    "env.variables",
    "env.symlinks_to_create",
    "env.torch_extensions_dir",
    "dataset.path",
    "dataset.path_for_slurm_job",
    "logger",
    "tracker",
)
"""What describes the machine, and not the experiment."""

RESUMABLE = (
    *SITE,
    "num_nodes",
    "num_gpus",
    "procs_per_node",
    "device",
    "slurm",
    "executor",
    "job_sequence_length",
    "max_sequence_length",
    "max_num_timeout",
    "signal_lead_seconds",
    "use_qos",
    "sbatch_args",
    "srun_args",
    "recovery",
    "allow_changed_release",
    "training.max_steps",
    "training.micro_batch_size",
    "training.num_workers",
    "training.log_every",
    "training.val_every",
    "training.checkpoint_every",
    "training.checkpoint_minutes",
    "training.keep_checkpoints",
    "training.milestone_every",
)
"""What a resume may change: the site, resources, the length of the run, and intervals."""


def as_list(value: list[Any] | str | None) -> list[Any]:
    """For the keys that take one item or several."""
    return value if isinstance(value, list) else [] if value is None else [value]
