"""Translate or refuse the settings of Hydra's launchers and sweepers, which never run here."""

import re
import shlex
from collections.abc import Sequence

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.wording import show
from snaplaunch.config.compose import Composition
from snaplaunch.config.overrides import Override, as_word, parse, value_of
from snaplaunch.config.tree import Tree, flatten

_AS_THEY_ARE = (
    *("partition", "account", "qos", "constraint", "exclude", "comment", "gres"),
    *("cpus_per_gpu", "mem_per_gpu", "mem_per_cpu"),
)
_RENAMED = {
    "nodes": "num_nodes",
    "gpus_per_node": "num_gpus",
    "tasks_per_node": "procs_per_node",
    "timeout_min": "sbatch_args.time",
    "name": "sbatch_args.job_name",
    "array_parallelism": "sweep.max_parallel",
    "signal_delay_s": "signal_lead_seconds",
    "setup": "env.before_train_commands",
    **{name: f"sbatch_args.{name}" for name in _AS_THEY_ARE},
}
_COMPUTED = ("mem_gb", "cpus_per_task", "gpus_per_task", "max_num_timeout", "additional_parameters")
# The keys of Hydra's submitit launcher. The last two are ignored.
SUBMITIT_KEYS = (*_RENAMED, *_COMPUTED, "submitit_folder", "stderr_to_stdout")


def follow_hydra_settings(
    composition: Composition, swept: Sequence[str], multirun: bool, warn: Warn
) -> tuple[list[Override], list[str]]:
    """Return the overrides and sweep lines of `hydra.sweeper.params` that were not typed."""
    recipe, trials = composition.recipe, composition.launch().sweep.trials
    _check_launcher(composition, warn)
    params = flatten(recipe.hydra["sweeper"].get("params") or {})
    if not (multirun or trials):
        if params:
            warn("without -m, hydra.sweeper does nothing.")
        return [], []
    sweeper = recipe.hydra["runtime"]["choices"].get("hydra/sweeper")
    if sweeper != "basic" and not trials:
        number = recipe.hydra["sweeper"].get("n_trials", 20)
        raise Refusal(
            f"hydra/sweeper={sweeper} cannot run here. For Optuna's, we have sweep.sampler=tpe.",
            f"For a random search of the same space, add: sweep.trials={number}",
        )
    typed = [*recipe.overrides, *(Override.of(line.partition("=")[0], None) for line in swept)]
    keys = {override.key for override in typed}
    lines = [f"{k}={show(v)}" for k, v in params.items() if Override.of(k, v).key not in keys]
    return parse(lines)


def _check_launcher(composition: Composition, warn: Warn) -> None:
    hydra = composition.recipe.hydra
    name, given = hydra["runtime"]["choices"].get("hydra/launcher"), hydra["launcher"]
    if name == "basic":
        return
    chosen = {key: value for key, value in given.items() if "${" not in str(value)}
    ours = [as_word(key, value) for key, value in from_submitit(chosen).items()]
    is_local = name in ("submitit_local", "joblib")
    stays_here = is_local or value_of("slurm", composition.recipe.overrides) is False
    if not stays_here and not composition.values("slurm")["slurm"]:
        raise Refusal(
            f"hydra/launcher={name} does nothing here, so this would train on this machine.",
            f"To stay here, add slurm=false. To submit, add: {shlex.join(['slurm=true', *ours])}",
        )
    keys = f" Its settings are these keys of ours: {shlex.join(ours)}" if ours else ""
    warn(f"hydra/launcher={name} and hydra.launcher.* do nothing here.{keys}")


def from_submitit(settings: Tree) -> Tree:
    """Return snaplaunch's dotted keys and values for the `SUBMITIT_KEYS` in `settings`."""
    given = {key: value for key, value in settings.items() if value is not None}
    ours = {key: given[theirs] for theirs, key in _RENAMED.items() if theirs in given}
    tasks = given.get("tasks_per_node", 1)  # we run one task per node, which needs their total
    if "mem_gb" in given:
        size = given["mem_gb"]
        ours["sbatch_args.mem"] = f"{round(size * 1024)}M" if type(size) is float else f"{size}G"
    if "cpus_per_task" in given:
        ours["sbatch_args.cpus_per_task"] = given["cpus_per_task"] * tasks
    if "gpus_per_task" in given:
        ours["num_gpus"] = given["gpus_per_task"] * tasks
    if gpus := re.search(r"\bgpu(?::[^:,]+)?:(\d+)", str(given.get("gres"))):
        ours.setdefault("num_gpus", int(gpus[1]))
    if more := given.get("max_num_timeout"):
        ours |= {"job_sequence_length": "auto", "max_sequence_length": more + 1}
    extra = given.get("additional_parameters", {})
    return ours | {f"sbatch_args.{name}": value for name, value in extra.items()}
