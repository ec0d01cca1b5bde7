"""Carry out a plan: confirm it, write its run folders, and hand them to a backend."""

import signal
from collections.abc import Callable, Iterator

from snaplaunch.backends.backend import Backend
from snaplaunch.backends.cluster import Cluster
from snaplaunch.backends.local import Foreground, LocalQueue
from snaplaunch.backends.preview import preview
from snaplaunch.common.detaching import Detachment
from snaplaunch.common.errors import Refusal
from snaplaunch.common.terminal import Terminal, agrees, is_interactive
from snaplaunch.common.wording import count, say, say_warning
from snaplaunch.environments import clones
from snaplaunch.launcher.plan import Plan
from snaplaunch.launcher.waiting import wait
from snaplaunch.launcher.writing import check_replaceable, remove_leftovers, written
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.spec import Clone
from snaplaunch.runs.state import status_of
from snaplaunch.slurm import leftovers
from snaplaunch.slurm.observer import Observer


def backend_for(plan: Plan) -> Backend:
    kind = Cluster if plan.on_slurm else LocalQueue if plan.sweep else Foreground
    return kind(plan)


def carry_out(
    plan: Plan,
    terminal: Terminal,
    choose: Callable[[Plan], Backend] = backend_for,
    *,
    detachment: Detachment | None = None,
) -> int:
    """Launch a plan, and return the exit status. A single local run execs its runner instead."""
    hide, backend = plan.mask.text, choose(plan) if plan.runs else None
    say(*map(hide, dict.fromkeys(plan.notes)))
    for warning in dict.fromkeys(plan.warnings):
        say_warning(hide(warning))
    if plan.launch.print_only:
        say(*preview(plan, backend.commands) if backend else ())
        return 0
    _ask(plan)
    if plan.on_slurm or plan.root.meta.is_dir():
        say(*_clean_up_jobs(plan))
    remove_leftovers(plan)
    if backend is None:
        return 0

    replaces, headline = plan.replaces_a_run, list(plan.headline())
    _freeze_packages(plan)
    with written(plan) as undo:
        plan.tell(*headline)
        if replaces:
            plan.tell(f"The run that was there is now in {plan.trash}.")
        if backend.may_be_refused and not plan.waits.names:
            return backend.start(plan, undo, terminal)
    if detachment:
        say(
            f"It goes on by itself. Stop it with: {advice.command('cancel', plan.root)}",
            f"Watch it with: {advice.command('status --watch', plan.root)}",
        )
        terminal.drain()
        detachment.leave(plan.root.detached_log)
    if plan.waits.names and not wait(plan):
        say("Cancelled while it was waiting.")
        return 128 + signal.SIGTERM
    return backend.start(plan, undo, terminal)


def _freeze_packages(plan: Plan) -> None:
    damaged = {clone.path for clone in plan.damaged_clones}
    for clone in plan.clones:
        is_old = clones.exists(clone)
        is_damaged = clone.path in damaged or (is_old and _needs_repair(clone))
        if is_damaged:
            say(f"The frozen packages are damaged or gone, and are made again from {clone.prefix}.")
        elif not is_old:
            plan.tell(f"Freezing the packages of {clone.prefix}, once for this state of them.")
        try:
            clones.provide(clone, say_warning, anew=is_damaged)
        except Refusal as refusal:
            if not clone.is_optional:
                raise
            problem = str(refusal).partition("\n")[0]
            say_warning(
                f"{problem} The run uses them as they are, and stops if one in use changes."
            )
        clones.note_user(clone, plan.root.path)


def _needs_repair(clone: Clone) -> bool:
    damage = clones.damage(clone, quick=True)
    return damage is not None and damage.is_repairable


def _ask(plan: Plan) -> None:
    """Ask for confirmation on a terminal. Without one, refuse and list every way out at once."""
    if plan.replaces_a_run:
        check_replaceable(plan)
    pending = list(plan.questions())
    if pending and not is_interactive():
        raise Refusal(
            *(line for question in pending for line in (question.problem, question.ways_out))
        )
    for question in pending:
        if not agrees(f"{question.problem}\n{question.prompt}"):
            raise Refusal("Nothing was launched.", question.ways_out)


def _clean_up_jobs(plan: Plan) -> Iterator[str]:
    """Cancel stray jobs of the plan's folder and release its held jobs. Yield what was done."""
    observer = Observer()
    known = [status_of(run, observer) for run in catalog.runs_in(plan.root)]
    if strays := leftovers.stray_jobs(plan.root, known, observer, on_slurm=plan.on_slurm):
        leftovers.cancel(strays)
        yield f"Cancelled {count(len(strays), 'job')} that an earlier command had left behind."
    if plan.held_jobs:
        leftovers.release(plan.held_jobs)
        yield f"Released {count(len(plan.held_jobs), 'held job')}."
