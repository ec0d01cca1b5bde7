"""`init_from`: the checkpoint or the weights that a new run starts from."""

import hashlib
import os
from pathlib import Path

from snaplaunch.checkpoints.manifest import MANIFEST_FILE, STATE_FILE, Manifest, damage
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import Unreadable, read_record
from snaplaunch.config.files import read_frozen
from snaplaunch.config.resolve import absolute
from snaplaunch.config.schema import Settings
from snaplaunch.release.copying import copy
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.output import Output


def find_origin(settings: Settings, cwd: Path, root: Run | None) -> Path | None:
    """`root` is the sweep that a trial joins, which may have a copy already."""
    if settings.init_from is None:
        if settings.init_weights_only:
            raise Refusal("init_weights_only=true needs init_from.")
        return None
    path = absolute(settings.init_from, cwd)
    if root and (copied := shared_copy(root, settings)).is_dir():
        path = next(copied.glob("weights*"), copied)
    if path.is_file():
        if settings.script is None and not _holds_weights(path):
            raise Refusal(
                f"init_from: {path} is neither a .safetensors file nor one of torch.save."
            )
        return path
    if not (path / STATE_FILE).exists():
        path = _newest_checkpoint(catalog.find(settings.init_from, Path(settings.experiments_dir)))
    step, last = read_record(path / MANIFEST_FILE, Manifest).step, settings.training.max_steps
    if settings.script is None and not settings.init_weights_only and step >= last:
        raise Refusal(
            f"{path} is at step {step}, which leaves nothing to do for training.max_steps={last}.",
            "Raise training.max_steps, or start at step 0 with init_weights_only=true.",
        )
    return path


def seed_warnings(settings: Settings, origin: Path | None) -> list[str]:
    """Warn if the built-in loop goes on from a run that had another seed."""
    if origin is None or settings.script is not None:
        return []
    sources = [folder for folder in origin.parents[:3] if Run(folder).exists()]
    try:
        seed = read_frozen(Run(sources[0]).config)["training"]["seed"] if sources else None
    except Unreadable:
        return []
    if seed in (None, settings.training.seed):
        return []
    return [
        f"{sources[0].name} had another seed. If the data is split at random, validation will "
        f"now hold samples that it trained on. To keep the split, add training.seed={seed}."
    ]


def _holds_weights(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".safetensors" or file.read(2).startswith((b"PK", b"\x80"))


def _newest_checkpoint(source: Run) -> Path:
    output = Output(source.output)
    for step in reversed(output.checkpoint_steps()):
        if damage(output.checkpoint(step)) is None:
            return output.checkpoint(step)
    raise Refusal(
        f"init_from: {source.path} has no whole checkpoint.",
        "Name a run or a trial that has one, or a file. To start afresh, leave init_from out.",
    )


def shared_copy(sweep: Run, settings: Settings) -> Path:
    """Where a sweep keeps its one copy for all trials with this `init_from`."""
    name = hashlib.sha256(os.fsencode(settings.init_from or "")).hexdigest()[:12]
    return sweep.meta / f"init_{name}"


def copy_origin(origin: Path, target: Path) -> None:
    """The source may prune its checkpoint at any time, so the run keeps a copy."""
    target.mkdir()
    if origin.is_file():
        copy(origin, target / f"weights{origin.suffix}")
        return
    for name in (MANIFEST_FILE, STATE_FILE):
        copy(origin / name, target / name)
    if problem := damage(target):
        raise Refusal(f"init_from: the checkpoint {origin} is damaged: {problem}.")
