"""Put a plan's files in place, whole or not at all."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from snaplaunch.backends.observer import alive_now
from snaplaunch.config.files import to_yaml
from snaplaunch.launcher.command import training_command
from snaplaunch.launcher.origin import copy_origin
from snaplaunch.launcher.plan import Birth, Plan, PlannedRun
from snaplaunch.launcher.questions import check_replaceable, replaces_a_run
from snaplaunch.release.freezing import freeze, share
from snaplaunch.runs import catalog
from snaplaunch.runs.claim import Claim, Claimed, take
from snaplaunch.runs.folder import Run
from snaplaunch.runs.owner import this_process
from snaplaunch.runs.refusal import Refusal
from snaplaunch.runs.storage import encode_record, hidden_twin, names_in, publishing

_PATIENCE = 5  # seconds, for a runner that has recorded its end and is about to let go


@contextmanager
def written(plan: Plan) -> Iterator[None]:
    """Write the plan's runs, as `queued`, and take that back if the block fails."""
    with ExitStack() as undo:
        try:
            _write_new(plan, undo) if plan.release else _write_resumed(plan, undo)
        except OSError as error:
            raise Refusal(f"Cannot write {plan.root.path}: {error}") from error
        yield
        undo.pop_all()


def _write_new(plan: Plan, undo: ExitStack) -> None:
    assert plan.release
    root = plan.root
    _prepare_parent(root.path.parent)
    with _building(root, undo) as draft:
        freeze(plan.release, draft)
        if plan.sweep:
            draft.identity_file.write_text(encode_record(plan.sweep_identity))
            draft.launch_file.write_text(encode_record(plan.sweep))
        for each in plan.runs:
            folder = Run(draft.path / each.run.path.relative_to(root.path))
            if plan.sweep:
                folder.meta.mkdir(parents=True)
                share(draft, folder)
            _write_run(each, folder, undo)
        if replaces_a_run(plan):
            _move_to_trash(plan, undo)


def _write_resumed(plan: Plan, undo: ExitStack) -> None:
    for each in plan.runs:
        if each.birth:
            with _building(each.run, undo) as draft:
                share(plan.root, draft)
                _write_run(each, draft, undo)
            continue
        run = each.run
        with take(run.claims, this_process(), alive_now, _PATIENCE):
            now = run.history()
            if now.submissions != each.history.submissions[:-1] or len(now.attempts) != len(
                each.history.attempts
            ):
                raise Refusal(f"{run.path.name} was started by another command just now.")
            _replace(run.config, to_yaml(each.config.tree), undo)
            _replace(run.spec_file, encode_record(each.spec), undo)
            _replace(run.history_file, encode_record(each.history), undo)
    if plan.sweep:
        _replace(plan.root.launch_file, encode_record(plan.sweep), undo)


def _write_run(planned: PlannedRun, draft: Run, undo: ExitStack) -> None:
    birth: Birth | None = planned.birth
    assert birth
    if birth.output:
        birth.output.mkdir(parents=True)
        undo.callback(_remove_if_empty, birth.output)
        draft.output.symlink_to(birth.output)
    else:
        draft.output.mkdir()
    if birth.init:
        copy_origin(birth.init, draft)
    draft.config.write_text(to_yaml(planned.config.tree), encoding="utf-8")
    draft.command.write_bytes(training_command(planned).encode(errors="surrogateescape"))
    draft.command.chmod(draft.command.stat().st_mode | 0o111)
    draft.identity_file.write_text(encode_record(birth.identity))
    draft.launch_file.write_text(encode_record(birth.recipe))
    draft.spec_file.write_text(encode_record(planned.spec))
    draft.history_file.write_text(encode_record(planned.history))


@contextmanager
def _building(run: Run, undo: ExitStack) -> Iterator[Run]:
    """Yield a hidden folder, which becomes `run` if the block succeeds."""
    draft = Run(hidden_twin(run.path))
    undo.callback(shutil.rmtree, draft.path, ignore_errors=True)
    draft.meta.mkdir(parents=True)
    claim = take(draft.claims, this_process(), alive_now)
    yield draft
    try:
        draft.path.rename(run.path)
    except OSError as error:
        raise Refusal(f"{run.path} was created by another command just now.") from error
    undo.callback(run.path.rename, draft.path)
    Claim(run.claims / claim.path.name).release()


def _prepare_parent(folder: Path) -> None:
    """Make the folder that holds the runs, and clear it of what killed launches have left."""
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    for draft in map(Run, folder.glob(".partial-*")):
        if any(name.isdigit() for name in names_in(draft.claims)):
            with suppress(Claimed, OSError):
                take(draft.claims, this_process(), alive_now)
                for run in catalog.runs_in(draft):
                    _remove_if_empty(run.output.resolve())
                shutil.rmtree(draft.path)


def _move_to_trash(plan: Plan, undo: ExitStack) -> None:
    old = plan.root.path
    target = plan.trash / f"{old.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    with ExitStack() as held:
        claims = [
            held.enter_context(take(run.claims, this_process(), alive_now, _PATIENCE))
            for run in catalog.runs_in(plan.root)
        ]
        check_replaceable(plan)
        target.parent.mkdir(exist_ok=True)
        old.rename(target)
        undo.callback(target.rename, old)
    for claim in claims:
        Claim(target / claim.path.relative_to(old)).release()


def _replace(path: Path, text: str, undo: ExitStack) -> None:
    before = path.read_bytes()
    if text.encode() != before:
        _publish(path, text.encode())
        undo.callback(_publish, path, before)


def _publish(path: Path, data: bytes) -> None:
    with publishing(path) as partial:
        partial.write_bytes(data)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
