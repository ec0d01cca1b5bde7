"""From a request to a plan: a new run, a new sweep, or a resume."""

import os
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, nearest
from snaplaunch.common.records import Damaged, read_if_whole
from snaplaunch.common.wording import some
from snaplaunch.config.compose import Recipe
from snaplaunch.config.masking import is_named_like_a_secret
from snaplaunch.config.tree import under
from snaplaunch.launcher import checks
from snaplaunch.launcher.contents import contents_of, warnings_about
from snaplaunch.launcher.interpreter import Interpreter
from snaplaunch.launcher.new_run import RunPlanner
from snaplaunch.launcher.plan import Plan
from snaplaunch.launcher.request import Request
from snaplaunch.launcher.resume import Resumption, checkout_note
from snaplaunch.launcher.scripts import Places
from snaplaunch.launcher.specs import Specs
from snaplaunch.launcher.sweep import plan_new_sweep, plan_resumed_sweep
from snaplaunch.launcher.waiting import waits_of
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Identity
from snaplaunch.runs.state import State, status_of
from snaplaunch.slurm.observer import Observer
from snaplaunch.slurm.unsettled import held_jobs

_SLURM_KEYS = ("sbatch_args", "srun_args", "executor", "use_qos")


def make_plan(request: Request) -> Plan:
    project, resume = request.project, request.launch.resume
    run: Run | None = None
    notes: list[str] = []
    if resume == "latest" and request.recipe:
        run, notes = _latest(request, request.recipe)
    elif resume:
        run = catalog.find(resume, project.experiments_dir(request.overrides))
        notes = [f"Resuming {run.path.name}."]

    if run and request.launch.overwrite and resume != "latest":
        raise Refusal("resume=RUN continues a run and overwrite=true replaces one. Choose one.")
    if run:
        try:
            plan = (plan_resumed_sweep if run.identity().is_sweep else _resume)(request, run)
        except Damaged as damage:
            raise Refusal(str(damage), advice.after_damage(run)) from damage
    else:
        assert request.recipe
        plan = (plan_new_sweep if request.is_sweep else _new_run)(request, request.recipe)
        foreign = project.composer.groups.foreign_config
        if foreign and plan.runs[0].spec.built_in:
            notes.append(f"{foreign} is not used, because its defaults do not list `snaplaunch`.")
        if not plan.on_slurm and any(under(each.key, _SLURM_KEYS) for each in request.overrides):
            notes.append(
                "warning: without slurm=true this trains here, and Slurm's options do nothing."
            )
    waits, ended = waits_of(plan)
    notes += [*plan.notes, *ended]
    stored = {name for each in plan.runs for name in each.variables}
    if secrets := sorted(filter(is_named_like_a_secret, stored)):
        notes.append(
            f"warning: the value of {some(secrets)} is stored in the run folder. To keep a secret "
            "out of it, have your program read it from the environment, which ranks inherit."
        )
    mode = 0o700 if secrets else request.source_mode
    return replace(plan, waits=waits, mode=mode, notes=list(dict.fromkeys(notes)))


def _latest(request: Request, recipe: Recipe) -> tuple[Run | None, list[str]]:
    keys = ("experiment_name", "experiments_dir", "project_release_dir")
    name, experiments_dir, folder = map(
        str, request.project.composer.values(recipe, *keys).values()
    )
    planned = Run(Path(folder))
    candidates = {*catalog.entries(Path(experiments_dir)), planned}
    known = {
        run: _identity(run, name if run == planned else None)
        for run in candidates
        if run.meta.is_dir()
    }
    matches = [
        run
        for run, identity in sorted(known.items(), key=lambda item: -item[1].created)
        if identity.experiment_name == name and (identity.is_sweep or not request.is_sweep)
    ]
    if not matches:
        near = nearest(name, (identity.experiment_name for identity in known.values()), cutoff=0.4)
        others = f" The nearest names are {', '.join(near)}." if near else ""
        return None, [f"There is no run of {name} in {experiments_dir}, so one is started.{others}"]
    older = [run.path.name for run in matches[1:]]
    others = f" Older runs of this experiment: {some(older)}." if older else ""
    return Run(matches[0].path.resolve()), [f"Resuming {matches[0].path.name}.{others}"]


def _identity(run: Run, experiment_name: str | None) -> Identity:
    """A damaged run is known by its folder's name, so that `latest` does not pass it over."""
    name = run.path.name
    return read_if_whole(run.identity_file, Identity) or Identity(
        name,
        experiment_name or name.rpartition("-")[0],
        created=run.code.lstat().st_mtime if os.path.lexists(run.code) else 0,
        is_sweep=run.trials.is_dir(),
    )


def _new_run(request: Request, recipe: Recipe) -> Plan:
    config, cwd = request.project.composer.config(recipe), request.project.cwd
    settings = config.settings
    root = Run(Path(settings.project_release_dir))
    checks.check_folder(root.path, settings.experiment_name)
    release = contents_of(settings, Interpreter.of(settings, cwd).packages)
    places = Places.of(cwd, release)
    planner = RunPlanner(places, Specs(root.path, request.launch.print_only))
    planned = planner.plan(recipe, config)
    notes = [f"warning: {each}" for each in (*warnings_about(release), *planner.warnings)]
    return Plan(root, request.launch, [planned], release, notes=notes)


def _resume(request: Request, run: Run) -> Plan:
    name = run.path.name
    if request.is_sweep:
        raise Refusal(f"{name} is a single run, so it cannot be resumed as a sweep.")
    observer = Observer()
    status = status_of(run, observer)
    resumption = Resumption(status, request.overrides, request.project.composer)
    if resumption.is_wanted:
        planned = resumption.plan(Specs(run.path, request.launch.print_only))
        return Plan(run, request.launch, [planned], notes=[*resumption.notes, *checkout_note(run)])

    unapplied = f"Not applied: {some(resumption.changed)}." if resumption.changed else ""
    if status.state == State.FINISHED:
        at = f", at step {status.step}" if status.step else ""
        hint = "To train on, raise training.max_steps." if resumption.can_extend else ""
        note = " ".join(filter(None, [f"Already finished{at}.", unapplied, hint]))
        return Plan(run, request.launch, [], notes=[note])
    where = f"{name} is {status.whereabouts}, so nothing was started."
    if status.state == State.UNKNOWN:
        way_out = f"If you know that it has ended: {advice.command('cancel --force', run)}"
        raise Refusal(where, way_out)
    if unapplied or not status.history.submission.on_slurm:
        raise Refusal(where, unapplied, f"To stop it first: {advice.command('cancel', run)}")
    held = held_jobs(status, observer)
    return Plan(run, request.launch, [], held_jobs=held, notes=[] if held else [where])
