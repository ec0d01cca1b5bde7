"""`snaplaunch fork`: an earlier run's config on the checkout, with that run as `init_from`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.records import read_record
from snaplaunch.config.compose import Composer, Recipe
from snaplaunch.config.overrides import Override, value_of
from snaplaunch.config.resolve import literal
from snaplaunch.job.script_checkpoints import ScriptCheckpoints
from snaplaunch.launcher.reuse.inheritance import Inheritance
from snaplaunch.release.manifest import read_release
from snaplaunch.runs import advice, catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Outcome, Saves
from snaplaunch.runs.output import Output


def folder_of_its_launch(entry: Run, root: Path) -> Path:
    """Return the folder of today's checkout from which the run's relative paths count."""
    recipe = read_record(catalog.first_configured(entry).launch_file, Recipe)
    cwd, project = Path(recipe.cwd), read_release(entry).project
    folder = root / cwd.relative_to(project) if cwd.is_relative_to(project) else cwd
    return folder if folder.is_dir() else root


def forking(
    entry: Run,
    composer: Composer,
    typed: Sequence[Override],
    words: Sequence[str],
    cwd: Path,
    warn: Warn,
) -> Inheritance:
    for key in ("resume", "code_from"):
        if value_of(key, typed):
            raise Refusal(f"A fork is a new run on today's code, so it takes no {key}.")
    start_of = partial(_start_of, typed=typed, warn=warn)
    return Inheritance.of(entry, replace(composer, profile=None), typed, words, cwd, warn, start_of)


def _start_of(run: Run, typed: Sequence[Override], warn: Warn) -> list[Override]:
    """Return the overrides that take the run's newest checkpoint, or none if it has not saved."""
    script = run.spec().script
    script = replace(script, checkpoint=script.checkpoint or value_of("script_checkpoint", typed))
    has_ours = bool(Output(run.output).checkpoint_steps())
    if has_ours or ScriptCheckpoints(run, script).found():
        if not has_ours and value_of("init_weights_only", typed):
            raise Refusal(
                "The script decides what it takes from its checkpoint, and not init_weights_only.",
                "Give it its own flag for that, in script_resume_args or after --.",
            )
        origin = Override("init_from", literal(str(run.path)), "++")
        return [origin, Override("init_weights_only", False, "++")]
    if any(override.key == "init_from" for override in typed):
        return []
    has_trained = any(
        attempt.saves != Saves.WITH_US
        and (attempt.outcome == Outcome.FINISHED or attempt.progressed or attempt.step)
        for attempt in run.history().attempts
    )
    if has_trained and not (script.adapter and script.adapter.follows_loops):
        command = advice.command("fork", run)
        raise Refusal(
            f"{run.path.name} has run, but none of its files is known to be a checkpoint.",
            f"If the script has saved, name that and how it is loaded: {command} "
            "'script_checkpoint=out/*.pt' 'script_resume_args=--resume {checkpoint}'",
            f"To start from the beginning: {command} init_from=null",
        )
    warn(f"{run.path.name} has no checkpoint, so its fork starts where it did.")
    return []
