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
    """Return what `wait_for` names that is still live, and a note for each that has ended."""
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
        live = [status for status in statuses if status.state in LIVE and not status.problem]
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
    for planned in plan.runs:
        identity = planned.new.identity if planned.new else planned.run.identity()
        if identity.after is None or planned.history.attempts:
            runs.append(planned)
            continue
        if (parent := parent_of(planned.run, identity)) is None:
            raise Refusal(
                f"{planned.run.path.name} was to follow {identity.after.path}, which is gone."
            )
        status = status_of(parent, observer)
        if ending := obstacle(status):
            obstacles[parent] = ending
            continue
        is_live = status.state in LIVE
        jobs = observer.jobs_of(status) if is_live and plan.on_slurm else None
        if is_live and not jobs:
            awaited.append(parent)
        runs.append(replace(planned, after_jobs=[job.id for job in jobs or []]))
    notes = [
        f"No follow-up is started for {run.path.name}, which {reason}."
        for run, reason in obstacles.items()
    ]
    if obstacles and not runs and not plan.live_job_ids:
        raise Refusal(*notes[:5], f"Continue that first: {advice.resume(next(iter(obstacles)))}")
    waits = replace(plan.waits, runs=list(dict.fromkeys([*plan.waits.runs, *awaited])))
    return replace(plan, runs=runs, waits=waits, notes=[*plan.notes, *notes])


def wait(plan: Plan) -> bool:
    """Wait for what Slurm cannot wait for. Return False if the plan's runs are cancelled first."""
    processes, runs = plan.waits.processes, plan.waits.runs
    polls = Backoff(1, 1)
    if any(status_now(run).job_ids for run in runs):  # each poll queries Slurm
        polls = Backoff(10, 60)
    while processes or runs:
        if all(
            planned.run.is_cancelled(planned.history.submission.number) for planned in plan.runs
        ):
            return False
        time.sleep(0.2)
        processes = [process for process in processes if process_alive(process)]
        if polls.is_due():
            if not any(planned.is_current() for planned in plan.runs):
                plan.runs[0].check_current()
            observer = Observer()
            statuses = [status_of(run, observer) for run in runs]
            runs = [
                status.run for status in statuses if status.state in LIVE and not status.problem
            ]
    return True
