"""What an attempt shows to be wrong with how a script was launched, and how to fix that."""

import os
import re
import shlex
import signal
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from snaplaunch.common.records import read_if_whole
from snaplaunch.job.script_checkpoints import ScriptCheckpoints
from snaplaunch.job.verdict.judging import Evidence
from snaplaunch.release.manifest import Release
from snaplaunch.runs.failures import NOT_RELEASED, Failure
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Saves
from snaplaunch.runs.spec import JobSpec


def with_keys(run: Run, spec: JobSpec, evidence: Evidence, saves: Saves) -> Iterator[str]:
    """Yield a sentence for each `script_*` key that did not work."""
    script, views = spec.script, [view for view, _ in evidence.views]
    if name := spec.script_signal:
        number = signal.Signals[name]
        deaths = (-number, 128 + number) if script.shell else (-number,)
        if any(view.told_to_stop and view.exit_code in deaths for view in views):
            yield (
                f"The script died of {name}, its script_signal, and had no time to save. "
                "Give it a handler for that signal, or resume with script_signal=null."
            )
    has_run = any(view.exit_code == 0 or view.told_to_stop for view in views)
    if has_run and saves == Saves.BY_ITSELF and not ScriptCheckpoints(run, script).found():
        yield (
            f"script_checkpoint={script.checkpoint} matches nothing in {run.path / script.folder}, "
            "so the script would start over. If it has saved elsewhere, resume with that glob."
        )
    if has_run and script.metrics and not any(node.logged_steps for node in evidence.nodes):
        yield "No line of the script's output gave a number for script_metrics."


def with_unreleased_file(run: Run, spec: JobSpec, failure: Failure) -> Failure:
    """Add how to link a missing file to the failure's message, if the checkout has that file."""
    missed = re.search(r"FileNotFoundError|No such file or directory", failure.message)
    release = missed and read_if_whole(run.release_file, Release)
    if not release:
        return failure
    # Libraries word this as they like, so any quoted text or other word may be the path.
    quoted = re.findall(r"'([^']+)'", failure.message)
    words = [word.strip("\"'.,:") if word[0] != "." else word for word in failure.message.split()]
    start = run.path / spec.script.folder
    for name in (os.path.relpath(start / word, run.path) for word in (*quoted, *words)):
        is_there = not name.startswith("..") and os.path.exists(f"{release.project}/{name}")
        if is_there and not os.path.exists(run.path / name):
            break
    else:
        return failure
    # Link as much as the run lacks, since the files beside this one may be needed next.
    parts = [*reversed(Path(name).parents), Path(name)]
    lacking = next((part for part in parts if not os.path.lexists(run.path / part)), name)
    linked = (os.path.relpath(link, release.project) for link in release.imports.linked)
    links = [*(link for link in linked if (run.path / link).is_symlink()), str(lacking)]
    override = shlex.quote(f"env.symlinks_to_create=[{','.join(links)}]")
    return replace(failure, message=f"{failure.message.strip()}. {NOT_RELEASED}: {override}")
