"""Find runs and sweeps in `experiments_dir`. The folder itself is the only index."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.common.records import names_in, read_if_whole
from snaplaunch.common.wording import some
from snaplaunch.runs import advice
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History, Identity


def entries(experiments_dir: Path) -> list[Run]:
    """The runs and sweeps in a folder, damaged ones included."""
    names = sorted(name for name in names_in(experiments_dir) if not name.startswith("."))
    return [run for run in (Run(experiments_dir / name) for name in names) if run.may_exist()]


def runs_in(entry: Run) -> list[Run]:
    """A sweep's trials, or the run itself."""
    return entry.trial_runs() or [entry]


def configured_in(entry: Run) -> list[Run]:
    """Like `runs_in`, without the trials of a search that have no config."""
    if not (runs := list(filter(_has_config, runs_in(entry)))):
        raise Refusal(without_config(entry))
    return runs


def first_configured(entry: Run) -> Run:
    """Return the first of `configured_in`, without reading the others."""
    if (run := next(filter(_has_config, runs_in(entry)), None)) is None:
        raise Refusal(without_config(entry))
    return run


def _has_config(run: Run) -> bool:
    identity = read_if_whole(run.identity_file, Identity)
    return identity is None or identity.has_config


def without_config(trial: Run) -> str:
    refusal = trial.identity().refusal
    why = f"its point was refused. {refusal}" if refusal else "its point has not been drawn."
    return f"{trial.path.name} has no config: {why}"


def find(reference: str, experiments_dir: Path) -> Run:
    """The run, sweep or trial with this path, name, unique prefix or job id."""
    if not reference.strip("/"):
        raise Refusal("An empty word names no run.")
    for path in (Path(reference).expanduser(), experiments_dir / reference):
        if Run(path).may_exist():
            return Run(path.resolve())
    top = {entry.path.name: entry for entry in entries(experiments_dir)}
    if re.fullmatch(r"[0-9_]+", reference) and not _matching(reference, top):
        for run in (run for entry in top.values() for run in runs_in(entry)):
            history = read_if_whole(run.history_file, History) or History()
            if any(reference in submission.job_ids for submission in history.submissions):
                return Run(run.path.resolve())
    head, _, tail = reference.rstrip("/").partition("/")
    if head and tail and _matching(head, top):
        trials = {
            trial.path.name: trial for trial in _pick(head, top, experiments_dir).trial_runs()
        }
        return _pick(tail, trials, experiments_dir / head)
    if not _matching(reference, top):
        top |= {
            f"{name}/{trial.path.name}": trial
            for name, entry in top.items()
            for trial in entry.trial_runs()
        }
    return _pick(reference.rstrip("/"), top, experiments_dir)


def find_original(reference: str, experiments_dir: Path) -> Run:
    """Like `find`, for a run to launch from or to wait for, which a fetched copy cannot be."""
    return advice.check_is_here(find(reference, experiments_dir))


def matching(pattern: str, experiments_dir: Path) -> list[Run]:
    """The runs and sweeps that a glob names or, with a slash in it, the trials."""
    head, _, tail = pattern.rstrip("/").partition("/")
    found = [entry for entry in entries(experiments_dir) if _fits(entry.path.name, head)]
    if tail:
        found = [
            trial for entry in found for trial in entry.trial_runs() if _fits(trial.path.name, tail)
        ]
    return [Run(run.path.resolve()) for run in found]


def _fits(name: str, pattern: str) -> bool:
    """Whether a name matches a glob, with or without its hash, or starts with a plain word."""
    forms = (name, name.rpartition("-")[0])
    return name.startswith(pattern) or any(fnmatchcase(form, pattern) for form in forms)


def knows(reference: str, experiments_dir: Path) -> bool:
    """Whether the name of any run or sweep begins with the first part of `reference`."""
    head = reference.partition("/")[0]
    return bool(head) and any(
        entry.path.name.startswith(head) for entry in entries(experiments_dir)
    )


def _matching(prefix: str, candidates: dict[str, Run]) -> list[str]:
    if prefix in candidates:
        return [prefix]
    # An experiment's whole name beats longer names that begin with it.
    whole = [name for name in candidates if name.rpartition("-")[0] == prefix]
    return whole or [name for name, run in candidates.items() if run.path.name.startswith(prefix)]


def _pick(prefix: str, candidates: dict[str, Run], where: Path) -> Run:
    matches = _matching(prefix, candidates)
    if len(matches) > 1:
        raise Refusal(f"{prefix} matches several runs: {some(matches, 10)}.", "Type more of it.")
    if not matches:
        raise Refusal(f"There is no run {prefix} in {where}.", did_you_mean(prefix, candidates))
    return Run(candidates[matches[0]].path.resolve())
