"""From a request to a plan: a new run, a new sweep, or a resume."""

from dataclasses import replace

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import Damaged
from snaplaunch.common.wording import some
from snaplaunch.config.masking import is_named_like_a_secret
from snaplaunch.config.tree import under
from snaplaunch.launcher.new_run import plan_new_run
from snaplaunch.launcher.plan import Plan
from snaplaunch.launcher.request import Request
from snaplaunch.launcher.resume import find_latest, plan_resumed_run
from snaplaunch.launcher.sweep import plan_new_sweep, plan_resumed_sweep
from snaplaunch.launcher.waiting import waits_of
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.folder import Run

_SLURM_KEYS = ("sbatch_args", "srun_args", "executor", "use_qos")


def make_plan(request: Request) -> Plan:
    project, resume = request.project, request.launch.resume
    run: Run | None = None
    notes: list[str] = []
    if resume == "latest" and request.recipe:
        run, notes = find_latest(request, request.recipe)
    elif resume:
        run = catalog.find(resume, project.experiments_dir(request.overrides))
        notes = [f"Resuming {run.path.name}."]

    if run and request.launch.overwrite and resume != "latest":
        raise Refusal("resume=RUN continues a run and overwrite=true replaces one. Choose one.")
    if run:
        try:
            plan = (plan_resumed_sweep if run.identity().is_sweep else plan_resumed_run)(
                request, run
            )
        except Damaged as damage:
            raise Refusal(str(damage), advice.after_damage(run)) from damage
    else:
        assert request.recipe
        plan = (plan_new_sweep if request.is_sweep else plan_new_run)(request, request.recipe)
        foreign = project.composer.groups.foreign_config
        if foreign and plan.runs[0].spec.built_in:
            notes.append(f"{foreign} is not used, because its defaults do not list `snaplaunch`.")
        if not plan.on_slurm and any(under(each.key, _SLURM_KEYS) for each in request.overrides):
            plan.warnings.append(
                "without slurm=true this trains here, and Slurm's options do nothing."
            )
    waits, ended = waits_of(plan)
    notes += [*plan.notes, *ended]
    stored = {name for each in plan.runs for name in each.variables}
    if secrets := sorted(filter(is_named_like_a_secret, stored)):
        plan.warnings.append(
            f"the value of {some(secrets)} is stored in the run folder. To keep a secret "
            "out of it, have your program read it from the environment, which ranks inherit."
        )
    mode = 0o700 if secrets else request.source_mode
    return replace(plan, waits=waits, mode=mode, notes=list(dict.fromkeys(notes)))
