"""The two halves of a launch: from a request to a plan, and carrying the plan out."""

import signal
from collections.abc import Iterator
from dataclasses import replace

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import Damaged
from snaplaunch.common.terminal import Terminal, agrees, is_interactive
from snaplaunch.common.wording import count, say, some
from snaplaunch.config.masking import is_named_like_a_secret
from snaplaunch.config.overrides import value_of
from snaplaunch.config.tree import under
from snaplaunch.launcher import shared_places
from snaplaunch.launcher.application import Application
from snaplaunch.launcher.executors.cluster import Cluster
from snaplaunch.launcher.executors.local import Foreground, LocalQueue
from snaplaunch.launcher.interpreters import clones_to_mend
from snaplaunch.launcher.new_run import plan_new_run
from snaplaunch.launcher.plan import Plan
from snaplaunch.launcher.preview import preview
from snaplaunch.launcher.request import Request, unused_note
from snaplaunch.launcher.resume import find_latest, plan_resumed_run
from snaplaunch.launcher.sweep import plan_new_sweep, plan_resumed_sweep
from snaplaunch.launcher.waiting import behind_parents, wait, waits_of
from snaplaunch.launcher.writing import check_replaceable, remove_leftovers, written
from snaplaunch.release import clones
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import Clone
from snaplaunch.runs.state import status_of
from snaplaunch.slurm import unsettled
from snaplaunch.slurm.observer import Observer

_SLURM_KEYS = ("sbatch_args", "srun_args", "executor", "use_qos")


def make_plan(request: Request) -> Plan:
    """Compose and check everything. This writes nothing."""
    resume = request.launch.resume
    run: Run | None = None
    notes: list[str] = []
    if resume == "latest" and request.composition:
        run, notes = find_latest(request, request.composition)
    elif resume:
        run = catalog.find(resume, request.project.experiments_dir(request.overrides))
        notes = [f"Resuming {run.path.name}."]
    try:
        plan = _plan_resume(request, run) if run else _plan_new(request)
    finally:
        Application.end_all()
    plan = replace(plan, notes=[*notes, *plan.notes], mode=request.source_mode)
    plan.warnings.extend(request.warnings)
    if plan.runs and plan.launch.wait_for:
        waits, ended = waits_of(plan)
        plan = replace(plan, waits=waits, notes=[*plan.notes, *ended])
    plan = behind_parents(plan)
    if not plan.runs:
        return plan

    shared_places.check(plan)
    now = request.project.composer.context.time
    older = [each.spec for each in plan.runs if each.spec.clone and each.spec.clone.time < now]
    plan = replace(plan, damaged_clones=clones_to_mend(older)) if older else plan
    if any(each.spec.container and not each.has_new_runner for each in plan.runs):
        raise Refusal(f"The version of snaplaunch in {plan.root.path.name} lacks env.container.")
    stored = {name for each in plan.runs for name in each.variables}
    if secrets := sorted(filter(is_named_like_a_secret, stored)):
        warning = (
            f"the value of {some(secrets)} is stored in the run folder. To keep a secret out of "
            "it, have your program read it from the environment, which ranks inherit."
        )
        plan = replace(plan, mode=0o700, warnings=[*plan.warnings, warning])
    executor = Cluster if plan.on_slurm else LocalQueue if plan.sweep else Foreground
    return replace(plan, executor=executor(plan))


def _plan_resume(request: Request, run: Run) -> Plan:
    if request.launch.overwrite and request.launch.resume != "latest":
        raise Refusal("resume=RUN continues a run and overwrite=true replaces one. Choose one.")
    try:
        return (plan_resumed_sweep if run.identity().is_sweep else plan_resumed_run)(request, run)
    except Damaged as damage:
        raise Refusal(str(damage), advice.after_damage(run)) from damage


def _plan_new(request: Request) -> Plan:
    assert request.composition
    plan = (plan_new_sweep if request.is_sweep else plan_new_run)(request, request.composition)
    foreign = request.composer.groups(request.composition.recipe.overrides).foreign_config
    if foreign and plan.runs[0].spec.built_in:
        plan.notes.append(unused_note(foreign))
    is_typed = value_of("overwrite", request.overrides) is not None
    if plan.launch.overwrite and not is_typed and plan.replaces_a_run:
        plan.warnings.append("a config file has overwrite: true, so the existing run is replaced.")
    if not plan.on_slurm and any(under(each.key, _SLURM_KEYS) for each in request.overrides):
        plan.warnings.append("without slurm=true this trains here, and Slurm's options do nothing.")
    return plan


def carry_out(plan: Plan, terminal: Terminal) -> int:
    """Give the exit status. For one local run, this process becomes its runner instead."""
    hide, executor = plan.mask.text, plan.executor
    say(*map(hide, dict.fromkeys(plan.notes)))
    say(*(f"warning: {hide(each)}" for each in dict.fromkeys(plan.warnings)), to_stderr=True)
    if plan.launch.print_only:
        say(*preview(plan) if executor else ())
        return 0
    _ask(plan)
    if plan.on_slurm or plan.root.meta.is_dir():
        say(*_settle_jobs(plan))
    remove_leftovers(plan)
    if executor is None:
        return 0

    replaces, headline = plan.replaces_a_run, list(plan.headline())
    _freeze_packages(plan)
    with written(plan) as undo:
        plan.tell(*headline)
        if replaces:
            plan.tell(f"The run that was there is now in {plan.trash}.")
        if executor.may_be_refused and not plan.waits.names:
            return executor.start(plan, undo, terminal)
    if plan.waits.names and not wait(plan):
        say("Cancelled while it was waiting.")
        return 128 + signal.SIGTERM
    return executor.start(plan, undo, terminal)


def _freeze_packages(plan: Plan) -> None:
    damaged = {each.path for each in plan.damaged_clones}
    for clone in plan.clones:
        is_old = clones.exists(clone)
        is_damaged = clone.path in damaged or (is_old and _is_damaged(clone))
        if is_damaged:
            say(f"The frozen packages are damaged or gone, and are made again from {clone.prefix}.")
        elif not is_old:
            plan.tell(f"Freezing the packages of {clone.prefix}, once for this state of them.")
        try:
            clones.provide(clone, _warn, anew=is_damaged)
        except Refusal as refusal:
            if not clone.is_optional:
                raise
            problem = str(refusal).partition("\n")[0]
            _warn(f"{problem} The run uses them as they are, and stops if one in use changes.")
        clones.note_user(clone, plan.root.path)


def _is_damaged(clone: Clone) -> bool:
    return not clones.seems_whole(clone) and clones.can_be_made(clone)


def _warn(text: str) -> None:
    say(f"warning: {text}", to_stderr=True)


def _ask(plan: Plan) -> None:
    """Ask on a terminal. Elsewhere refuse, naming every way out at once."""
    if plan.replaces_a_run:
        check_replaceable(plan)
    pending = list(plan.questions())
    if pending and not is_interactive():
        raise Refusal(*(line for each in pending for line in (each.problem, each.ways_out)))
    for question in pending:
        if not agrees(f"{question.problem}\n{question.prompt}"):
            raise Refusal("Nothing was launched.", question.ways_out)


def _settle_jobs(plan: Plan) -> Iterator[str]:
    """Cancel the strays of the plan's folder and release its held jobs. Yield what was done."""
    observer = Observer()
    known = [status_of(run, observer) for run in catalog.runs_in(plan.root)]
    if strays := unsettled.stray_jobs(plan.root, known, observer, on_slurm=plan.on_slurm):
        unsettled.cancel(strays)
        yield f"Cancelled {count(len(strays), 'job')} that an earlier command had left behind."
    if plan.held_jobs:
        unsettled.release(plan.held_jobs)
        yield f"Released {count(len(plan.held_jobs), 'held job')}."
