"""What the launcher tells the runner, which has only the standard library to read it with."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from snaplaunch.common.records import Bounds

AFTER_DIR = "{after_dir}"  # in a script's arguments
SHELLS = ("bash", "sh", "dash", "ksh", "zsh")
# The shell of a console command. One that a launch could not look for may be a module after all.
AS_COMMAND = ["bash", "-c", 'type -P "$0" >/dev/null || exec python3 -m "$0" "$@"; exec "$0" "$@"']


@dataclass(frozen=True)
class Recovery:
    """The `recovery.*` keys."""

    enabled: bool = True
    restart_scripts: bool = False
    shrink_micro_batch: bool = False
    max_restarts: int = 5
    max_without_progress: Annotated[int, Bounds(1)] = 3
    hang_seconds: Annotated[float | None, Bounds(1)] = None
    busy_seconds: Annotated[float, Bounds(1)] = 7200

    @property
    def step_seconds(self) -> float:
        """How long a program that sends heartbeats may go without finishing a step."""
        return self.hang_seconds or 600


@dataclass(frozen=True)
class SlurmSpec:
    sbatch_options: dict[str, str]  # by long name; a bare flag has an empty value
    srun_options: dict[str, str]
    links: int
    max_links: int  # above `links` for a chain that grows
    executor: str
    max_num_timeout: int

    def excluding(self, nodes: str | None) -> "SlurmSpec":
        """Return this request with `nodes` as its list of excluded nodes, if there are any."""
        avoiding = {"exclude": nodes} if nodes else {}
        return replace(self, sbatch_options=self.sbatch_options | avoiding)


@dataclass(frozen=True)
class AdapterSpec:
    """`script_adapter`, and the keys that an adapter follows."""

    is_fast: bool  # read only by the frozen code of runs from 0.2
    checkpoint_minutes: float | None
    checkpoint_every: int | None
    milestone_every: int | None
    keep_checkpoints: int
    init_weights_only: bool
    deterministic: bool = False
    follows_loops: bool = False


@dataclass(frozen=True)
class ScriptSpec:
    """The `script_*` keys."""

    folder: str = "."  # of the release, in which the ranks start
    shell: list[str] = field(default_factory=list)  # takes the interpreter's place, if there is one
    checkpoint: str | None = None
    resume_arguments: list[str] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)
    loggers: list[str] = field(default_factory=list)
    adapter: AdapterSpec | None = None
    metrics_file: str | None = None
    has_rank_variables: bool = True
    tasks: str = ""  # `rank` or `node` if a line of the script starts the ranks: srun's default
    has_header: bool = False


@dataclass(frozen=True)
class Clone:
    """The frozen packages of `env.freeze_packages`."""

    prefix: str  # the live environment
    path: str
    time: float  # of the launch. A file that was edited in place before that is the run's
    is_whole: bool = True  # false if the interpreter had packages outside its environment too
    is_optional: bool = False  # under `auto`: where it is missing, the live environment serves


@dataclass(frozen=True)
class Container:
    """`env.container` and `env.container_args`."""

    image: str
    arguments: list[str]


@dataclass(frozen=True)
class Pruning:
    """`sweep.prune`, as it applies to one trial."""

    name: str
    steps: list[int]
    metric: str
    mode: str


@dataclass(frozen=True)
class JobSpec:
    python: str
    arguments: list[str]
    built_in: bool
    nodes: int
    ranks_per_node: int
    gpus_per_node: int
    device: str
    max_steps: int | None
    batch_size: int
    micro_batch_size: int | None
    variables: dict[str, str] = field(default_factory=dict)
    torch_extensions_dir: str | None = None
    dataset_path: str | None = None
    dataset_source: str | None = None
    script_signal: str | None = None
    allow_changed_release: bool = False
    recovery: Recovery = Recovery()
    slurm: SlurmSpec | None = None
    folder: str | None = None  # the run's, as `arguments` and `variables` may name it
    secrets: list[str] = field(default_factory=list)  # variables' values that the config holds
    script: ScriptSpec = ScriptSpec()
    is_rehearsal: bool = False
    is_sharded: bool = False
    init_weights_only: bool = False
    clone: Clone | None = None  # the frozen packages, which hold `python`
    container: Container | None = None
    pruning: Pruning | None = None
    on_mismatch: str = "stop"
    notify_command: str | None = None

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def command(self) -> list[str]:
        """What each rank runs."""
        return [*(self.script.shell or [self.python]), *self.arguments]

    def shrunk_micro_batch(self, cap: int | None) -> int | None:
        """The micro-batch under recovery's cap, or None if the configured one stands."""
        return self._micro_batch_below(cap + 1) if cap and cap < self._micro_batch else None

    def smaller_micro_batch(self, cap: int | None) -> int | None:
        return self._micro_batch_below(self.shrunk_micro_batch(cap) or self._micro_batch)

    @property
    def _micro_batch(self) -> int:
        return self.micro_batch_size or self.batch_size // self.ranks

    def _micro_batch_below(self, limit: int) -> int | None:
        sizes = divisors(self.batch_size // self.ranks)
        return max((size for size in sizes if size < limit), default=None)


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, int(number**0.5) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


@dataclass(frozen=True)
class Layout:
    nodes: int
    node: int
    ranks_per_node: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def rank(self, local_rank: int) -> int:
        return self.node * self.ranks_per_node + local_rank
