"""srun, which starts one agent on each node of a job."""

import os
import re
from collections.abc import Mapping

from snaplaunch.common import machine
from snaplaunch.runs.spec import JobSpec, Layout
from snaplaunch.slurm.commands import flags


def srun_command(spec: JobSpec, *, shares_job: bool = False) -> list[str]:
    options = {"nodes": str(spec.nodes), "ntasks": str(spec.nodes), "ntasks-per-node": "1"}
    # Sites may set srun to kill the other tasks when one ends, which would cut a save short.
    options |= {
        "kill-on-bad-exit": "0",
        "wait": "0",
        "export": "ALL",
        "input": "all",
        "unbuffered": "",
    }
    if spec.slurm:
        asked = spec.slurm.sbatch_options
        if shares_job:  # the step sees all the job's cores and GPUs, and the agent takes its own
            options |= {"overlap": "", "cpu-bind": "none"}
            options |= {"mem": asked["mem"]} if "mem" in asked else {}
        elif cpus := asked.get("cpus-per-task"):  # 22.05 does not pass it on
            options["cpus-per-task"] = cpus
        else:  # or a site's default binding would leave the one task, and so all ranks, one core
            options["cpu-bind"] = "none"
        options |= spec.slurm.srun_options
    return ["srun", *flags(options)]


def cores_per_node(spec: JobSpec, environment: Mapping[str, str]) -> int | None:
    """Return the number of cores that the job has on its smallest node."""
    options = spec.slurm.sbatch_options | spec.slurm.srun_options if spec.slurm else {}
    counts = options.get("cpus-per-task") or environment.get("SLURM_JOB_CPUS_PER_NODE", "")
    return min(map(int, re.findall(r"(?:^|,)(\d+)", counts)), default=None)  # as in 32(x2),16


def cores_in_job() -> int:
    """Return the number of cores that the enclosing job has on this node."""
    return int(os.environ.get("SLURM_CPUS_ON_NODE") or machine.cores())


def task_variables(layout: Layout, local_rank: int, cores: int) -> dict[str, str]:
    """Return SLURM_* values with a task per rank, as scripts expect. Slurm has one per node."""
    per_node = f"{layout.ranks_per_node}" + (f"(x{layout.nodes})" if layout.nodes > 1 else "")
    values = {
        "SLURM_PROCID": layout.rank(local_rank),
        "SLURM_LOCALID": local_rank,
        "SLURM_NODEID": layout.node,
        "SLURM_NNODES": layout.nodes,
        "SLURM_NTASKS": layout.ranks,
        "SLURM_NPROCS": layout.ranks,
        "SLURM_STEP_NUM_TASKS": layout.ranks,
        "SLURM_NTASKS_PER_NODE": layout.ranks_per_node,
        "SLURM_TASKS_PER_NODE": per_node,
        "SLURM_STEP_TASKS_PER_NODE": per_node,
        "SLURM_CPUS_PER_TASK": cores,
    }
    return {name: str(value) for name, value in values.items()}
