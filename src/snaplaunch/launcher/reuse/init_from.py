"""`init_from`: the checkpoint or the weights that a new run starts from."""

import hashlib
import os
from pathlib import Path

from snaplaunch.checkpoints.manifest import is_checkpoint
from snaplaunch.checkpoints.weight_files import published_in
from snaplaunch.common.errors import Refusal
from snaplaunch.config.files import read_frozen
from snaplaunch.config.resolve import absolute
from snaplaunch.config.schema import Settings
from snaplaunch.job.init_copy import newest_checkpoint
from snaplaunch.launcher.programs.script import check_script_origin
from snaplaunch.launcher.sources.code import CodeSource
from snaplaunch.runs import advice, catalog, variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Identity, Parent


def find_origin(settings: Settings, source: CodeSource) -> Path:
    """Return the path that `init_from` names.

    A trial added to a sweep uses the sweep's copy, if there is one.
    """
    typed = str(settings.init_from)
    path = absolute(typed, source.cwd)
    if (copied := shared_copy(Run(source.top), settings)).is_dir():
        path = next(copied.glob("weights*"), copied).resolve()
    is_scripts_own = settings.script_checkpoint and path.is_dir() and not Run(path).meta.exists()
    if path.is_file() or is_checkpoint(path) or is_scripts_own or _is_published(path):
        return path
    run = _named_run(typed, path, Path(settings.experiments_dir))
    return newest_checkpoint(run, settings.script_checkpoint)


def check_it_is_loaded(origin: Path, settings: Settings) -> None:
    """Refuse a script's own checkpoint if the same script would no longer be told of it."""
    old = next(filter(Run.exists, map(Run, origin.parents)), None)
    if old is None or is_checkpoint(origin) or origin.is_relative_to(old.meta):
        return
    config = read_frozen(old.config)
    is_same = (config.get("hydra_app") or config.get("script")) == settings.program
    is_told = settings.script_checkpoint or settings.init_weights_only
    if is_same and config.get("script_checkpoint") and not is_told:
        raise Refusal(
            f"{old.path.name} resumes through script_checkpoint. Without that key, "
            f"{settings.program} would start over.",
            f"If it reads ${variables.INIT_FROM} by itself, add init_weights_only=true.",
            f"Otherwise go on with all of that run's settings: {advice.command('fork', old)}",
        )


def _named_run(typed: str, path: Path, experiments_dir: Path) -> Run:
    try:
        return catalog.find(typed, experiments_dir)
    except Refusal as refusal:
        if path.is_dir():
            raise Refusal(
                f"init_from: {path} is no run or checkpoint, and holds no model.safetensors.",
                "Name the file that holds the weights.",
            ) from refusal
        if "/" not in typed or catalog.knows(typed, experiments_dir):
            raise
        raise Refusal(
            f"init_from: there is no {path}, and no run of that name.",
            "For a model of the Hub, download it and name its folder.",
        ) from refusal


def _is_published(folder: Path) -> bool:
    """Whether a folder holds a published model.

    A run never does, even with such a file in its code.
    """
    return not Run(folder).meta.exists() and bool(published_in(folder))


def shared_copy(sweep: Run, settings: Settings) -> Path:
    """Return the path of the copy that a sweep's trials with this `init_from` share."""
    name = hashlib.sha256(os.fsencode(settings.init_from or "")).hexdigest()[:12]
    return sweep.meta / f"init_{name}"


def inherited_origin(identity: Identity, settings: Settings) -> Path | None:
    """Return the old run's copy of the same `init_from`, since the original may have changed."""
    if identity.code_from:
        old = catalog.first_configured(Run(Path(identity.code_from)))
        if old.init_copy and read_frozen(old.config).get("init_from") == settings.init_from:
            return old.init_copy.resolve()
    return None


def check_later_origin(settings: Settings, parent: Parent) -> None:
    """Check an `init_from` that does not exist yet, as far as that is possible."""
    if settings.program:
        check_script_origin(settings, Path(parent.path, parent.init or "."))
        return
    steps = Run(Path(parent.path)).history().submission.max_steps or 0
    if (
        parent.init == "."
        and not settings.init_weights_only
        and steps >= settings.training.max_steps
    ):
        raise Refusal(
            f"{Path(parent.path).name} will end at step {steps}, which leaves nothing to do for "
            f"training.max_steps={settings.training.max_steps}.",
            "Raise training.max_steps, or start at step 0 with init_weights_only=true.",
        )
