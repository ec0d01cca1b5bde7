"""`wait_for` and `after_run`: start when other processes and runs have ended.

A job that must wait for jobs gets them as its dependencies. For anything else the launcher waits.
"""

import os
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.backoff import Backoff
from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import owner_of, process_alive
from snaplaunch.config.schema import as_list
from snaplaunch.launcher.plan import Plan, Waits
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.follow_ups import obstacle, parent_of
from snaplaunch.runs.state import LIVE, Status, status_of
from snaplaunch.slurm.observer import Observer
from snaplaunch.slurm.watch import watch


def with_waits(plan: Plan) -> Plan:
    """Add what the plan's runs must wait for. Leave out follow-ups that could never start."""
    if not plan.runs:
        return plan
    observer = Observer()
    return _behind_parents(_behind_named(plan, observer), observer)


def _waits_for(status: Status, plan: Plan, observer: Observer) -> Waits:
    """Return how to wait for a live run: by its jobs if Slurm can do that, else by polling it."""
    jobs = observer.jobs_of(status) if plan.on_slurm else None
    return Waits(job_ids=[job.id for job in jobs]) if jobs else Waits(runs=[status.run])


def _behind_named(plan: Plan, observer: Observer) -> Plan:
    """Wait for what `wait_for` names, and note each that has ended already."""
    waits, notes = plan.waits, list(plan.notes)
    for item in map(str, as_list(plan.launch.wait_for)):
        if item.isascii() and item.isdigit():
            if int(item) in (0, os.getpid()):
                raise Refusal(f"wait_for={item} would wait for ever.")
            if process_alive(process := owner_of(int(item))):
                waits += Waits(processes=[process])
            else:
                notes.append(f"There is no process {item} to wait for. For a job, name its run.")
            continue
        entry = catalog.find_original(item, Path(plan.runs[0].config.settings.experiments_dir))
        statuses = (status_of(run, observer) for run in catalog.runs_in(entry))
        if not (live := [status for status in statuses if status.is_live]):
            notes.append(f"{entry.path.name} has already ended.")
        origins = plan.origins
        for status in live:
            if any(origin.is_relative_to(status.run.output) for origin in origins):
                raise Refusal(
                    f"init_from is copied at launch, so it cannot wait for {item} to end.",
                    f"Write after_run={item} in place of wait_for, and it is copied at the start.",
                )
            waits += _waits_for(status, plan, observer)
    return replace(plan, waits=waits, notes=notes)


def _behind_parents(plan: Plan, observer: Observer) -> Plan:
    """Have each follow-up that has not started wait for its `after_run` parent."""
    runs, polled, obstacles = [], list(plan.waits.runs), {}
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
        own = _waits_for(status, plan, observer) if status.state in LIVE else Waits()
        polled += own.runs
        runs.append(replace(planned, after_jobs=own.job_ids))
    notes = [
        f"No follow-up is started for {run.path.name}, which {reason}."
        for run, reason in obstacles.items()
    ]
    if obstacles and not runs and not plan.live_job_ids:
        raise Refusal(*notes[:5], f"Continue that first: {advice.resume(next(iter(obstacles)))}")
    waits = replace(plan.waits, runs=list(dict.fromkeys(polled)))
    return replace(plan, runs=runs, waits=waits, notes=[*plan.notes, *notes])


def wait(plan: Plan) -> bool:
    """Wait for what Slurm cannot wait for. Return False if the plan's runs are cancelled first."""
    checks = Backoff(0.2, 1)  # of our own folders, which may be on a shared file system
    for poll in watch(plan.waits.runs):
        if not checks.is_due():
            continue
        if all(
            planned.run.is_cancelled(planned.history.submission.number) for planned in plan.runs
        ):
            return False
        if not any(planned.is_current() for planned in plan.runs):
            plan.runs[0].check_current()
        if poll.all_ended and not any(map(process_alive, plan.waits.processes)):
            break
    return True
