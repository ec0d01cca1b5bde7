"""Every key, with its type, its rules and its default, and the check of a config against them.

docs/configuration.md explains the keys. Defaults that depend on other keys are in
configs/snaplaunch.yaml.
"""

import dataclasses
import enum
import functools
import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from snaplaunch.common.errors import Refusal, Warn, did_you_mean, nearest
from snaplaunch.common.records import Bounds, Mismatch, decode
from snaplaunch.common.wording import show
from snaplaunch.config.tree import Tree, flatten, lookup, map_text, merged, under
from snaplaunch.runs.spec import Recovery

Target = dict[str, Any]
"""A `_target_` node that is built in the job."""

Strategy = Literal["ddp", "fsdp", "hsdp"]

Scalar = str | int | float | bool | None


class Rule(enum.Enum):
    PATH = "It becomes absolute at launch."
    OPEN = "A mapping that takes new keys without a `+`."
    RESUMABLE = "A resume may change it: a resource, the length of the run, or an interval."
    SITE = "It describes the machine and not the experiment, so a resume may change it too."


@dataclass(frozen=True)
class Env:
    project_path: Annotated[str, Rule.PATH] = "."
    python_bin: Annotated[str | None, Rule.SITE] = None
    before_train_commands: Annotated[list[str] | str, Rule.SITE] = field(default_factory=list)
    freeze_packages: Annotated[bool | Literal["auto"], Rule.SITE] = "auto"
    container: Annotated[str | None, Rule.PATH, Rule.SITE] = None
    container_args: Annotated[list[str] | str, Rule.SITE] = field(default_factory=list)
    objects_to_copy: list[str] | None = None
    packages_to_copy: list[str] = field(default_factory=list)
    symlinks_to_create: Annotated[list[str], Rule.SITE] = field(default_factory=list)
    symlink_output: Annotated[str | None, Rule.PATH] = None
    torch_extensions_dir: Annotated[str | None, Rule.PATH, Rule.SITE] = None
    variables: Annotated[dict[str, Scalar], Rule.OPEN, Rule.SITE] = field(default_factory=dict)
    notify_command: Annotated[str | None, Rule.SITE] = None
    max_release_mb: float = 1000
    max_release_files: int = 100_000

    @property
    def variables_as_text(self) -> dict[str, str]:
        return {name: show(value) for name, value in self.variables.items() if value is not None}


@dataclass(frozen=True)
class Model:
    name: str = "model"


@dataclass(frozen=True)
class Dataset:
    name: str = "data"
    path: Annotated[str | None, Rule.PATH, Rule.SITE] = None
    path_for_slurm_job: Annotated[str | None, Rule.PATH, Rule.SITE] = None
    augment: Annotated[Target | None, Rule.OPEN] = None


@dataclass(frozen=True)
class Training:
    max_steps: Annotated[int, Rule.RESUMABLE, Bounds(1)] = 1000
    batch_size: Annotated[int, Bounds(1, 10**12)] = 16
    micro_batch_size: Annotated[int | None, Rule.RESUMABLE, Bounds(1)] = None
    seed: int = 0
    num_workers: Annotated[int, Rule.RESUMABLE, Bounds(0, 1024)] = 0

    optimizer: Annotated[Target, Rule.OPEN] = field(
        default_factory=lambda: {"_target_": "torch.optim.AdamW"}
    )
    lr: float = 1e-3
    schedule: Annotated[Target | None, Rule.OPEN] = None
    warmup_steps: int = 0
    decay_steps: int = 0
    min_lr_ratio: float = 0.1
    clip_grad_norm: float | None = None
    loss: Annotated[Target | None, Rule.OPEN] = field(
        default_factory=lambda: {"_target_": "torch.nn.CrossEntropyLoss"}
    )
    metrics: Annotated[dict[str, Target | None], Rule.OPEN] = field(default_factory=dict)

    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    tf32: bool = False
    compile: bool = False
    deterministic: bool = False
    sync_batch_norm: bool = True
    find_unused_parameters: bool = False

    strategy: Annotated[Strategy, Rule.RESUMABLE] = "ddp"
    activation_checkpointing: Annotated[bool, Rule.RESUMABLE] = False
    blocks: Annotated[list[str] | str, Rule.RESUMABLE] = field(default_factory=list)
    build_on_meta: Annotated[bool, Rule.RESUMABLE] = False

    log_every: Annotated[int | None, Rule.RESUMABLE] = 10
    val_every: Annotated[int | None, Rule.RESUMABLE] = 500
    monitor: str = "val/loss"
    monitor_mode: Literal["min", "max"] | None = None
    patience: Annotated[int | None, Bounds(1)] = None

    checkpoint_every: Annotated[int | None, Rule.RESUMABLE] = 500
    checkpoint_minutes: Annotated[float | None, Rule.RESUMABLE] = 15
    keep_checkpoints: Annotated[int, Rule.RESUMABLE, Bounds(1)] = 3
    milestone_every: Annotated[int | None, Rule.RESUMABLE] = None
    on_mismatch: Annotated[Literal["stop", "continue"], Rule.RESUMABLE] = "stop"


@dataclass(frozen=True)
class Sweep:
    trials: Annotated[int | None, Bounds(1)] = None
    seed: int = 0
    max_parallel: Annotated[int | None, Bounds(1)] = None
    only: list[str] | str | None = None
    zip: list[str | list[str]] = field(default_factory=list)
    prune: Literal["median", "halving"] | None = None
    prune_steps: list[int] | int | None = None
    sampler: Literal["random", "tpe"] = "random"
    per_gpu: Annotated[int, Bounds(1, 1024)] = 1
    per_job: Annotated[int | None, Bounds(1, 1024)] = None

    @property
    def is_search(self) -> bool:
        return self.sampler == "tpe"

    @property
    def packs(self) -> bool:
        return self.per_gpu > 1 or self.per_job is not None

    @property
    def has_slots(self) -> bool:
        """Whether its Slurm jobs take trials in turn, and do not each belong to one."""
        return self.packs or self.is_search

    @property
    def at_a_time(self) -> int | None:
        """The most trials that may run at once. TPE learns little if most of them do."""
        if self.max_parallel or not self.is_search:
            return self.max_parallel
        return max((self.trials or 0) // 8, self.per_job or self.per_gpu)


@dataclass(frozen=True)
class Tracker:
    project: str | None = None
    upload_best: bool = False


Logger = Literal["tensorboard", "wandb"]


@dataclass(frozen=True)
class Launch:
    """The keys that control one launch and are not stored in the run's config."""

    print_only: bool = False
    quiet: bool = False
    resume: str | None = None
    overwrite: bool = False
    ignore_uncommitted_changes: bool = False
    wait_for: list[str] | str = field(default_factory=list)
    code_from: str | None = None
    after_run: str | None = None
    series: str | None = None
    sweep: Sweep = Sweep()


@dataclass(frozen=True)
class Settings(Launch):
    exp_suffix: str = "default"
    experiment_name: str = ""
    experiments_dir: Annotated[str, Rule.PATH] = ""
    git_hash: str = "nogit"
    project_release_dir: Annotated[str, Rule.PATH] = ""
    config_file: str | None = None

    init_from: str | None = None
    init_weights_only: bool = False
    allow_changed_release: Annotated[bool, Rule.RESUMABLE] = False

    script: str | None = None
    hydra_app: str | None = None
    script_args: list[Scalar] | str = field(default_factory=list)
    script_dir: str | None = None
    script_adapter: Annotated[Literal["exact", "fast", "loop"] | None, Rule.RESUMABLE] = "exact"
    script_checkpoint: Annotated[str | None, Rule.RESUMABLE] = None
    script_resume_args: Annotated[list[Scalar] | str, Rule.RESUMABLE] = field(default_factory=list)
    script_signal: Annotated[str | None, Rule.RESUMABLE] = None
    script_metrics: Annotated[list[str] | str, Rule.RESUMABLE] = field(default_factory=list)
    script_metrics_file: Annotated[str | None, Rule.RESUMABLE] = None
    script_rank_variables: Annotated[bool, Rule.RESUMABLE] = True

    num_nodes: Annotated[int, Rule.RESUMABLE, Bounds(1, 65536)] = 1
    num_gpus: Annotated[int, Rule.RESUMABLE, Bounds(0, 1024)] = 0
    procs_per_node: Annotated[int, Rule.RESUMABLE, Bounds(1, 1024)] = 1
    device: Annotated[Literal["cpu", "cuda"], Rule.RESUMABLE] = "cpu"

    slurm: Annotated[bool, Rule.RESUMABLE] = False
    executor: Annotated[Literal["sbatch", "submitit"], Rule.RESUMABLE] = "sbatch"
    job_sequence_length: Annotated[int | Literal["auto"], Rule.RESUMABLE, Bounds(1, 1000)] = 1
    max_sequence_length: Annotated[int, Rule.RESUMABLE, Bounds(1)] = 100
    max_num_timeout: Annotated[int, Rule.RESUMABLE] = 20
    signal_lead_seconds: Annotated[int | None, Rule.RESUMABLE, Bounds(1)] = None
    use_qos: Annotated[bool, Rule.RESUMABLE] = False
    sbatch_args: Annotated[dict[str, Scalar], Rule.OPEN, Rule.RESUMABLE] = field(
        default_factory=dict
    )
    srun_args: Annotated[dict[str, Scalar], Rule.OPEN, Rule.RESUMABLE] = field(default_factory=dict)

    logger: Annotated[list[Logger] | Logger | None, Rule.SITE] = None
    tracker: Annotated[Tracker, Rule.SITE] = Tracker()
    recovery: Annotated[Recovery, Rule.RESUMABLE] = Recovery()

    env: Env = Env()
    model: Model = Model()
    dataset: Dataset = Dataset()
    training: Training = Training()

    @property
    def program(self) -> str | None:
        """The user's file or module, or None for the built-in loop."""
        return self.hydra_app or self.script

    @property
    def ranks(self) -> int:
        return self.num_nodes * self.procs_per_node


def _rules(cls: type, prefix: str = "") -> Iterator[tuple[str, tuple[object, ...]]]:
    for member in fields(cls):
        yield prefix + member.name, getattr(member.type, "__metadata__", ())
        if dataclasses.is_dataclass(member.default):
            yield from _rules(type(member.default), f"{prefix}{member.name}.")


def _keys_with(*wanted: Rule) -> tuple[str, ...]:
    return tuple(key for key, rules in KEYS.items() if set(rules) & set(wanted))


KEYS = dict(_rules(Settings))
PATHS, OPEN, SITE = _keys_with(Rule.PATH), _keys_with(Rule.OPEN), _keys_with(Rule.SITE)
RESUMABLE = _keys_with(Rule.SITE, Rule.RESUMABLE)
CLOSED = ("env", "training", "recovery", "sweep", "tracker")  # any other key there is a mistake
LAUNCH_KEYS = tuple(member.name for member in fields(Launch))
SCRIPT_KEYS = tuple(key for key in KEYS if key.startswith("script_"))

MAX_KEY_LENGTH = 200
ALIASES = {
    "training.resume": "resume",
    "ignore_uncommited_changes": "ignore_uncommitted_changes",
}


def as_list(value: list[Any] | str | int | None) -> list[Any]:
    """Return the value of a key that takes one item or several as a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


_DEFAULTS = Settings()
_BUILT_IN_THE_JOB = [key for key in OPEN if key.startswith(("dataset.", "training."))]


def defaults() -> Tree:
    tree: Tree = _as_tree(_DEFAULTS)
    return tree


def _as_tree(value: Any) -> Any:
    """Like `dataclasses.asdict`, which is several times slower."""
    if isinstance(value, list):
        return list(map(_as_tree, value))
    items = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return value if items is None else {key: _as_tree(item) for key, item in items.items()}


def typed(tree: Tree) -> Settings:
    try:
        return decode(Settings, tree)
    except Mismatch as error:
        is_number = isinstance(lookup(tree, error.key), float) and "text" in str(error)
        raise Refusal(
            f"{error}.", "Put it in quotes to keep it as text." if is_number else ""
        ) from error


def validated(tree: Tree) -> Tree:
    """Check `tree` against the schema, and return it with our values in their proper types."""
    ours = _as_tree(typed(tree))
    for section in CLOSED:
        for name in tree.get(section, {}).keys() - ours[section].keys():
            raise unknown_key(f"{section}.{name}", ours)
    usual = _flat_defaults()
    for key, value in flatten(ours).items():
        if key not in usual or value != usual[key]:
            _check_value(key, value)
    result: Tree = merged(merged(ours, tree), ours)  # in the schema's order
    return result


@functools.cache
def _flat_defaults() -> Tree:
    return flatten(defaults())


def _check_value(key: str, value: object) -> None:
    if isinstance(value, int | float) and not isinstance(value, bool) and not under(key, OPEN):
        bounds = next((rule for rule in KEYS[key] if isinstance(rule, Bounds)), Bounds())
        if not bounds.least <= value < math.inf:
            raise Refusal(f"{key} must be a finite number of at least {bounds.least}, not {value}.")
        if value > bounds.most:
            raise Refusal(f"{key}={value} is over the limit of {bounds.most:,}.")
    if not under(key, _BUILT_IN_THE_JOB):
        check_key(key)
        map_text([key, value], functools.partial(check_text, where=key))


def check_names(raw: Tree) -> None:
    """Refuse a tree that uses one of our top-level names for something of its own."""
    for name, default in defaults().items():
        value, is_section = raw.get(name), isinstance(default, dict)
        if isinstance(value, dict):
            fits = is_section or "_target_" in value
        else:
            fits = not is_section or value is None or "${" in str(value)
        if not fits:
            raise Refusal(
                f"{name} is a key of snaplaunch's, and {'must' if is_section else 'cannot'} be a "
                f"mapping, but it is {show(value)[:60]}.",
                f"If it is meant as a key of your own, rename it, to my_{name} for example.",
            )


def warn_of_typos(tree: Tree, warn: Warn) -> None:
    """Warn of each of the project's own top-level keys that nearly matches one of ours."""
    ours = vars(_DEFAULTS)
    for key in tree.keys() - ours.keys():
        if match := nearest(str(key), ours, cutoff=0.85):
            warn(f"{key} is taken as a key of your own. Did you mean {match[0]}?")


def unknown_key(key: str, known: Tree) -> Refusal:
    keys = [other for other in (*flatten(known), *known, "experiment") if other != key]
    parent, _, name = key.rpartition(".")
    if isinstance(mapping := lookup(known, parent), dict) and name in map(show, mapping):
        typed = shlex.quote(f"{parent}={{{name}:VALUE}}")
        return Refusal(f"The key {name} of {parent} is not text, so set it like this: {typed}")
    elsewhere = [other for other in keys if other.rpartition(".")[2] == name]
    suggestion = f"Did you mean {elsewhere[0]}?" if elsewhere else did_you_mean(key, keys)
    if under(key, CLOSED) and name in known:
        way_out = "To set it from a group's file, start that file with `# @package _global_`."
    elif under(key, CLOSED):
        way_out = "Keys of your own go at the top level, or under model or dataset."
    else:
        way_out = f"To add a key of your own, write +{key}."
    return Refusal(f"There is no key {key}.", suggestion, way_out)


def check_key(key: str) -> None:
    if len(key) > MAX_KEY_LENGTH:
        raise Refusal(f"The key {key[:30]}... is over the limit of {MAX_KEY_LENGTH} characters.")


def check_text(text: str, where: str) -> None:
    if "\0" in text:
        raise Refusal(f"{where} holds a NUL character, which no path, option or variable can.")
