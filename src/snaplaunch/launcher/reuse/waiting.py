"""`wait_for` and `after_run`: start when other processes and runs have ended."""

import os
import time
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.backoff import Backoff
from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import owner_of, process_alive
from snaplaunch.config.schema import as_list
from snaplaunch.launcher.plan import Plan, Waits
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.follow_ups import obstacle, parent_of
from snaplaunch.runs.state import LIVE, status_of
from snaplaunch.slurm.observer import Observer, status_now


def waits_of(plan: Plan) -> tuple[Waits, list[str]]:
    """What is still alive among the awaited, and a note on each that is not."""
    waits, notes, observer = Waits([], [], []), [], Observer()
    origins = plan.origins
    for item in map(str, as_list(plan.launch.wait_for)):
        if item.isascii() and item.isdigit():
            if int(item) in (0, os.getpid()):
                raise Refusal(f"wait_for={item} would wait for ever.")
            if process_alive(process := owner_of(int(item))):
                waits.processes.append(process)
            else:
                notes.append(f"There is no process {item} to wait for. For a job, name its run.")
            continue
        entry = catalog.find(item, Path(plan.runs[0].config.settings.experiments_dir))
        statuses = (status_of(run, observer) for run in catalog.runs_in(entry))
        live = [each for each in statuses if each.state in LIVE and not each.problem]
        if not live:
            notes.append(f"{entry.path.name} has already ended.")
        for status in live:
            if any(origin.is_relative_to(status.run.output) for origin in origins):
                raise Refusal(
                    f"init_from is copied at launch, so it cannot wait for {item} to end.",
                    f"Write after_run={item} in place of wait_for, and it is copied at the start.",
                )
            if plan.on_slurm and (jobs := observer.jobs_of(status)):
                waits.job_ids.extend(job.id for job in jobs)
            else:
                waits.runs.append(status.run)
    return waits, notes


def behind_parents(plan: Plan) -> Plan:
    """Have each follow-up wait for its parent, and leave out those that never could start."""
    runs, awaited, obstacles, observer = [], [], {}, Observer()
    for each in plan.runs:
        identity = each.new.identity if each.new else each.run.identity()
        if identity.after is None or each.history.attempts:
            runs.append(each)
            continue
        if (parent := parent_of(each.run, identity)) is None:
            raise Refusal(
                f"{each.run.path.name} was to follow {identity.after.path}, which is gone."
            )
        status = status_of(parent, observer)
        if ending := obstacle(status):
            obstacles[parent] = ending
            continue
        is_live = status.state in LIVE
        jobs = observer.jobs_of(status) if is_live and plan.on_slurm else None
        if is_live and not jobs:
            awaited.append(parent)
        runs.append(replace(each, after_jobs=[job.id for job in jobs or []]))
    notes = [
        f"No follow-up is started for {run.path.name}, which {x}." for run, x in obstacles.items()
    ]
    if obstacles and not runs and not plan.live_job_ids:
        raise Refusal(*notes[:5], f"Continue that first: {advice.resume(next(iter(obstacles)))}")
    waits = replace(plan.waits, runs=list(dict.fromkeys([*plan.waits.runs, *awaited])))
    return replace(plan, runs=runs, waits=waits, notes=[*plan.notes, *notes])


def wait(plan: Plan) -> bool:
    """Wait here for what Slurm cannot wait for. False if the plan's runs are cancelled first."""
    processes, runs = plan.waits.processes, plan.waits.runs
    looks = Backoff(1, 1)
    if any(status_now(run).job_ids for run in runs):  # each look asks Slurm
        looks = Backoff(10, 60)
    while processes or runs:
        if all(each.run.is_cancelled(each.history.submission.number) for each in plan.runs):
            return False
        time.sleep(0.2)
        processes = [each for each in processes if process_alive(each)]
        if looks.is_due():
            if not any(each.is_current() for each in plan.runs):
                plan.runs[0].check_current()
            observer = Observer()
            statuses = [status_of(run, observer) for run in runs]
            runs = [each.run for each in statuses if each.state in LIVE and not each.problem]
    return True
