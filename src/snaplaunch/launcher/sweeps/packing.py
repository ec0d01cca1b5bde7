"""Plan the Slurm jobs that take a sweep's trials in turn: how many, and what each asks for."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.wording import count
from snaplaunch.config.schema import Sweep
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.launcher.slurm_requests import SlurmRequests
from snaplaunch.runs.packs import Pack


def with_packs(plan: Plan, warn: Warn) -> Plan:
    """Put the trials that ask for the same resources into one pack each."""
    if not (plan.sweep and plan.sweep.sweep.has_slots):
        return plan
    sweep = plan.sweep.sweep
    for planned in plan.runs:
        _check(planned, sweep)
    if not plan.on_slurm:
        return plan
    groups = defaultdict(list)
    for planned in plan.runs:
        groups[repr(planned.spec.slurm), planned.spec.gpus_per_node].append(planned)
    requests = SlurmRequests(plan.root.path, plan.launch.print_only, warn)
    packs = [_pack(plan, sweep, runs, requests) for runs in groups.values()]
    runs = [
        replace(planned, history=planned.history.with_submission(pack=pack.name))
        for pack, members in zip(packs, groups.values(), strict=True)
        for planned in members
    ]
    return replace(plan, runs=runs, packs=packs, notes=[*plan.notes, *map(_note, packs)])


def _check(planned: PlannedRun, sweep: Sweep) -> None:
    spec = planned.spec
    given = {"sweep.per_job": sweep.per_job, "sweep.per_gpu": sweep.per_gpu > 1}
    used = {key: True for key in given if given[key]} | {"sweep.sampler": sweep.sampler}
    planned.code.check_settings(used, planned.run.sweep.path.name)
    if sweep.per_gpu > 1 and not spec.gpus_per_node:
        raise Refusal(
            f"sweep.per_gpu={sweep.per_gpu} puts trials on one GPU, but num_gpus=0.",
            "Add num_gpus=1. For trials on the CPU, use sweep.per_job.",
        )
    if spec.slurm and spec.slurm.executor == "submitit":
        raise Refusal(
            "A job that takes several trials cannot be one of executor=submitit.",
            "Use executor=sbatch. Such a job queues its own successor.",
        )
    if spec.slurm and spec.nodes > 1 and (sweep.per_job or sweep.per_gpu) > 1:
        raise Refusal(
            f"Only trials of one node can share a job, but num_nodes={spec.nodes}.",
            "Leave out sweep.per_job and sweep.per_gpu.",
        )


def _pack(plan: Plan, sweep: Sweep, runs: Sequence[PlannedRun], requests: SlurmRequests) -> Pack:
    settings, own = runs[0].config.settings, runs[0].spec.slurm
    assert own
    at_a_time = min(sweep.at_a_time or len(runs), len(runs))
    slots = min(sweep.per_job or sweep.per_gpu, at_a_time)
    chains = math.ceil(len(runs) / slots) if at_a_time == len(runs) else at_a_time // slots
    per_gpu = min(sweep.per_gpu, slots)
    spec = requests.spec(settings, slots, per_gpu)
    if spec.max_links == spec.links == 1 or settings.job_sequence_length == "auto":
        # A slot may take a trial late in its job, so each running job queues a successor.
        spec = replace(spec, links=1, max_links=settings.max_sequence_length)
    spec = spec.excluding(next(filter(None, (planned.exclude for planned in runs)), None))
    cores = own.sbatch_options.get("cpus-per-task", "")
    return Pack(
        name=os.urandom(4).hex(),
        trials=[planned.run.path.name for planned in runs],
        slurm=spec,
        chains=chains,
        slots=slots,
        gpus=settings.num_gpus,
        per_gpu=per_gpu,
        cores=int(cores) if cores.isdecimal() else None,
        drawing_python=plan.drawing_python,
    )


def _note(pack: Pack) -> str:
    jobs, slots = count(pack.chains, "job"), count(pack.slots, "slot")
    return (
        f"{count(len(pack.trials), 'trial')} will be taken in turn by {jobs} of {slots}, "
        f"with a chain of up to {count(pack.slurm.max_links, 'link')} for each."
    )
