"""Put a plan's files in place, whole or not at all."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from snaplaunch.backends.observer import claim_run
from snaplaunch.config.files import to_yaml
from snaplaunch.launcher.command import training_command
from snaplaunch.launcher.origin import copy_origin, shared_copy
from snaplaunch.launcher.plan import Birth, Plan, PlannedRun
from snaplaunch.launcher.questions import check_replaceable, replaces_a_run
from snaplaunch.release.freezing import freeze
from snaplaunch.release.manifest import read_release
from snaplaunch.release.tree import build_tree, link_to_sweep
from snaplaunch.runs import catalog
from snaplaunch.runs.claim import Claim
from snaplaunch.runs.folder import META, Run
from snaplaunch.runs.owner import this_process
from snaplaunch.runs.refusal import Refusal
from snaplaunch.runs.storage import (
    abandoned_in,
    discard,
    encode_record,
    hidden_twin,
    names_in,
    publishing,
    sync,
    sync_tree,
)
from snaplaunch.runs.wording import os_error

_PATIENCE = 5  # seconds, for a runner that has recorded its end and is about to let go


@dataclass
class Undo:
    """What would take a launch back, for as long as that is possible."""

    steps: ExitStack
    clean_up: ExitStack  # what is done at the end either way
    is_possible: bool = True

    def give_up(self) -> None:
        self.steps.pop_all()
        self.is_possible = False


@contextmanager
def written(plan: Plan) -> Iterator[Undo]:
    """Write the plan's runs durably, as `queued`, and take that back if the block fails."""
    with ExitStack() as clean_up, ExitStack() as steps:
        undo = Undo(steps, clean_up)
        try:
            _remove_leftovers(plan)
            if plan.release:
                _write_new(plan, undo)
            else:
                _write_resumed(plan, undo)
        except OSError as error:
            raise Refusal(f"Cannot write {plan.root.path}: {os_error(error)}") from error
        yield undo
        undo.give_up()


def _write_new(plan: Plan, undo: Undo) -> None:
    assert plan.release
    root = plan.root
    _prepare_parent(root.path.parent)
    with _building(root, undo) as draft:
        freeze(plan.release, draft)
        if plan.sweep:
            draft.identity_file.write_text(encode_record(plan.sweep_identity))
            _create(draft.launch_file, encode_record(plan.sweep), plan.mode)
        for each in plan.runs:
            folder = Run(draft.path / each.run.path.relative_to(root.path))
            if plan.sweep:
                folder.meta.mkdir(parents=True)
                _join_sweep(each, folder, draft, undo)
            elif each.birth and each.birth.init:
                copy_origin(each.birth.init, folder.init)
            _write_run(each, folder, plan.mode, undo)
        sync_tree(draft.path)
        if replaces_a_run(plan):
            _move_to_trash(plan, undo)


def _write_resumed(plan: Plan, undo: Undo) -> None:
    if plan.sweep:
        _replace({plan.root.launch_file: encode_record(plan.sweep)}, plan.mode, undo)
    for each in plan.runs:
        if each.birth:
            with _building(each.run, undo) as draft:
                _join_sweep(each, draft, plan.root, undo)
                if not each.prepares:
                    build_tree(draft)
                _write_run(each, draft, plan.mode, undo)
                _relink(each, draft, undo)
                sync_tree(draft.path)
            continue
        run = each.run
        with claim_run(run, this_process(), _PATIENCE):
            now = run.history()
            if now.submissions != each.history.submissions[:-1] or len(now.attempts) != len(
                each.history.attempts
            ):
                raise Refusal(f"{run.path.name} was started by another command just now.")
            _relink(each, run, undo)
            # The history goes first: if we are killed, it shows a submission that never started.
            texts = {
                run.history_file: encode_record(each.history),
                run.config: to_yaml(each.config.tree),
                run.spec_file: encode_record(each.spec),
            }
            if each.rewrites_command:
                texts[run.command] = training_command(each)
            _replace(texts, plan.mode, undo)


def _join_sweep(planned: PlannedRun, trial: Run, sweep: Run, undo: Undo) -> None:
    link_to_sweep(trial)
    if planned.birth and planned.birth.init:
        shared = shared_copy(sweep, planned.config.settings)
        if not shared.exists():
            partial = hidden_twin(shared)
            undo.clean_up.callback(discard, partial)
            copy_origin(planned.birth.init, partial)
            sync_tree(partial)
            partial.rename(shared)
        trial.init.symlink_to(f"../../../{META}/{shared.name}")


def _write_run(planned: PlannedRun, draft: Run, mode: int, undo: Undo) -> None:
    birth: Birth | None = planned.birth
    assert birth
    if birth.output:
        draft.output.symlink_to(birth.output)
        undo.steps.callback(_remove_if_empty, birth.output)
        birth.output.mkdir(parents=True)
        sync(birth.output.parent)
    else:
        draft.output.mkdir()
    _create(draft.config, to_yaml(planned.config.tree), mode)
    _create(draft.command, training_command(planned), mode)
    _create(draft.launch_file, encode_record(birth.recipe), mode)
    _create(draft.spec_file, encode_record(planned.spec), mode)
    draft.identity_file.write_text(encode_record(birth.identity))
    draft.history_file.write_text(encode_record(planned.history))


def _create(path: Path, text: str, mode: int) -> None:
    """Write a file that holds the config, or a part of it. A script may be executed."""
    mode &= 0o777 if text.startswith("#!") else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(text.encode(errors="surrogateescape"))


def _relink(planned: PlannedRun, run: Run, undo: Undo) -> None:
    """Follow a change of `env.symlinks_to_create`."""
    for name, target in planned.links.items():
        place = run.path / name
        if place.is_symlink():
            undo.steps.callback(place.symlink_to, place.readlink())
            place.unlink()
        if target:
            _remove_if_empty(place)
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(target)
            undo.steps.callback(place.unlink)
    if targets := list(filter(None, planned.links.values())):  # the seal lets imports through
        release = read_release(run)
        linked = list(dict.fromkeys([*release.imports.linked, *targets]))
        release = replace(release, imports=replace(release.imports, linked=linked))
        _replace({run.release_root().release_file: encode_record(release)}, 0o777, undo)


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


def _remove_leftovers(plan: Plan) -> None:
    """Remove the half-written files and folders of commands that were killed."""
    root = plan.root
    folders = [root.path.parent, root.trials, root.arrays]
    for run in dict.fromkeys([root, *(each.run for each in plan.runs)]):
        folders += [run.path, run.meta, run.claims, *run.meta.glob("attempts/*")]
    for leftover in (each for folder in folders for each in abandoned_in(folder)):
        for run in catalog.runs_in(Run(leftover)):
            _remove_if_empty(run.output.resolve())
        discard(leftover)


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


def _replace(texts: dict[Path, str], mode: int, undo: Undo) -> None:
    """Replace files in this order. All is written first, so that undoing needs no free space."""
    staged = []
    for path, text in texts.items():
        before = path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""
        if text != before:
            # Everyone's `status` reads the history, and a file that is closed stays so.
            most = 0o777 if path.name == "history.json" else mode
            if path.exists() and not path.stat().st_mode & 0o044:
                most = 0o700
            twins = [hidden_twin(path), hidden_twin(path)]
            for twin, content in zip(twins, (before, text), strict=True):
                undo.clean_up.callback(discard, twin)
                _create(twin, content, most)
                sync(twin)
            staged.append((path, *twins))
    for path, old, new in staged:
        undo.steps.callback(old.replace, path)
        new.replace(path)
    for folder in {path.parent for path, *_ in staged}:
        sync(folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
