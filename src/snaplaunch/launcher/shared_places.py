"""Refuse runs that would write to one place, and so load or overwrite each other's checkpoints."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import Unreadable
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.state import LIVE, status_of
from snaplaunch.slurm.observer import Observer

_FOLDER = r"[-_.]?(dir|directory|folder|path|root)"
_OUTPUT = re.compile(
    rf"[-+]*([\w.]+\.)?(out|output|(out|output|save|work|run|results?|default_root){_FOLDER})", re.I
)
_WAY_OUT = (
    "Have the script save under a relative path that is not linked, such as output/, "
    "which each run has for itself."
)


def check(plan: Plan) -> None:
    runs = [planned for planned in plan.runs if not planned.awaits_draw]
    check_apart(runs)
    for planned in runs:
        _check_fork(planned)
    if checkpoints := {place for planned in runs for place in _checkpoints(planned)}:
        _check_live_runs(plan, checkpoints)


def check_apart(runs: Sequence[PlannedRun]) -> None:
    checkpoints = Counter(place for planned in runs for place in _checkpoints(planned))
    outputs = Counter(output for planned in runs if planned.new for output in {*_outputs(planned)})
    for shared in (place for place, users in checkpoints.items() if users > 1):
        raise Refusal(f"Several trials would share the checkpoints {shared}.", _WAY_OUT)
    for flag, shared in (output for output, users in outputs.items() if users > 1):
        raise Refusal(
            f"Several trials would write to {shared}, which {flag} names.",
            _WAY_OUT,
            "To keep their output on other storage, add env.symlink_output=DIR.",
        )


def _check_fork(planned: PlannedRun) -> None:
    if not (planned.new and (forked := planned.new.identity.forked)):
        return
    before = _words(Run(Path(forked)).spec().arguments)
    for flag, value in _flags_for_output(planned):
        if value in before and (place := _outside(planned, value)):
            raise Refusal(
                f"The fork would write over its run's files in {place}, which {flag} names.",
                f"Give it another folder, as with: -- {flag}=output",
            )


def _check_live_runs(plan: Plan, places: set[str]) -> None:
    home, observer = Path(plan.runs[0].config.settings.experiments_dir), Observer()
    ours = {planned.run.path.resolve() for planned in plan.runs}
    for run in (run for entry in catalog.entries(home) for run in catalog.runs_in(entry)):
        with suppress(Unreadable):
            script = run.spec().script
            place = script.checkpoint and os.path.realpath(
                run.path / script.folder / script.checkpoint
            )
            is_rival = place in places and run.path.resolve() not in ours
            if is_rival and status_of(run, observer).state in LIVE:
                raise Refusal(f"{run.path.name} saves its checkpoints to {place} too.", _WAY_OUT)


def _checkpoints(planned: PlannedRun) -> list[str]:
    pattern = planned.spec.script.checkpoint
    return [place] if pattern and (place := _outside(planned, pattern)) else []


def _outputs(planned: PlannedRun) -> Iterator[tuple[str, str]]:
    """Yield each flag that seems to name an output folder outside the run, with that folder."""
    for flag, value in _flags_for_output(planned):
        if place := _outside(planned, value):
            yield flag, place


def _words(arguments: Sequence[str]) -> list[str]:
    return [part for word in arguments for part in word.split("=", 1)]


def _flags_for_output(planned: PlannedRun) -> list[tuple[str, str]]:
    words = _words(planned.spec.arguments)
    return [pair for pair in pairwise(words) if _OUTPUT.fullmatch(pair[0]) and "${" not in pair[1]]


def _outside(planned: PlannedRun, typed: str) -> str | None:
    """Resolve a script's path if it leads out of the run's folder, else return None."""
    env, run = planned.config.settings.env, planned.run.path
    path = Path(os.path.normpath(run / planned.spec.script.folder / typed))
    if not path.is_relative_to(run):
        return None if str(path) == os.devnull else os.path.realpath(path)
    if any(path.is_relative_to(run / name) for name in env.symlinks_to_create):
        return os.path.realpath(env.project_path / path.relative_to(run))
    return None
