"""Turn a request into a plan."""

from dataclasses import replace

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.records import Damaged
from snaplaunch.common.wording import some
from snaplaunch.config.masking import is_named_like_a_secret
from snaplaunch.config.overrides import value_of
from snaplaunch.config.tree import under
from snaplaunch.launcher import shared_places
from snaplaunch.launcher.new_run import plan_new_run
from snaplaunch.launcher.plan import Plan
from snaplaunch.launcher.programs.hydra_app import Application
from snaplaunch.launcher.programs.script import notes_on_script
from snaplaunch.launcher.request import Request, unused_note
from snaplaunch.launcher.resume import find_latest, plan_resumed_run
from snaplaunch.launcher.sources.interpreters import clones_to_repair
from snaplaunch.launcher.sweeps.packing import with_packs
from snaplaunch.launcher.sweeps.planning import plan_new_sweep, plan_resumed_sweep
from snaplaunch.launcher.waiting import with_waits
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.folder import Run

_SLURM_KEYS = ("sbatch_args", "srun_args", "executor", "use_qos")


def make_plan(request: Request) -> Plan:
    """Compose and check everything. This writes nothing."""
    warnings: list[str] = []
    warn = warnings.append
    resume = request.launch.resume
    run: Run | None = None
    notes: list[str] = []
    if resume == "latest" and request.composition:
        run, notes = find_latest(request, request.composition)
    elif resume:
        run = catalog.find(resume, request.project.experiments_dir(request.overrides))
        notes = [f"Resuming {run.path.name}."]
    try:
        plan = _plan_resume(request, run, warn) if run else _plan_new(request, warn)
    finally:
        Application.end_all()
    plan = replace(plan, notes=[*notes, *plan.notes, *request.notes], mode=request.source_mode)
    warnings += request.warnings
    plan = with_waits(plan)
    if plan.runs:
        plan = with_packs(_checked(plan, request, warn), warn)
    return replace(plan, warnings=warnings)


def _checked(plan: Plan, request: Request, warn: Warn) -> Plan:
    """Check the runs together, note their damaged clones, and keep stored secrets private."""
    shared_places.check(plan)
    now = request.project.composer.context.time
    older = [
        planned.spec
        for planned in plan.runs
        if planned.spec.clone and planned.spec.clone.time < now
    ]
    plan = replace(plan, damaged_clones=clones_to_repair(older)) if older else plan
    stored = {name for planned in plan.runs for name in planned.variables}
    if secrets := sorted(filter(is_named_like_a_secret, stored)):
        warn(
            f"the value of {some(secrets)} is stored in the run folder. To keep a secret out of "
            "it, have your program read it from the environment, which ranks inherit."
        )
    is_private = secrets or any(planned.spec.notify_command for planned in plan.runs)
    return replace(plan, mode=0o700) if is_private else plan


def _plan_resume(request: Request, run: Run, warn: Warn) -> Plan:
    advice.check_is_here(run)
    if request.launch.overwrite and request.launch.resume != "latest":
        raise Refusal("resume=RUN continues a run and overwrite=true replaces one. Choose one.")
    try:
        planner = plan_resumed_sweep if run.identity().is_sweep else plan_resumed_run
        return planner(request, run, warn)
    except Damaged as damage:
        raise Refusal(str(damage), advice.after_damage(run)) from damage


def _plan_new(request: Request, warn: Warn) -> Plan:
    assert request.composition
    plan = (plan_new_sweep if request.is_sweep else plan_new_run)(
        request, request.composition, warn
    )
    notes = list(plan.notes)
    for planned in plan.runs:
        has_init_from = planned.config.settings.init_from is not None
        notes += planned.new.notes if planned.new else []
        notes += notes_on_script(planned.spec, has_init_from and not request.lineage.forked)
    foreign = request.composer.groups(request.composition.recipe.overrides).foreign_config
    if foreign and plan.runs[0].spec.built_in:
        notes.append(unused_note(foreign))
    is_typed = value_of("overwrite", request.overrides) is not None
    if plan.launch.overwrite and not is_typed and plan.replaces_a_run:
        warn("a config file has overwrite: true, so the existing run is replaced.")
    if not plan.on_slurm and any(
        under(override.key, _SLURM_KEYS) for override in request.overrides
    ):
        warn("without slurm=true this trains here, and Slurm's options do nothing.")
    return replace(plan, notes=notes)
