"""A run's own copy of its `init_from`, which the launcher makes or, for a follow-up, the runner."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

from snaplaunch.checkpoints.manifest import MANIFEST_FILE, Manifest, damage, is_checkpoint
from snaplaunch.checkpoints.weight_files import published_in
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import (
    discard,
    hidden_twin,
    publishing,
    read_if_whole,
    read_record,
    sync_tree,
)
from snaplaunch.job.script_checkpoints import ScriptCheckpoints
from snaplaunch.release.manifest import copy
from snaplaunch.runs.folder import Run, earlier_metrics
from snaplaunch.runs.follow_ups import parent_of
from snaplaunch.runs.history import History
from snaplaunch.runs.metrics.rows import read_rows
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec


def find_checkpoint(source: Run, pattern: str | None = None) -> Path | None:
    """`pattern` matches a script's own checkpoints, if the run has no `script_checkpoint`."""
    output = Output(source.output)
    for step in reversed(output.checkpoint_steps()):
        if damage(output.checkpoint(step)) is None:
            return output.checkpoint(step)
    spec = read_if_whole(source.spec_file, JobSpec)
    if spec:
        history = read_if_whole(source.history_file, History) or History()
        script = replace(spec.script, checkpoint=spec.script.checkpoint or pattern)
        if own := ScriptCheckpoints(source, script).newest_intact(history, lambda text: None):
            return own
    return None


def newest_checkpoint(source: Run, pattern: str | None = None) -> Path:
    if found := find_checkpoint(source, pattern):
        return found
    raise Refusal(
        f"init_from: {source.path} has no whole checkpoint.",
        "Name a run or a trial that has one, or a file. To start afresh, leave init_from out.",
    )


def bind(run: Run, spec: JobSpec) -> Path | None:
    """Copy a follow-up's `init_from` from its finished parent, and return the source."""
    after = run.identity().after
    if after is None or after.init is None or run.init.exists():
        return None
    if (parent := parent_of(run)) is None:
        raise Refusal(f"init_from: {after.path} is gone.")
    origin = newest_checkpoint(parent) if after.init == "." else parent.path / after.init
    if not origin.exists():
        raise Refusal(f"init_from: {parent.path.name} has finished, and has no {after.init}.")
    provide(origin, run.init, spec)
    return origin


def provide(origin: Path, target: Path, spec: JobSpec) -> None:
    """Copy `origin` to `target` atomically, with the metrics that lead up to it."""
    goes_on = is_checkpoint(origin) if origin.is_dir() else False
    if (goes_on or spec.script.checkpoint) and not spec.init_weights_only:
        _copy_history(origin, earlier_metrics(target))
    if target.exists():
        return
    partial = hidden_twin(target)
    try:
        _copy_origin(origin, partial)
        if spec.script.checkpoint and not goes_on:
            _keep_name(partial, origin.name)
        sync_tree(partial)
        partial.rename(target)
    finally:
        discard(partial)


def _copy_history(origin: Path, target: Path) -> None:
    source = next(filter(Run.exists, map(Run, origin.parents)), None)
    if source is None or target.exists():
        return
    if origin.is_relative_to(source.meta):  # its own copy, which `code_from` names
        rows = list(
            read_rows(earlier_metrics(source.meta / origin.relative_to(source.meta).parts[0]))
        )
    else:
        rows = list(source.whole_history())
    is_ours = is_checkpoint(origin)
    last = read_record(origin / MANIFEST_FILE, Manifest).step if is_ours else math.inf
    with publishing(target) as partial:
        partial.write_text("".join(f"{json.dumps(row)}\n" for row in rows if row["step"] <= last))


def _copy_origin(origin: Path, target: Path) -> None:
    """Copy a checkpoint or weights, since the source run may prune them at any time."""
    target.mkdir()
    if origin.is_file():
        copy(origin, target / f"weights{origin.suffix}")
        return
    if not is_checkpoint(origin):  # a folder that a script has saved, or a published model
        shutil.copytree(origin, target / "weights", copy_function=copy, ignore=_spare_files)
        return
    for path in filter(Path.is_file, origin.iterdir()):
        copy(path, target / path.name)
    if problem := damage(target):
        raise Refusal(f"init_from: the checkpoint {origin} is damaged: {problem}.")


def _keep_name(folder: Path, name: str) -> None:
    """Give the copy its old name, from which a script may read its step, and link to it."""
    (usual,) = folder.iterdir()
    (folder / "named").mkdir()
    usual.rename(folder / "named" / name)
    usual.symlink_to(f"named/{name}")


def _spare_files(folder: str, names: list[str]) -> set[str]:
    """Return the names to skip in a published model: git's and other frameworks' copies."""
    if not published_in(Path(folder)):
        return set()
    return {".git", ".cache", "tf_model.h5", "flax_model.msgpack", "rust_model.ot"} & {*names}
