"""Keep a run's jobs off the nodes that fail it, for as long as those can be spared.

Other nodes may go out of service while the jobs wait, and then nothing of ours is running. So a
short job, the *review*, is kept in the queue to decide afresh.
"""

import shlex
import sys
from collections import Counter
from collections.abc import Sequence

from snaplaunch.runs.failures import FailureKind
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Action, Attempt, History, Submission
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.slurm.commands import NO_SUCH_NODES, Slurm, SlurmError, flags
from snaplaunch.slurm.observer import Observer

REVIEW = "snaplaunch-review"
_FAILURES_TO_AVOID_A_NODE = 2
_NOT_FOR_A_REVIEW = ("signal", "mail-type", "exclusive", "time-min", "deadline")


def _failed_node(attempt: Attempt) -> str | None:
    """Return the Slurm node on which the attempt failed, or None, as for a local run."""
    host = attempt.failure.host if attempt.failure and attempt.owner.job_id else None
    return host if host in attempt.hosts else None


def _bad_nodes(history: History) -> list[str]:
    """Return the nodes that are broken, were left or failed repeatedly, the latest first."""
    counts: Counter[str] = Counter()
    for attempt in reversed(history.attempts):
        if attempt.failure and (host := _failed_node(attempt)):
            if attempt.failure.is_of_hardware or attempt.action == Action.MOVE:
                counts[host] += _FAILURES_TO_AVOID_A_NODE
            elif attempt.failure.kind == FailureKind.NODE:
                counts[host] += 1
    return [host for host, count in counts.items() if count >= _FAILURES_TO_AVOID_A_NODE]


def _moves(history: History) -> list[Attempt]:
    return [attempt for attempt in history.current_attempts if attempt.action == Action.MOVE]


def _broken_nodes(history: History) -> list[str]:
    """Return the nodes that this submission left for a hardware fault, which outrank suspects."""
    moves = (
        attempt for attempt in _moves(history) if attempt.failure and attempt.failure.is_of_hardware
    )
    return list(filter(None, map(_failed_node, moves)))


def left_nodes(history: History) -> list[str]:
    """Return the broken nodes, and the node that the run last left."""
    latest = filter(None, map(_failed_node, _moves(history)[-1:]))
    return list(dict.fromkeys([*_broken_nodes(history), *latest]))


def can_spare(host: str, history: History, spec: SlurmSpec) -> bool:
    """Whether a link could run without this node too. True if Slurm's answer is unclear."""
    hosts = [*_broken_nodes(history), host]
    return "nodelist" not in spec.sbatch_options and _fits(spec, hosts) is not False


def _fits(spec: SlurmSpec, hosts: Sequence[str]) -> bool | None:
    """Whether Slurm accepts a link without `hosts`. None if unknown, as with a full queue."""
    try:
        Slurm().try_out(spec.sbatch_options | ({"exclude": _listed(spec, hosts)} if hosts else {}))
    except SlurmError as error:
        return False if NO_SUCH_NODES.search(str(error)) else None
    return True


def _listed(spec: SlurmSpec, hosts: Sequence[str]) -> str:
    return ",".join(filter(None, [spec.sbatch_options.get("exclude"), *hosts]))


def excluded_nodes(history: History, spec: SlurmSpec, *, waits: bool = False) -> str | None:
    """The user's `--exclude` list with the bad nodes that can be spared, or None if none is bad.

    With `waits`, nodes that the run left stay on it, since others may soon be back in service.
    They also stay during maintenance, when no node is in service.
    """
    bad = _bad_nodes(history)
    if not bad or "nodelist" in spec.sbatch_options:
        return None
    spared = left_nodes(history) if waits or _fits(spec, []) is False else []
    for host in bad:
        if host not in spared and _fits(spec, [*spared, host]):
            spared.append(host)
    return _listed(spec, spared)


def avoid(run: Run, spec: SlurmSpec, history: History, *, waits: bool) -> None:
    """Set what the run's waiting jobs exclude, and when that is reviewed."""
    if (excluded := excluded_nodes(history, spec, waits=waits)) is None:
        return
    observer, submission = Observer(), history.submission
    slurm, jobs = observer.slurm_of(submission), observer.live_jobs(submission) or []
    for job in (job for job in jobs if job.state != "RUNNING"):
        slurm.update(job.id, ExcNodeList=excluded)
    earlier = reviews(run, submission, observer)
    if jobs and excluded != _listed(spec, []):
        queue_review(run, spec, hours=6 if history.open_attempt else 1)
    slurm.cancel(earlier)


def queue_review(run: Run, spec: SlurmSpec, hours: int) -> None:
    """Queue the review job. It asks for a node as a link does, as a site may refuse others."""
    options = {k: v for k, v in spec.sbatch_options.items() if k not in _NOT_FOR_A_REVIEW}
    options |= {"job-name": REVIEW, "nodes": "1", "time": "5", "begin": f"now+{hours}hours"}
    command = [sys.executable, "-I", "-S", str(run.release_root().runner), "review", str(run.path)]
    options |= {"chdir": str(run.path), "output": "/dev/null", "export": "ALL"}
    Slurm().submit(["sbatch", "--parsable", *flags(options), f"--wrap={shlex.join(command)}"])


def reviews(run: Run, submission: Submission, observer: Observer) -> list[str]:
    return [job.id for job in observer.jobs_named(REVIEW, run, submission)]


def review(run: Run) -> None:
    if spec := run.spec().slurm:
        avoid(run, spec, run.history(), waits=False)
