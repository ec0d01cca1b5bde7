"""What `status` advises about runs that will not end by themselves."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from snaplaunch.common.records import read_if_whole
from snaplaunch.common.wording import count
from snaplaunch.config.compose import Recipe
from snaplaunch.config.overrides import value_of
from snaplaunch.runs import advice
from snaplaunch.runs.failures import FailureKind
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Saves
from snaplaunch.runs.spec import JobSpec
from snaplaunch.runs.state import State, Status
from snaplaunch.slurm.leftovers import held_jobs, lasting_strays
from snaplaunch.slurm.observer import Observer

_NO_TRACE = (
    "Its jobs left no log, and Slurm has forgotten them. Unless they were cancelled, the nodes "
    "cannot write to this folder: launch again with an experiments_dir that they share."
)


def next_steps(statuses: Sequence[Status], observer: Observer, *, named: bool) -> Iterator[str]:
    """Yield advice: on leftover jobs always, and on the rest only if the runs were `named`."""
    by_entry: dict[Run, list[Status]] = defaultdict(list)
    for status in statuses:
        by_entry[status.run.sweep if status.sweep_name else status.run].append(status)
    for entry, known in by_entry.items():
        subject = known[0].run if len(known) == 1 else entry
        states = {status.state for status in known if not status.problem}
        name = subject.path.name
        if not_ours := advice.if_not_ours(subject):
            if named and states - {State.FINISHED}:
                yield not_ours
        elif strays := lasting_strays(entry, known, observer):
            left = (
                f"A command that was cut short left {count(len(strays), 'job')} of {name} queued."
            )
            if states & {State.INTERRUPTED, State.QUEUED}:
                yield f"{left} Put that right and go on with: {advice.resume(subject)}"
            else:
                yield f"{left} Clear up with: {advice.command('cancel', subject)}"
        elif held := [job for status in known for job in held_jobs(status, observer)]:
            cause = f"{name} waits for ever, with {count(len(held), 'job')} held."
            yield f"{cause} Release with: {advice.resume(subject)}"
        elif named and (damaged := [status.run for status in known if status.is_damaged]):
            yield f"{damaged[0].path.name} is damaged. {advice.after_damage(damaged[0])}"
        elif named and State.UNKNOWN in states:
            command = advice.command("cancel --force", subject)
            yield f"If you know that it has ended, free it with: {command}"
        elif named and (
            any(map(_can_go_on, known))
            or (len(known) == 1 and states & {State.CANCELLED, State.PRUNED})
        ):
            if any(_has_left_no_trace(status, observer) for status in known):
                yield _NO_TRACE
            for status in list(filter(_starts_over, known))[:1]:
                spec = read_if_whole(status.run.spec_file, JobSpec)
                yield from filter(None, [advice.script_starts_over(spec)])
            yield f"Continue it with: {advice.resume(subject)}{_profile_override(known[0])}"


def _can_go_on(status: Status) -> bool:
    """Whether a resume may help, as it cannot with a fault in the frozen code."""
    if status.failure:
        return not status.failure.needs_new_run
    return status.state == State.INTERRUPTED


def _profile_override(status: Status) -> str:
    """Return ` env=NAME` after a set-up failure: a resume rereads only a profile it names."""
    is_of_set_up = status.failure and status.failure.kind == FailureKind.SETUP
    recipe = read_if_whole(status.run.launch_file, Recipe) if is_of_set_up else None
    name = value_of("env", recipe.overrides) if recipe else None
    return f" {shlex.quote(f'env={name}')}" if isinstance(name, str) else ""


def _has_left_no_trace(status: Status, observer: Observer) -> bool:
    if status.state != State.INTERRUPTED or status.pack or not status.carrier.job_ids:
        return False
    return not status.run.logs() and observer.last_job(status.history.submission) is None


def _starts_over(status: Status) -> bool:
    """Whether it is an unchanged script that has run, and has not finished."""
    if status.last is None or status.state == State.FINISHED:
        return False
    if status.last.saves:
        return status.last.saves == Saves.UNKNOWN
    return status.max_steps is None and not status.step
