"""The environment of a run's processes: its ranks, its trackers, and the commands of `exec`."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from snaplaunch.common import machine
from snaplaunch.common.paths import with_paths_moved
from snaplaunch.common.processes import ADDED_VARIABLES
from snaplaunch.environments import containers
from snaplaunch.release.manifest import read_release
from snaplaunch.runs import variables
from snaplaunch.runs.attempts import Address
from snaplaunch.runs.folder import Run
from snaplaunch.runs.follow_ups import after_dir, parent_of
from snaplaunch.runs.packs import Slot
from snaplaunch.runs.spec import JobSpec, Layout
from snaplaunch.slurm.srun import task_variables

_THREAD_CAPS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK", "ROLE_RANK"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
)
_OF_THE_JOB = ("_SNAPLAUNCH_", "SLURM_", "CUDA_VISIBLE_", "ROCR_VISIBLE_", "HIP_VISIBLE_")
_TO_CHECKOUT = ("OLDPWD", "GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE")


def as_set_up(inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the environment that env.before_train_commands left.

    training_cmd.sh has put back what the runner, the agents and Slurm's commands need to start.
    """
    environment = dict(inherited)
    for other in (name for name in inherited if name.startswith(variables.OTHER)):
        name = other.removeprefix(variables.OTHER)
        environment.pop(name, None)
        if value := environment.pop(other):
            environment[name] = value
    return environment


def package_environment(spec: JobSpec, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the environment in which `spec.python` finds the run's packages, and not its code."""
    return _in_clone(spec, as_set_up(inherited) | spec.variables)


def _in_clone(spec: JobSpec, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment as if the run's frozen packages, if any, had been activated."""
    if spec.clone is None:
        return dict(environment)
    moves = {spec.clone.prefix: spec.clone.path}
    moved = {
        name: value if name == variables.WATCH else with_paths_moved(value, moves)
        for name, value in environment.items()
    }
    # pip installs for the user alone if it may not write to the environment.
    shut = {"PYTHONNOUSERSITE": "1"} if spec.clone.is_whole else {}
    return shut | with_python_first(spec, moved)


def with_python_first(spec: JobSpec, environment: dict[str, str]) -> dict[str, str]:
    """Return the environment with a PATH on which `python` is the run's."""
    folder, path = os.path.dirname(spec.python), environment.get("PATH", os.defpath)
    if not folder or spec.container or path.startswith(folder + os.pathsep):
        return environment
    return environment | {"PATH": os.pathsep.join([folder, path])}


def moved_paths(run: Run, spec: JobSpec, data_path: str | None) -> dict[str, str]:
    """Map the paths that a spec may name to where they are now: the run's, and its data's."""
    moves = {spec.folder: str(run.path)} if spec.folder else {}
    return moves | ({spec.dataset_path: data_path} if spec.dataset_path and data_path else {})


def run_environment(
    run: Run,
    spec: JobSpec,
    inherited: Mapping[str, str],
    data_path: str | None = None,
    *,
    defaults: Mapping[str, str] = {},
    own: Mapping[str, str] = {},
) -> dict[str, str]:
    """Return the environment of any process that uses the project's interpreter.

    From the weakest to the strongest: `defaults`, what was inherited and set up, `env.variables`,
    the run's paths, and `own`. `data_path` is where the data set is on this machine.
    """
    inherited = as_set_up(inherited)
    left_out = (*_TO_CHECKOUT, "PYTHONPATH") if spec.container else _TO_CHECKOUT
    environment = {name: value for name, value in inherited.items() if name not in left_out}
    environment |= {"PWD": str(run.path), "GIT_CEILING_DIRECTORIES": str(run.path.parent)}
    if "SLURM_SUBMIT_DIR" in environment:
        environment["SLURM_SUBMIT_DIR"] = str(run.path)
    moves = moved_paths(run, spec, data_path)
    environment |= {name: with_paths_moved(value, moves) for name, value in spec.variables.items()}
    environment = {
        # In torch's shared default, one release's build of an extension would replace another's.
        "TORCH_EXTENSIONS_DIR": spec.torch_extensions_dir or str(run.extensions),
        "PYTHONHASHSEED": str(run.identity().seed),  # so a set has one order in every attempt
        **defaults,
        **_in_clone(spec, environment),
    }
    environment |= import_guard_variables(run, environment)
    environment |= {**_public_variables(run, data_path), **own}
    added = {name for name in environment if name not in inherited or name.startswith("_SNAP")}
    return environment | {ADDED_VARIABLES: " ".join(sorted({*added, "PYTHONPATH"}))}


def _public_variables(run: Run, data_path: str | None) -> dict[str, str]:
    """Return the variables that tell a program where the run's files are."""
    paths: dict[str, Path | str] = {
        variables.RUN_DIR: run.path,
        variables.CONFIG: run.config,
        variables.OUTPUT_DIR: run.output,
    }
    if data_path:
        paths[variables.DATASET_PATH] = data_path
    if run.init_copy:
        paths[variables.INIT_FROM] = run.init_copy
    if folder := after_dir(run):
        paths[variables.AFTER_DIR] = folder
    return {name: str(path) for name, path in paths.items()}


def contained(
    run: Run,
    spec: JobSpec,
    command: Sequence[str],
    environment: Mapping[str, str],
    inherited: Mapping[str, str],
    *shown: Path,
) -> tuple[list[str], dict[str, str]]:
    """Wrap a command and its environment to run in the run's container, if it has one."""
    if spec.container is None:
        return list(command), dict(environment)
    folders: list[Path | str] = [run.release_root().path, run.output, *shown]
    folders += read_release(run).imports.linked
    folders += filter(None, [environment.get(variables.DATASET_PATH), spec.torch_extensions_dir])
    if parent := parent_of(run):
        folders += [parent.path, parent.output]
    cwd = Path(environment["PWD"])
    words = containers.entering(spec.container, folders, cwd, gpus=spec.gpus_per_node > 0)
    outer = as_set_up(inherited)
    ours = {
        name: value
        for name, value in environment.items()
        if outer.get(name) != value or name in spec.variables or name.startswith(_OF_THE_JOB)
    }
    ours.pop("PWD", None)
    return [*words, *command], containers.outer_environment(outer, ours)


def rank_environment(
    run: Run,
    spec: JobSpec,
    layout: Layout,
    local_rank: int,
    address: Address,
    interface: str | None,
    data_path: str | None,
    extra: Mapping[str, str],
) -> dict[str, str]:
    """Return a rank's environment. It reaches `address` through the network `interface`."""
    given = as_set_up(os.environ) | spec.variables
    cores = max(1, own_cores(os.environ) // layout.ranks_per_node)
    threads = given.get("OMP_NUM_THREADS") or os.environ.get(variables.THREADS) or str(cores)
    own = {
        **(
            _as_torchrun(run, layout, local_rank, address) if spec.script.has_rank_variables else {}
        ),
        **(task_variables(layout, local_rank, cores) if "SLURM_JOB_ID" in os.environ else {}),
        variables.RANK: str(layout.rank(local_rank)),
        variables.GPUS_PER_RANK: str(max(1, spec.gpus_per_node // layout.ranks_per_node)),
        **extra,
    }
    if not spec.built_in:
        own |= {variables.SCRIPT: "1", "PWD": os.path.normpath(run.path / spec.script.folder)}
    if spec.script.adapter:
        own[variables.ADAPTED] = "loop" if spec.script.adapter.follows_loops else "1"
    if run.app_answers.exists():
        own[variables.RETURN_VALUE] = str(run.return_value)
    defaults = _defaults(spec, layout, threads, interface)
    if not spec.built_in:  # or a script's own logger would open a new run in each attempt
        name = f"{run.identity().seed:08x}" + (
            f"-rank{n}" if (n := layout.rank(local_rank)) else ""
        )
        defaults["WANDB_RUN_ID"] = own[variables.WANDB_ID] = name
    environment = run_environment(run, spec, os.environ, data_path, defaults=defaults, own=own)
    return with_python_first(spec, environment) if spec.script.shell else environment


def own_cores(inherited: Mapping[str, str]) -> int:
    limits = (inherited.get(name, "") for name in ("SLURM_CPUS_PER_TASK", variables.CORES))
    return min([machine.cores(), *(int(limit) for limit in limits if limit.isdigit())])


def keep_to(slot: Slot) -> None:
    """Narrow this process, which srun has given all of a packed job, to one trial's share."""
    cores, allowed = own_cores(os.environ), sorted(os.sched_getaffinity(0))
    if len(allowed) // slot.count == cores:  # otherwise the site does not confine jobs to cores
        os.sched_setaffinity(0, allowed[slot.index * cores :][:cores])
    counts = {"SLURM_CPUS_ON_NODE": cores, "SLURM_JOB_CPUS_PER_NODE": cores}
    for names in slot.gpus.values():
        counts |= dict.fromkeys(("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"), names.count(",") + 1)
    os.environ.update({name: str(n) for name, n in counts.items() if name in os.environ})
    os.environ.update(slot.gpus)


def _defaults(spec: JobSpec, layout: Layout, threads: str, interface: str | None) -> dict[str, str]:
    """Return the defaults, which the caller's environment and `env.variables` override."""
    values = dict.fromkeys(_THREAD_CAPS, threads)
    values |= {"TOKENIZERS_PARALLELISM": "false", "PYTHONUNBUFFERED": "1"}
    if interface:
        values["GLOO_SOCKET_IFNAME"] = interface
    elif layout.nodes == 1 and sys.platform == "linux":
        values["GLOO_SOCKET_IFNAME"] = "lo"  # a workstation's name often does not resolve
    if spec.is_sharded and spec.device == "cpu":
        # glibc's caches of small chunks keep it from using a gathered block's memory again.
        values["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    return values


def _as_torchrun(run: Run, layout: Layout, local_rank: int, address: Address) -> dict[str, str]:
    rank, node = layout.rank(local_rank), layout.node
    values = {
        **{"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local_rank},
        **{"GROUP_RANK": node, "NODE_RANK": node, "GROUP_WORLD_SIZE": layout.nodes},
        **{"WORLD_SIZE": layout.ranks, "ROLE_WORLD_SIZE": layout.ranks},
        **{"LOCAL_WORLD_SIZE": layout.ranks_per_node},
        **{"MASTER_ADDR": address.host, "MASTER_PORT": address.port},
        **{"TORCHELASTIC_RUN_ID": run.path.name, "TORCHELASTIC_USE_AGENT_STORE": False},
    }
    return {name: str(values[name]) for name in RANK_VARIABLES}


def import_guard_variables(run: Run, environment: Mapping[str, str]) -> dict[str, str]:
    imports = read_release(run).imports
    root, tree = run.release_root(), run.tree_root()

    def inside(path: str) -> str:
        return os.path.normpath(tree.path.resolve() / path)

    rules = {
        "frozen": {live: inside(copy) for live, copy in imports.frozen.items()},
        "exempt": [
            os.path.realpath(path) for path in (str(root.path), str(run.output), *imports.linked)
        ],
        "first": list(map(inside, imports.first)),
        "last": list(map(inside, imports.last)),
    }
    ours = [str(root.own_code / "snaplaunch" / "release" / "seal"), str(root.own_code)]
    theirs = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {
        variables.IMPORT_GUARD: json.dumps(rules),
        variables.IMPORT_GUARD_PATH: os.pathsep.join(ours),
        "PYTHONPATH": os.pathsep.join([*ours, *theirs]),
    }
