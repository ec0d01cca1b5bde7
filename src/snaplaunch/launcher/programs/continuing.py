"""Check at launch, as far as possible, how a script will resume after an interruption."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from snaplaunch.checkpoints.manifest import MANIFEST_FILE
from snaplaunch.common.errors import Refusal
from snaplaunch.config.schema import Settings, as_list
from snaplaunch.job.script_checkpoints import PLACEHOLDER, has_wildcard
from snaplaunch.launcher import Warn
from snaplaunch.launcher.source import Source
from snaplaunch.runs import variables
from snaplaunch.runs.spec import JobSpec

_SESSION = r"\bsnaplaunch\b.*\bSession\b"
_FRAMEWORK = r"\b(import|from) +([\w .]+, *)*(lightning|pytorch_lightning|transformers|trl)\b"


def pattern(settings: Settings, folder: str) -> str | None:
    """Return `script_checkpoint`, made relative if it is inside the run, which may be moved."""
    typed, run = settings.script_checkpoint, settings.project_release_dir
    if typed and Path(typed).is_relative_to(run):
        return os.path.relpath(typed, os.path.join(run, folder))
    return os.path.expanduser(typed) if typed else None


def check(spec: JobSpec, source: Source, warn: Warn) -> None:
    """Refuse a new run whose `script_checkpoint` matches already.

    Warn of a chain that seems unable to resume.
    """
    if spec.built_in:
        return
    is_chain = spec.slurm and (spec.slurm.max_links > 1 or spec.slurm.executor == "submitit")
    if checkpoint := spec.script.checkpoint:
        start = source.top / spec.script.folder
        for path in (
            start / name for name in glob.iglob(checkpoint, root_dir=start, recursive=True)
        ):
            name = os.path.relpath(path, source.top)
            if os.path.isabs(checkpoint) or source.holds(name):
                raise Refusal(
                    f"script_checkpoint already matches {path}, from which a new run would go on.",
                    "Have the script save somewhere else. To start from that file, move it and "
                    "name it in init_from.",
                )
    elif is_chain and not seems_to_save_with_us(spec, source):
        warn(
            "each link will run the script from its top, and we know of no way in which it "
            "continues. Name its checkpoints with script_checkpoint, and any arguments that "
            "it needs to load one with script_resume_args."
        )


def note_unused_origin(spec: JobSpec, source: Source, origin: Path, warn: Warn) -> None:
    if spec.built_in or spec.script.checkpoint:
        return
    text = source.code_behind(spec.arguments, spec.script.folder)
    is_read = variables.INIT_FROM in text or re.search(_SESSION, text, re.DOTALL)
    if not is_read and not (
        (origin / MANIFEST_FILE).exists() and seems_to_save_with_us(spec, source)
    ):
        warn(
            f"the script seems not to read ${variables.INIT_FROM}, so init_from may do nothing. "
            "To have it passed as an argument, set script_checkpoint and script_resume_args."
        )


def seems_to_save_with_us(spec: JobSpec, source: Source) -> bool:
    """Guess from its source whether a script saves through a Session or an adapter."""
    text = source.code_behind(spec.arguments, spec.script.folder)
    is_adapted = re.search(_FRAMEWORK, text) and re.search(r"(Trainer|CLI)\b", text)
    return bool(re.search(_SESSION, text, re.DOTALL) or (spec.script.adapter and is_adapted))


def check_trials(trials: Iterable[tuple[Settings, JobSpec]]) -> None:
    """Refuse trials that would load each other's checkpoints."""
    outside: Counter[str] = Counter()
    for settings, spec in trials:
        if spec.script.checkpoint:
            place = Path(os.path.normpath(Path(spec.script.folder, spec.script.checkpoint)))
            is_linked = any(map(place.is_relative_to, settings.env.symlinks_to_create))
            if is_linked or place.is_absolute() or place.parts[0] == "..":
                outside[str(place)] += 1
    for shared, _ in filter(lambda item: item[1] > 1, outside.items()):
        raise Refusal(
            f"Several trials would share the checkpoints {shared}.",
            "Have the script save under a relative path that is not linked, such as output/.",
        )


def check_origin(settings: Settings, origin: Path) -> None:
    """Refuse an `init_from` that could not be put where the script looks."""
    wanted = settings.script_checkpoint
    if not wanted or PLACEHOLDER in str(as_list(settings.script_resume_args)):
        return
    folder, name = os.path.split(wanted)
    if has_wildcard(folder) or (has_wildcard(name) and not origin.match(name)):
        raise Refusal(
            f"init_from: script_checkpoint={wanted} does not tell where to put {origin.name}.",
            f"Pass it to the script with {PLACEHOLDER} in script_resume_args.",
        )
