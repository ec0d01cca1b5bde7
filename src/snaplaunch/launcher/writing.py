"""Put a plan's files in place, whole or not at all."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import this_process
from snaplaunch.common.records import (
    discard,
    encode_record,
    hidden_twin,
    names_in,
    publishing,
    sync,
    sync_tree,
)
from snaplaunch.common.wording import os_error
from snaplaunch.config.files import to_yaml
from snaplaunch.launcher.command import training_command
from snaplaunch.launcher.init_from import copy_origin, shared_copy
from snaplaunch.launcher.leftovers import remove_if_empty
from snaplaunch.launcher.plan import NewRun, Plan, PlannedRun
from snaplaunch.launcher.questions import check_replaceable, replaces_a_run
from snaplaunch.launcher.undo import Content, Undo
from snaplaunch.release.freeze import freeze
from snaplaunch.release.manifest import read_release
from snaplaunch.release.workdir import build_tree, link_to_sweep
from snaplaunch.runs import catalog
from snaplaunch.runs.claim import Claim
from snaplaunch.runs.folder import META, Run
from snaplaunch.slurm.observer import claim_run

_PATIENCE = 5  # seconds, for a runner that has recorded its end and is about to let go


@contextmanager
def written(plan: Plan) -> Iterator[Undo]:
    """Write the plan's runs durably, as `queued`, and take that back if the block fails."""
    with ExitStack() as clean_up, ExitStack() as steps:
        undo = Undo(steps, clean_up)
        try:
            if plan.release:
                _write_new(plan, undo)
            else:
                _write_resumed(plan, undo)
        except OSError as error:
            raise Refusal(f"Cannot write {plan.root.path}: {os_error(error)}") from error
        try:
            yield undo
        except BaseException:
            if not all(each.is_current() for each in plan.runs):  # another command has taken over
                undo.give_up()
            raise
        undo.give_up()


def _write_new(plan: Plan, undo: Undo) -> None:
    assert plan.release
    root = plan.root
    _prepare_parent(root.path.parent)
    with _building(root, undo) as draft:
        freeze(plan.release, draft)
        if plan.sweep:
            _record(plan.sweep_identity).create(draft.identity_file)
            _record(plan.sweep, plan.mode).create(draft.launch_file)
        for each in plan.runs:
            folder = Run(draft.path / each.run.path.relative_to(root.path))
            if plan.sweep:
                folder.meta.mkdir(parents=True)
                _join_sweep(each, folder, draft, undo)
            elif each.new and each.new.init:
                copy_origin(each.new.init, folder.init)
            _write_run(each, folder, plan.mode, undo)
        sync_tree(draft.path)
        if replaces_a_run(plan):
            _move_to_trash(plan, undo)


def _write_resumed(plan: Plan, undo: Undo) -> None:
    if plan.sweep:
        undo.replace_files({plan.root.launch_file: _record(plan.sweep, plan.mode)})
    for each in plan.runs:
        if each.new:
            _add_trial(each, plan, undo)
        else:
            _resubmit(each, plan.mode, undo)


def _add_trial(planned: PlannedRun, plan: Plan, undo: Undo) -> None:
    with _building(planned.run, undo) as draft:
        _join_sweep(planned, draft, plan.root, undo)
        if not planned.prepares:
            build_tree(draft)
        _write_run(planned, draft, plan.mode, undo)
        _relink(planned, draft, undo)
        sync_tree(draft.path)


def _resubmit(planned: PlannedRun, mode: int, undo: Undo) -> None:
    run, history = planned.run, planned.history
    with claim_run(run, this_process(), _PATIENCE):
        now = run.history()
        if now.submissions != history.submissions[:-1] or len(now.attempts) != len(
            history.attempts
        ):
            raise Refusal(f"{run.path.name} was started by another command just now.")
        discard(run.cancel_marker(history.submission.number))  # of one that was taken back
        _relink(planned, run, undo)
        contents = _contents(planned, run, mode)
        if not planned.rewrites_command:
            del contents[run.command]
        undo.replace_files(contents)


def _contents(planned: PlannedRun, run: Run, mode: int) -> dict[Path, Content]:
    """What a submission writes. With the history first, a kill leaves one that never started."""
    return {
        run.history_file: _record(planned.history),
        run.config: Content(to_yaml(planned.config.tree), mode & 0o666),
        run.spec_file: _record(planned.spec, mode),
        run.command: Content(training_command(planned), mode),
    }


def _record(record: object, mode: int = 0o666) -> Content:
    return Content(encode_record(record), mode & 0o666)


def _join_sweep(planned: PlannedRun, trial: Run, sweep: Run, undo: Undo) -> None:
    link_to_sweep(trial)
    if planned.new and planned.new.init:
        shared = shared_copy(sweep, planned.config.settings)
        if not shared.exists():
            partial = hidden_twin(shared)
            undo.clean_up.callback(discard, partial)
            copy_origin(planned.new.init, partial)
            sync_tree(partial)
            partial.rename(shared)
        trial.init.symlink_to(f"../../../{META}/{shared.name}")


def _write_run(planned: PlannedRun, draft: Run, mode: int, undo: Undo) -> None:
    new: NewRun | None = planned.new
    assert new
    if new.output:
        draft.output.symlink_to(new.output)
        undo.steps.callback(remove_if_empty, new.output)
        new.output.mkdir(parents=True)
        sync(new.output.parent)
    else:
        draft.output.mkdir()
    for path, content in _contents(planned, draft, mode).items():
        content.create(path)
    _record(new.recipe, mode).create(draft.launch_file)
    _record(new.identity).create(draft.identity_file)


def _relink(planned: PlannedRun, run: Run, undo: Undo) -> None:
    """Follow a change of `env.symlinks_to_create`."""
    for name, target in planned.links.items():
        place = run.path / name
        if place.is_symlink():
            undo.steps.callback(place.symlink_to, place.readlink())
            place.unlink()
        if target:
            remove_if_empty(place)
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(target)
            undo.steps.callback(place.unlink)
    if targets := list(filter(None, planned.links.values())):  # the seal lets imports through
        release = read_release(run)
        linked = list(dict.fromkeys([*release.imports.linked, *targets]))
        release = replace(release, imports=replace(release.imports, linked=linked))
        undo.replace_files({run.release_root().release_file: _record(release)})


@contextmanager
def _building(run: Run, undo: Undo) -> Iterator[Run]:
    """Yield a hidden folder, which becomes `run` if the block succeeds."""
    draft = Run(hidden_twin(run.path))
    undo.steps.callback(discard, draft.path)
    draft.meta.mkdir(parents=True)
    yield draft
    try:
        draft.path.rename(run.path)
    except OSError as error:
        if not run.path.exists():
            raise
        raise Refusal(f"{run.path} was created by another command just now.") from error
    undo.steps.callback(run.path.rename, draft.path)
    sync(run.path.parent)


def _prepare_parent(folder: Path) -> None:
    """Make the folder that holds the runs, and have git ignore it unless it holds other things."""
    folder.mkdir(parents=True, exist_ok=True)
    if all(name.startswith(".partial-") for name in names_in(folder)):
        with publishing(folder / ".gitignore") as partial:
            partial.write_text("*\n")
        sync(folder.parent)


def _move_to_trash(plan: Plan, undo: Undo) -> None:
    old = plan.root.path
    target = plan.trash / f"{old.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    with ExitStack() as held:
        claims = [
            held.enter_context(claim_run(run, this_process(), _PATIENCE))
            for run in catalog.runs_in(plan.root)
        ]
        check_replaceable(plan)
        target.parent.mkdir(exist_ok=True)
        old.rename(target)
        undo.steps.callback(target.rename, old)
    for claim in claims:
        Claim(target / claim.token.relative_to(old)).release()
