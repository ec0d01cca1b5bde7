"""Plan a sweep: a new one, or the unfinished and new trials of one that exists."""

import dataclasses
import math
import random
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.records import Damaged, Unreadable, read_record
from snaplaunch.common.terminal import with_progress
from snaplaunch.common.wording import some
from snaplaunch.config import monitor
from snaplaunch.config.compose import Composer, Composition
from snaplaunch.config.flags import merged_words
from snaplaunch.config.overrides import APP, ARGUMENTS, SEARCH_KEYS, Override, value_of
from snaplaunch.config.resolve import literal
from snaplaunch.config.schema import LAUNCH_KEYS, Settings, Sweep, as_list
from snaplaunch.config.stored import merged_app_words, not_retyped
from snaplaunch.config.sweeps import Axis, Point, Series, points, read_axis, settings_of, trial_name
from snaplaunch.config.tree import lookup, under
from snaplaunch.launcher.new_run import RunPlanner, check_folder
from snaplaunch.launcher.plan import Plan, PlannedRun, SweepRecipe
from snaplaunch.launcher.request import Request
from snaplaunch.launcher.resume import Resumption, checkout_note
from snaplaunch.launcher.reuse.code_from import warn_about_rerun
from snaplaunch.launcher.reuse.inheritance import SHARED
from snaplaunch.launcher.reuse.lineage import Lineage
from snaplaunch.launcher.slurm_requests import SlurmRequests
from snaplaunch.launcher.sources.code import FrozenRelease
from snaplaunch.launcher.sources.contents import RELEASE_KEYS, link_changes
from snaplaunch.release.manifest import read_release
from snaplaunch.runs import advice
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Identity
from snaplaunch.runs.metrics.metric_names import Mode, mode_of
from snaplaunch.runs.old_formats import FrozenCode
from snaplaunch.runs.pruning import RIVALS_NEEDED
from snaplaunch.runs.spec import Pruning
from snaplaunch.runs.state import LIVE, State, status_of
from snaplaunch.slurm.leftovers import held_jobs
from snaplaunch.slurm.observer import Observer

_MOST_JOBS = 50_000
_PRUNE_AT = {
    "halving": (1 / 9, 1 / 3),
    "median": tuple(n / 10 for n in range(1, 8)),
}  # of max_steps
_SHARED = (*LAUNCH_KEYS, *SEARCH_KEYS, *SHARED, "experiments_dir", "project_release_dir")


def plan_new_sweep(request: Request, composition: Composition, warn: Warn) -> Plan:
    composer, base = request.composer, composition.recipe
    names = composition.values("experiment_name", "project_release_dir")
    root, name = Run(Path(names["project_release_dir"])), str(names["experiment_name"])
    check_folder(root.path, name)
    sweep = SweepRecipe(
        base, [axis.line for axis in request.axes], request.series, request.launch.sweep
    )
    named = _named_points(sweep, request.axes)

    first_name, first = next(iter(named.items()))
    with _naming_trial(first):
        composed = _compose(root, first_name, 0, first, sweep, composer)
        settings = monitor.decided_config(composed).settings
    source, release = request.source(settings, warn)
    requests, lineage = SlurmRequests(root.path, request.launch.print_only, warn), request.lineage
    identity = lineage.recorded(
        Identity(root.path.name, name, time.time(), is_sweep=True), root.path
    )
    runs = _plan_new(root, named, sweep, RunPlanner(source, requests, lineage, warn))
    notes = _pruning_notes(runs)
    _warn_about_pruning(runs, warn)
    warn_about_rerun(lineage, request.overrides, runs[0].spec, warn)
    commands = {_command_of(planned) for planned in runs}
    if not runs[0].spec.built_in and len(commands) < len(runs) and not lineage.after:
        warn(
            "some trials run the very same command. Unless the script reads its config, "
            "sweep its own flags, as in: -m -- --lr 0.1,0.01"
        )
    if sweep.sweep.trials and len(runs) < sweep.sweep.trials:
        notes.append(f"There are only {len(runs)} distinct points to draw.")
    return Plan(root, request.launch, runs, release, sweep, identity, notes=notes)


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
    sweep = _updated(read_record(root.launch_file, SweepRecipe), request, root.frozen_code)
    source = FrozenRelease.of(root, sweep.base)
    existing = {trial.path.name: trial for trial in root.trial_runs()}
    named: dict[str, Point] = {}
    if request.is_sweep or request.launch.sweep.only:
        options = source.composer.groups(sweep.base.overrides).options
        named = _named_points(sweep, [read_axis(line, options) for line in sweep.axes])
        existing = {name: trial for name, trial in existing.items() if name in named}

    observer, requests = Observer(), SlurmRequests(root.path, request.launch.print_only, warn)
    runs, notes, live_jobs, held = [], checkout_note(root), [], []
    left_alone: Counter[str] = Counter()
    is_rule_typed = any(override.key.startswith("sweep.prune") for override in request.overrides)
    for name, trial in with_progress(existing.items(), "Planning"):
        status = status_of(trial, observer)
        with _naming_trial(name):
            try:
                resumption = Resumption(status, request.overrides, request.project.composer, warn)
            except Unreadable as error:
                way_on = advice.after_damage(trial) if isinstance(error, Damaged) else ""
                warn(f"trial {name} is skipped. {error} {way_on}")
                continue
            if resumption.is_wanted and not (status.state == State.PRUNED and sweep.sweep.prune):
                planned = resumption.plan(requests)
                runs.append(_with_pruning(planned, sweep.sweep) if is_rule_typed else planned)
            else:
                left_alone[status.state] += 1
        notes += resumption.notes
        if status.state in LIVE:
            live_jobs += [job.id for job in observer.jobs_of(status) or []]
            held += held_jobs(status, observer)

    if new := {name: point for name, point in named.items() if name not in existing}:
        planner = RunPlanner(source, requests, Lineage.of_sweep(root), warn)
        release = read_release(root)
        for added in _plan_new(root, new, sweep, planner, len(root.trial_runs())):
            wanted, has = added.config.settings.env.symlinks_to_create, list(release.symlinks)
            links = link_changes(root, Path(release.project), has, [*has, *wanted])
            runs.append(replace(added, links=links))
    if len({planned.spec.slurm is None for planned in runs}) > 1:
        raise Refusal(
            "Some of these trials last ran on Slurm, and some here.",
            "Add slurm=true or slurm=false.",
        )
    if left_alone:
        counts = ", ".join(f"{number} {state}" for state, number in left_alone.items())
        notes.append(f"Trials left as they are: {counts}.")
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
    varying = [Override.of(axis.key, None) for axis in axes]
    for override in (
        *varying,
        *(own for name in experiments for own in sweep.series.experiments[name]),
    ):
        if under(override.key, _SHARED):
            hint = f"For a list, write '{override.key}=[a,b]'."
            raise Refusal(f"{override.key} cannot differ between the trials of a sweep.", hint)
    return {trial_name(point.values): point for point in points(axes, experiments, sweep.sweep)}


def _plan_new(
    root: Run,
    named: dict[str, Point],
    sweep: SweepRecipe,
    planner: RunPlanner,
    first_number: int = 0,
) -> list[PlannedRun]:
    runs, jobs, composer, last = [], 0, planner.source.composer, None
    for number, (name, point) in enumerate(with_progress(named.items(), "Planning"), first_number):
        with _naming_trial(point):
            own = sweep.series.experiments.get(point.experiment or "", [])
            swept = {
                override.key: override.value
                for override in own
                if not override.key.startswith(f"{APP}hydra.job.")
                and not (planner.lineage.forked and override.key.startswith("init_"))
            } | point.values
            swept = settings_of(swept)
            swept.pop("series", None)  # the trial's name says it
            last = _compose(root, name, number, point, sweep, composer, last)
            config = monitor.decided_config(last)
            runs.append(planner.plan(last.recipe, config, swept, point.experiment))
            jobs += runs[-1].spec.slurm.links if runs[-1].spec.slurm else 0
        if jobs > _MOST_JOBS:
            raise Refusal(
                f"This sweep has over {_MOST_JOBS:,} jobs, which is the limit.",
                "Narrow it, or use job_sequence_length=auto, which queues two links at a time.",
            )
    runs = [_with_pruning(planned, sweep.sweep) for planned in runs]
    if sweep.sweep.prune:  # in grid order each trial may beat the last, and none be pruned
        random.Random(sweep.sweep.seed).shuffle(runs)
    settings = [planned.config.settings for planned in runs]
    shared = {
        repr([trial.slurm, *(getattr(trial.env, key) for key in RELEASE_KEYS)])
        for trial in settings
    }
    if len(shared) > 1:
        raise Refusal(
            f"The trials of a sweep must agree on slurm and env.{', env.'.join(RELEASE_KEYS)}."
        )
    return runs


def _compose(
    root: Run,
    name: str,
    number: int,
    point: Point,
    sweep: SweepRecipe,
    composer: Composer,
    last: Composition | None = None,
) -> Composition:
    """Compose a trial. The command line overrides its experiment, which overrides `common_args`."""
    base = sweep.base
    below = [
        override
        for override in base.overrides
        if override in sweep.series.common or override.key == "exp_suffix"
    ]
    above = [override for override in base.overrides if override not in below]
    own = sweep.series.experiments.get(point.experiment or "", [])
    folder = Override("project_release_dir", literal(str(root.trials / name)))
    overrides = [*below, *own, *above, *point.swept, folder]
    if base.raw.get("hydra_app"):  # as Hydra's own launchers number their jobs
        overrides += [Override(f"{APP}hydra.job.{key}", number) for key in ("num", "id")]
    same_file = value_of("config_file", overrides) == value_of("config_file", base.overrides)
    varied = last.varied(overrides) if last else None
    return varied or composer.compose(overrides, base.from_file if same_file else None)


@contextmanager
def _naming_trial(trial: object) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"In the trial {trial}:", str(refusal), "Nothing was started.") from refusal


def _with_pruning(planned: PlannedRun, sweep: Sweep) -> PlannedRun:
    rule = None
    if sweep.prune:
        if not planned.code.prunes:
            raise Refusal("The version of snaplaunch that is frozen in this sweep cannot prune.")
        settings = planned.config.settings
        steps = sorted(set(as_list(sweep.prune_steps))) or _usual_steps(sweep.prune, settings)
        if steps[0] < 1:
            raise Refusal(f"sweep.prune_steps must be at least 1, not {steps[0]}.")
        if not settings.program and steps[0] >= settings.training.max_steps:
            raise Refusal(
                f"sweep.prune_steps begins at {steps[0]}, "
                f"but training ends at step {settings.training.max_steps}."
            )
        rule = Pruning(sweep.prune, steps, settings.training.monitor, _pruning_mode(planned))
    elif sweep.prune_steps and planned.new:
        raise Refusal("sweep.prune_steps needs a rule: sweep.prune=median or sweep.prune=halving.")
    return replace(planned, spec=replace(planned.spec, pruning=rule))


def _pruning_mode(planned: PlannedRun) -> Mode:
    training = planned.config.settings.training
    if planned.new is None:
        mode = monitor.stored_mode(planned.run, planned.config.tree)
    elif lookup(planned.new.recipe.raw, monitor.MODE):
        mode = training.monitor_mode
    else:  # the config may hold a `min` that is only there for the frozen code to read
        mode = mode_of(training.monitor)
    if mode is None:
        raise monitor.no_direction(training.monitor, "sweep.prune")
    return mode


def _usual_steps(rule: str, settings: Settings) -> list[int]:
    """Return the default pruning steps: the first validation from each of the rule's shares on."""
    if settings.program:
        raise Refusal(
            "sweep.prune cannot tell how many steps a script takes.",
            "Say when to judge it and by what: 'sweep.prune_steps=[100,300]' training.monitor=NAME",
        )
    last, every = settings.training.max_steps, settings.training.val_every
    steps = {every * math.ceil(round(last * share) / every) for share in _PRUNE_AT[rule] if every}
    if not (early := sorted(step for step in steps if 0 < step < last)):
        raise Refusal(
            "sweep.prune needs a validation before the last step.",
            f"Validate more often: training.val_every={max(1, last // 10)}",
        )
    return early


def _pruning_notes(runs: list[PlannedRun]) -> list[str]:
    rules = (planned.spec.pruning for planned in runs if planned.spec.pruning)
    return [
        f"Pruning by the {'lowest' if rule.mode == 'min' else 'highest'} {rule.metric}, "
        f"at step {', '.join(map(str, rule.steps))}."
        for rule in rules
    ]


def _warn_about_pruning(runs: list[PlannedRun], warn: Warn) -> None:
    """Warn, and do not refuse: a script may log the metric itself, and a sweep may grow."""
    for planned in runs:
        patterns = as_list(planned.config.settings.script_metrics)
        names = sorted(
            {name for pattern in patterns for name in re.compile(pattern).groupindex} - {"step"}
        )
        has_others = planned.config.settings.script_metrics_file
        if names and not has_others and (rule := planned.spec.pruning) and rule.metric not in names:
            warn(
                f"sweep.prune goes by {rule.metric}, which script_metrics does not name. "
                f"Choose among {', '.join(names)}, as with training.monitor={names[0]}"
            )
    if (rule := runs[0].spec.pruning) and len(runs) <= (needed := RIVALS_NEEDED[rule.name]):
        warn(f"sweep.prune={rule.name} can judge none of fewer than {needed + 1} trials.")
