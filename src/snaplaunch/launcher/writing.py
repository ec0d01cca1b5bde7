"""Write a plan's files atomically, and roll them back if the launch fails."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import this_process
from snaplaunch.common.records import (
    discard,
    encode_record,
    hidden_twin,
    remove_if_empty,
    sync,
    sync_all,
    sync_tree,
)
from snaplaunch.common.terminal import with_progress
from snaplaunch.common.wording import os_error
from snaplaunch.config.files import to_yaml
from snaplaunch.config.masking import is_named_like_a_secret
from snaplaunch.job import init_copy
from snaplaunch.launcher import trash
from snaplaunch.launcher.command import training_command
from snaplaunch.launcher.plan import NewRun, Plan, PlannedRun
from snaplaunch.launcher.programs import app_values
from snaplaunch.launcher.reuse.init_from import shared_copy
from snaplaunch.launcher.sources import gitignore
from snaplaunch.release.manifest import read_release
from snaplaunch.release.workdir import build_tree, link_to_sweep
from snaplaunch.runs.folder import META, Run
from snaplaunch.runs.history import Identity
from snaplaunch.slurm.observer import lock_run


@dataclass(frozen=True)
class Content:
    text: str
    mode: int = 0o666  # the widest permissions that the file may have

    def create(self, path: Path) -> None:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, self.mode)) as file:
            file.write(self.text.encode(errors="surrogateescape"))


@dataclass
class Undo:
    """The steps that roll a launch back, until `give_up` discards them."""

    steps: ExitStack
    clean_up: ExitStack  # runs at the end, with or without a rollback
    is_possible: bool = True

    def give_up(self) -> None:
        self.steps.pop_all()
        self.is_possible = False

    def replace_files(self, contents: Mapping[Path, Content]) -> None:
        """Replace files durably, in order. Both versions of every file are staged first."""
        staged = []
        for path, new in contents.items():
            old = Content("", new.mode)
            if path.exists():
                text = path.read_bytes().decode(errors="surrogateescape")
                old = Content(text, path.stat().st_mode & 0o777)
            if new.text != old.text:
                new_mode = new.mode & (old.mode | 0o700)  # a private file stays private
                twins = (
                    self._stage(path, content) for content in (old, Content(new.text, new_mode))
                )
                staged.append((path, *twins))
        for path, old_twin, new_twin in staged:
            self.steps.callback(old_twin.replace, path)
            new_twin.replace(path)
        for folder in {path.parent for path, *_ in staged}:
            sync(folder)

    def _stage(self, path: Path, content: Content) -> Path:
        twin = hidden_twin(path)
        self.clean_up.callback(discard, twin)
        content.create(twin)
        sync(twin)
        return twin


@contextmanager
def written(plan: Plan) -> Iterator[Undo]:
    """Write the plan's runs durably, as `queued`, and roll that back if the block fails."""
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
            if not all(planned.is_current() for planned in plan.runs):
                undo.give_up()  # another command has taken over
            raise
        undo.give_up()


def _write_new(plan: Plan, undo: Undo) -> None:
    assert plan.release
    root = plan.root
    _prepare_parent(root, undo)
    with _building(root, undo) as draft:
        plan.release.write(draft)
        if plan.sweep:
            _record(plan.sweep_identity).create(draft.identity_file)
            _record(plan.sweep, plan.mode).create(draft.launch_file)
        for planned in with_progress(plan.runs, "Writing"):
            folder = Run(draft.path / planned.run.path.relative_to(root.path))
            if plan.sweep:
                folder.meta.mkdir(parents=True)
                _join_sweep(planned, folder, draft)
            elif planned.new and planned.new.init:
                init_copy.provide(planned.new.init, folder.init, planned.spec)
            _write_run(planned, folder, plan.mode, undo)
        sync_tree(draft.path)
        if plan.replaces_a_run:
            _move_to_trash(plan, undo)


def _write_resumed(plan: Plan, undo: Undo) -> None:
    if plan.sweep:
        undo.replace_files({plan.root.launch_file: _record(plan.sweep, plan.mode)})
    for planned in with_progress(plan.runs, "Writing"):
        if planned.new:
            _add_trial(planned, plan, undo)
        else:
            _resubmit(planned, plan.mode, undo)


def _add_trial(planned: PlannedRun, plan: Plan, undo: Undo) -> None:
    with _building(planned.run, undo) as draft:
        _join_sweep(planned, draft, plan.root)
        if not planned.code.prepares:
            build_tree(draft)
        _write_run(planned, draft, plan.mode, undo)
        _relink(planned, draft, undo)
        sync_tree(draft.path)


def write_drawn(planned: PlannedRun, sweep: Run) -> None:
    """Give a trial that awaited its draw a run's files. Its identity says so, and comes last."""
    readable = sweep.launch_file.stat().st_mode & 0o666
    trial, draft = planned.run, Run(hidden_twin(planned.run.path))
    with ExitStack() as clean_up, ExitStack() as steps:
        undo = Undo(steps, clean_up)
        clean_up.callback(discard, draft.path)
        draft.meta.mkdir(parents=True)
        _join_sweep(planned, draft, sweep)
        _write_run(planned, draft, readable | (readable & 0o444) >> 2, undo)
        _relink(planned, draft, undo)
        sync_tree(draft.path)
        parts = {*draft.path.iterdir(), *draft.meta.iterdir()} - {draft.meta, draft.identity_file}
        for part in parts:
            target = trial.path / part.relative_to(draft.path)
            if part.is_dir() and not part.is_symlink():
                discard(target)  # of a draw that was cut short
            part.replace(target)
        sync_all([trial.path, trial.meta])
        draft.identity_file.replace(trial.identity_file)
        undo.give_up()
        sync(trial.meta)


def _resubmit(planned: PlannedRun, mode: int, undo: Undo) -> None:
    run, history = planned.run, planned.history
    with lock_run(run, this_process(), trash.LOCK_TIMEOUT) as lock:
        now = run.history()
        if now.submissions != history.submissions[:-1] or len(now.attempts) != len(
            history.attempts
        ):
            raise Refusal(f"{run.path.name} was started by another command just now.")
        # Left by a submission that was rolled back.
        discard(run.cancel_marker(history.submission.number))
        _relink(planned, run, undo)
        contents = _contents(planned, run, mode)
        if not planned.rewrites_command:
            contents.pop(run.command, None)
        undo.replace_files(contents)
        lock.hand_over()


def _contents(planned: PlannedRun, run: Run, mode: int) -> dict[Path, Content]:
    """Return a submission's files, in the order to write them.

    The history is first, so that a kill midway leaves a submission that never started.
    """
    if planned.awaits_draw:
        return {run.history_file: _record(planned.history)}
    return {
        run.history_file: _record(planned.history),
        run.config: Content(to_yaml(planned.config.tree), mode & 0o666),
        run.spec_file: _record(planned.spec, mode),
        run.command: Content(training_command(planned), mode),
    }


def _record(record: object, mode: int = 0o666) -> Content:
    return Content(encode_record(record), mode & 0o666)


def _join_sweep(planned: PlannedRun, trial: Run, sweep: Run) -> None:
    link_to_sweep(trial)
    if planned.new and planned.new.init:
        shared = shared_copy(sweep, planned.config.settings)
        init_copy.provide(planned.new.init, shared, planned.spec)
        trial.init.symlink_to(f"../../../{META}/{shared.name}")


def _write_run(planned: PlannedRun, draft: Run, mode: int, undo: Undo) -> None:
    new: NewRun | None = planned.new
    assert new
    if planned.awaits_draw:
        _record(planned.history).create(draft.history_file)
        _record(new.identity).create(draft.identity_file)
        return
    if new.output:
        draft.output.symlink_to(new.output)
        undo.steps.callback(remove_if_empty, new.output)
        new.output.mkdir(parents=True)
        sync(new.output.parent)
    else:
        draft.output.mkdir()
    for path, content in _contents(planned, draft, mode).items():
        content.create(path)
    if new.app_config is not None:
        shown, private = app_values.files(new.app_config, draft)
        Content(to_yaml(shown), mode & 0o666).create(draft.app_config)
        for path, text in private.items():
            Content(text, 0o600).create(path)
    _record(new.recipe, mode).create(draft.launch_file)
    identity_mode = mode if sweeps_a_secret(new.identity) else 0o666
    _record(new.identity, identity_mode).create(draft.identity_file)


def sweeps_a_secret(identity: Identity) -> bool:
    """Whether a trial's identity must be private. Any other is for everyone's `status`."""
    return any(map(is_named_like_a_secret, identity.swept))


def _relink(planned: PlannedRun, run: Run, undo: Undo) -> None:
    """Add and remove symlinks after a change of `env.symlinks_to_create`."""
    if planned.awaits_draw:
        return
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
    # The import guard must allow imports from these.
    if targets := list(filter(None, planned.links.values())):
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


def _prepare_parent(run: Run, undo: Undo) -> None:
    """Make the folder that holds the runs, and have git ignore what we put there."""
    folder = run.path.parent
    folder.mkdir(parents=True, exist_ok=True)
    if folder.name == ".scratch":
        _prepare_parent(Run(folder), undo)
    elif (before := gitignore.add(run)) is not None:
        undo.steps.callback(gitignore.restore, folder, before)
    sync(folder.parent)


def _move_to_trash(plan: Plan, undo: Undo) -> None:
    target = trash.place_in(plan.trash, plan.root)
    undo.steps.callback(lambda: target.exists() and target.rename(plan.root.path))
    trash.move(plan.root, target, lambda: check_replaceable(plan))


def check_replaceable(plan: Plan) -> None:
    root = plan.root
    if not root.meta.is_dir():
        raise Refusal(f"{root.path} exists and is not a run. Move it, or choose another name.")
    trash.check_ended(root, "It already exists. Choose another exp_suffix, or")


def remove_leftovers(plan: Plan) -> None:
    """Remove the hidden files of earlier commands that were cut short."""
    root = plan.root
    folders = [root.path.parent, root.trials, root.arrays]
    for run in dict.fromkeys([root, *(planned.run for planned in plan.runs)]):
        folders += [run.path, run.meta, run.locks, *run.meta.glob("attempts/*")]
    trash.remove_abandoned(folders)
