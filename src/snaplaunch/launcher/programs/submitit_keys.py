"""Translate the keys of Hydra's submitit launcher into snaplaunch's."""

import re

from snaplaunch.config.tree import Tree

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
KEYS = (*_RENAMED, *_COMPUTED, "submitit_folder", "stderr_to_stdout")  # the last two are ignored


def translated(settings: Tree) -> Tree:
    """Return snaplaunch's dotted keys and values for the submitit `KEYS` in `settings`."""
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
