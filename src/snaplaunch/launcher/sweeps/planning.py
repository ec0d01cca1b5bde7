"""Plan a sweep: a new one, or the unfinished and new trials of one that exists."""

import dataclasses
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.records import Damaged, Unreadable, read_record
from snaplaunch.common.terminal import with_progress
from snaplaunch.common.wording import some, tally
from snaplaunch.config import monitor
from snaplaunch.config.compose import Composition
from snaplaunch.config.flags import is_function, merged_words
from snaplaunch.config.overrides import ARGUMENTS, Override, value_of
from snaplaunch.config.schema import LAUNCH_KEYS, Settings, Sweep, as_list
from snaplaunch.config.stored import merged_app_words, not_retyped
from snaplaunch.config.sweeps import Axis, Point, Series, points, trial_name
from snaplaunch.config.tree import lookup, under
from snaplaunch.launcher.new_run import RunPlanner, check_folder
from snaplaunch.launcher.plan import Plan, PlannedRun, SweepRecipe
from snaplaunch.launcher.request import Request
from snaplaunch.launcher.resume import Resumption, checkout_note
from snaplaunch.launcher.reuse.code_from import warn_about_rerun
from snaplaunch.launcher.slurm_requests import SlurmRequests
from snaplaunch.launcher.sweeps import search
from snaplaunch.launcher.sweeps.pruning import pruning_notes, warn_about_pruning, with_pruning
from snaplaunch.launcher.sweeps.trials import (
    TrialPlanner,
    axes_of,
    check_agreement,
    check_may_differ,
    compose,
    naming_trial,
)
from snaplaunch.runs import advice
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Identity
from snaplaunch.runs.old_formats import FrozenCode
from snaplaunch.runs.state import LIVE, State, Status, status_of
from snaplaunch.slurm.leftovers import held_jobs
from snaplaunch.slurm.observer import Observer

_MOST_JOBS = 50_000


def plan_new_sweep(request: Request, composition: Composition, warn: Warn) -> Plan:
    composer, base = request.composer, composition.recipe
    names = composition.values("experiment_name", "project_release_dir")
    root, name = Run(Path(names["project_release_dir"])), str(names["experiment_name"])
    check_folder(root.path, name)
    sweep = SweepRecipe(
        base, [axis.line for axis in request.axes], request.series, request.launch.sweep
    )
    is_search = sweep.sweep.is_search
    named = search.samples(sweep, request.axes) if is_search else _named_points(sweep, request.axes)

    def settings_at(name: str, point: Point) -> Settings:
        return monitor.decided_config(compose(root, name, 0, point, sweep, composer)).settings

    settings = search.first_accepted(list(named.items())[: None if is_search else 1], settings_at)
    source, release = request.source(settings, warn)
    lineage, requests = request.lineage, _requests(request, root, sweep, warn)
    identity = lineage.recorded(
        Identity(root.path.name, name, time.time(), is_sweep=True), root.path
    )
    trials = TrialPlanner(root, sweep, RunPlanner(source, requests, lineage, warn))
    runs = search.plan_trials(trials, request.axes, []) if is_search else _plan_new(trials, named)
    notes = [*pruning_notes(runs), *(search.notes(sweep.sweep, runs[0]) if is_search else [])]
    warn_about_pruning(runs, warn)
    warn_about_rerun(lineage, request.overrides, runs[0].spec, warn)
    is_repeated = not is_search and len({_command_of(planned) for planned in runs}) < len(runs)
    if is_repeated and not runs[0].spec.built_in and not lineage.after:
        warn(
            "some trials run the very same command. Unless the script reads its config, "
            "sweep its own flags, as in: -m -- --lr 0.1,0.01"
        )
    if sweep.sweep.trials and len(runs) < sweep.sweep.trials:
        notes.append(f"There are only {len(runs)} distinct points to draw.")
    return Plan(root, request.launch, runs, release, sweep, identity, notes=notes)


def _requests(request: Request, root: Run, sweep: SweepRecipe, warn: Warn) -> SlurmRequests:
    """Slurm never gets a packed trial's own request, so the site need not accept it."""
    return SlurmRequests(root.path, request.launch.print_only, warn, not sweep.sweep.has_slots)


def _command_of(planned: PlannedRun) -> str:
    """Return a trial's spec as text to compare, without its folder and Hydra's job numbers."""
    words = [
        word
        for word in planned.spec.arguments
        if not word.startswith(("hydra.job.", "hydra.run.dir"))
    ]
    return repr(replace(planned.spec, arguments=words, folder=None))


def plan_resumed_sweep(request: Request, root: Run, warn: Warn) -> Plan:
    """Plan a sweep's resume. Typed axes or a series limit it to the trials that they name."""
    stored = read_record(root.launch_file, SweepRecipe)
    sweep = _updated(stored, request, root.frozen_code)
    if stored.sweep.is_search and not sweep.sweep.is_search:
        raise Refusal("A sweep with sweep.sampler=tpe keeps it. For another, launch a new sweep.")
    words = value_of(ARGUMENTS, request.overrides) or []
    if stored.sweep.trials and any(is_function(word.rpartition("=")[2]) for word in words):
        raise Refusal(
            "What follows -- has values to draw, but no number of trials.",
            f"To go on in that space, add sweep.trials={stored.sweep.trials}, or a higher number.",
        )
    existing = {trial.path.name: trial for trial in root.trial_runs()}
    named: dict[str, Point] = {}
    is_search = sweep.sweep.is_search
    if not is_search and (request.is_sweep or request.launch.sweep.only):
        named = _named_points(sweep, axes_of(root, sweep))
        existing = {name: trial for name, trial in existing.items() if name in named}

    observer, requests = Observer(), _requests(request, root, sweep, warn)
    wanted = sweep.sweep.trials or 0
    if is_search and wanted != stored.sweep.trials and wanted < len(existing):
        raise Refusal(
            f"The search has {len(existing)} trials, and sweep.trials cannot take any away.",
            f"Leave it out. To stop a search that still runs: {advice.command('cancel', root)}",
        )
    undrawn: list[Status] = []
    runs, notes, live_jobs, held = [], checkout_note(root), [], []
    left_alone: Counter[str] = Counter()
    is_rule_typed = any(override.key.startswith("sweep.prune") for override in request.overrides)
    for name, trial in with_progress(existing.items(), "Planning"):
        status = status_of(trial, observer)
        if status.state in LIVE:
            live_jobs += [job.id for job in observer.jobs_of(status) or []]
            held += held_jobs(status, observer)
        if not status.identity.has_config:
            if status.state in LIVE and sweep.base != stored.base:
                raise Refusal(
                    "Trials that are still to be drawn would get these changes in today's slots.",
                    f"Stop the sweep first: {advice.command('cancel', root)}",
                )
            if status.state in LIVE or status.identity.refusal:
                left_alone["refused" if status.identity.refusal else status.state] += 1
            else:
                undrawn.append(status)
            continue
        with naming_trial(name):
            try:
                resumption = Resumption(status, request.overrides, request.project.composer, warn)
            except Unreadable as error:
                way_on = advice.after_damage(trial) if isinstance(error, Damaged) else ""
                warn(f"trial {name} is skipped. {error} {way_on}")
                continue
            if resumption.is_wanted and not (status.state == State.PRUNED and sweep.sweep.prune):
                planned = resumption.plan(requests)
                runs.append(with_pruning(planned, sweep.sweep) if is_rule_typed else planned)
            else:
                left_alone[status.state] += 1
        notes += resumption.notes

    if is_search and (undrawn or len(existing) < (sweep.sweep.trials or 0)):
        trials = TrialPlanner.of(root, sweep, requests, warn)
        runs += search.plan_trials(trials, axes_of(root, sweep), undrawn)
        notes += search.notes(sweep.sweep, runs[-1]) if runs else []
    elif new := {name: point for name, point in named.items() if name not in existing}:
        runs += _plan_new(TrialPlanner.of(root, sweep, requests, warn), new)
    if len({planned.spec.slurm is None for planned in runs}) > 1:
        raise Refusal(
            "Some of these trials last ran on Slurm, and some here.",
            "Add slurm=true or slurm=false.",
        )
    if left_alone:
        notes.append(f"Trials left as they are: {tally(left_alone.items())}.")
    live_jobs, held = list(dict.fromkeys(live_jobs)), list(dict.fromkeys(held))
    return Plan(
        root, request.launch, runs, sweep=sweep, live_job_ids=live_jobs, held_jobs=held, notes=notes
    )


def _updated(stored: SweepRecipe, request: Request, code: FrozenCode) -> SweepRecipe:
    """Apply the typed overrides to the stored recipe. Each existing trial checks them itself."""
    typed = {
        field.name: getattr(request.launch.sweep, field.name)
        for field in dataclasses.fields(Sweep)
        if field.name == "only"
        or any(override.key == f"sweep.{field.name}" for override in request.overrides)
    }
    if request.axes and "trials" not in typed:
        typed["trials"] = request.launch.sweep.trials
    ours = ("experiments_dir", "env.project_path", "config_file", *LAUNCH_KEYS)
    new_overrides = [override for override in request.overrides if not under(override.key, ours)]
    if words := value_of(ARGUMENTS, new_overrides):
        before, is_app = (
            value_of(ARGUMENTS, stored.base.overrides) or [],
            stored.base.raw.get("hydra_app"),
        )
        words = merged_app_words(before, words, ()) if is_app else merged_words(before, words)
        new_overrides = [override for override in new_overrides if override.key != ARGUMENTS]
        new_overrides.append(Override(ARGUMENTS, words))
    kept = not_retyped(stored.base.overrides, new_overrides)
    kept += [
        Override(key, value)
        for key, value in code.old_defaults.items()
        if lookup(stored.base.raw, key) == value and value_of(key, [*kept, *new_overrides]) is None
    ]
    return SweepRecipe(
        replace(stored.base, overrides=[*kept, *new_overrides]),
        [axis.line for axis in request.axes] or stored.axes,
        _updated_series(stored.series, request.series),
        replace(stored.sweep, **typed),
    )


def _updated_series(old: Series, new: Series) -> Series:
    if not new.experiments:
        return old
    edited = [
        name for name, was in old.experiments.items() if new.experiments.get(name, was) != was
    ]
    if edited or new.common != old.common:
        raise Refusal(
            f"A series keeps its settings, but {some(edited or ['common_args'])} has changed.",
            "Give a changed experiment a new name, or launch a new sweep under another exp_suffix.",
        )
    return new


def _named_points(sweep: SweepRecipe, axes: Sequence[Axis]) -> dict[str, Point]:
    experiments = sweep.series.names(as_list(sweep.sweep.only))
    varying = [axis.config_key for axis in axes]
    own = [override.key for name in experiments for override in sweep.series.experiments[name]]
    check_may_differ([*varying, *own])
    return {trial_name(point.values): point for point in points(axes, experiments, sweep.sweep)}


def _plan_new(trials: TrialPlanner, named: dict[str, Point]) -> list[PlannedRun]:
    runs, jobs, sweep = [], 0, trials.sweep.sweep
    first_number = len(trials.root.trial_runs()) if trials.exists else 0
    for number, (name, point) in enumerate(with_progress(named.items(), "Planning"), first_number):
        with naming_trial(point):
            runs.append(planned := trials.plan(name, number, point))
        jobs += planned.spec.slurm.links if planned.spec.slurm else 0
        if jobs > _MOST_JOBS * (sweep.per_job or 1):
            raise Refusal(
                f"This sweep has over {_MOST_JOBS:,} jobs, which is the limit.",
                "Narrow it, or use job_sequence_length=auto, which queues two links at a time.",
            )
    runs = [with_pruning(planned, sweep) for planned in runs]
    if sweep.prune:  # in grid order each trial may beat the last, and none be pruned
        random.Random(sweep.seed).shuffle(runs)
    check_agreement(runs)
    return runs
