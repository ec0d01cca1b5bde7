"""Keep a run's jobs off the nodes that fail it, for as long as those can be spared.

The list is made afresh as each attempt starts, as each link ends, and at each resume.
"""

from collections import Counter
from collections.abc import Sequence

from snaplaunch.runs.failures import FailureKind
from snaplaunch.runs.history import Action, Attempt, History
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.slurm.commands import NO_SUCH_NODES, Slurm, SlurmError

_FAILURES_TO_AVOID_A_NODE = 2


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


def excluded_nodes(history: History, spec: SlurmSpec) -> str | None:
    """Return the user's `--exclude` list with the bad nodes that can be spared.

    Return None if there is no bad node, or if the user has chosen the nodes.
    """
    bad, left = _bad_nodes(history), left_nodes(history)
    if not bad or "nodelist" in spec.sbatch_options:
        return None
    if _fits(spec, []) is False:  # as in maintenance. The job fitted without these when it left
        return _listed(spec, left)
    spared: list[str] = []
    for host in dict.fromkeys([*left, *bad]):
        fits = _fits(spec, [*spared, host])
        if fits or (fits is None and host in left):
            spared.append(host)
    return _listed(spec, spared)
