"""Plan a sweep: a new one, or the unfinished and new trials of one that exists."""

import dataclasses
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.progress import with_progress
from snaplaunch.common.records import Damaged, Unreadable, read_record
from snaplaunch.common.wording import some
from snaplaunch.config.compose import Composer, Composition
from snaplaunch.config.overrides import APP, ARGUMENTS, SEARCH_KEYS, Override, value_of
from snaplaunch.config.resolve import literal
from snaplaunch.config.schema import LAUNCH_KEYS, Sweep, as_list
from snaplaunch.config.series import Series
from snaplaunch.config.stored import merged_app_words, not_retyped
from snaplaunch.config.sweeps import Axis, Point, points, read_axis, trial_name
from snaplaunch.config.tree import lookup, under
from snaplaunch.launcher import Warn, monitor
from snaplaunch.launcher.contents import RELEASE_KEYS, link_changes
from snaplaunch.launcher.new_run import RunPlanner, check_folder
from snaplaunch.launcher.plan import Plan, PlannedRun, SweepRecipe
from snaplaunch.launcher.request import Request
from snaplaunch.launcher.reuse.code_from import warn_about_rerun
from snaplaunch.launcher.reuse.inheritance import SHARED
from snaplaunch.launcher.reuse.lineage import Lineage
from snaplaunch.launcher.reuse.resume import Resumption, checkout_note
from snaplaunch.launcher.slurm_requests import SlurmRequests
from snaplaunch.launcher.source import FrozenRelease
from snaplaunch.launcher.sweeps import pruning
from snaplaunch.release.manifest import read_release
from snaplaunch.runs import advice
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Identity
from snaplaunch.runs.old_formats import FrozenCode
from snaplaunch.runs.state import LIVE, State, status_of
from snaplaunch.slurm.leftovers import held_jobs
from snaplaunch.slurm.observer import Observer

_MOST_JOBS = 50_000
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
    notes = pruning.note_about(runs)
    pruning.warn_about(runs, warn)
    warn_about_rerun(lineage, request.overrides, runs[0].spec, warn)
    commands = {_command_of(planned) for planned in runs}
    if not runs[0].spec.built_in and len(commands) < len(runs) and not lineage.after:
        warn(
            "some trials run the very same command. Unless the script reads its config, "
            "pass it the swept keys, as in 'script_args=--lr ${training.lr}'."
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
                runs.append(
                    pruning.with_pruning(planned, sweep.sweep) if is_rule_typed else planned
                )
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
    if stored.base.raw.get("hydra_app") and (words := value_of(ARGUMENTS, new_overrides)):
        before = value_of(ARGUMENTS, stored.base.overrides) or []
        new_overrides = [override for override in new_overrides if override.key != ARGUMENTS]
        new_overrides.append(Override(ARGUMENTS, merged_app_words(before, words, ())))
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
            } | point.values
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
    runs = [pruning.with_pruning(planned, sweep.sweep) for planned in runs]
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
