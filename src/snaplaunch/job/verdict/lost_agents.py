"""Why an agent ended without its last report, from the output of srun and the agents."""

import re
from collections.abc import Sequence

from snaplaunch.runs.attempts import NodeRecord
from snaplaunch.runs.failures import Failure, FailureKind, kind_from_text
from snaplaunch.slurm.commands import OUTAGE

LOST_TASK = re.compile(r"(?m)^srun: error: (\S+): tasks? [\d,-]+: (.*)$")
_NOT_LAUNCHED = re.compile(r"srun: error: Task launch for \S+ failed on node (\S+): (.*)")


def lost_agent(status: int, nodes: Sequence[NodeRecord], said: str) -> Failure:
    task = LOST_TASK.search(said)
    host = task[1] if task else next((node.host for node in nodes if not node.ended), None)

    def failure(kind: FailureKind, message: str, host: str | None = host) -> Failure:
        return Failure(kind, message, host=host, details=said)

    if kind_from_text(said) == FailureKind.OOM:
        return failure(FailureKind.OOM, "Slurm killed the step for lack of memory")
    if launch := _NOT_LAUNCHED.search(said):
        return failure(FailureKind.NODE, f"srun could not start there: {launch[2]}", launch[1])
    if not nodes and (OUTAGE.search(said) or "Unable to confirm allocation" in said):
        return failure(FailureKind.NODE, "srun could not have Slurm confirm the job", None)
    for line in said.splitlines():
        if (of_line := failure(FailureKind.SETUP, f"the agent failed: {line}")).is_of_storage:
            return of_line
    if not nodes and 0 < status < 128:
        reason = said.strip().partition("\n")[0] or "see the log"
        return failure(FailureKind.SETUP, f"the agents could not start: {reason}")
    how = task[2].strip() if task else f"status {status}"
    return failure(FailureKind.NODE, f"the agent was lost ({how})")
