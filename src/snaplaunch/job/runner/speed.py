"""Measure an attempt's steps per second."""

from collections.abc import Sequence

from snaplaunch.runs.attempts import NodeRecord


class Speedometer:
    """Uses the first node's reports and that node's clock, so a late read does not skew it."""

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None  # a time, and the step at that time
        self._step = 0
        self._speed: float | None = None

    def read(self, nodes: Sequence[NodeRecord]) -> float | None:
        """Return the mean speed since the end of the first step, which compiles and warms up."""
        node = next((node for node in nodes if node.node == 0 and node.ranks), None)
        if node and (step := _step_of(node)) > self._step:
            self._step = step
            since, first = self._first = self._first or (node.time, step)
            if node.time > since:
                self._speed = (step - first) / (node.time - since)
        return self._speed


def _step_of(node: NodeRecord) -> int:
    """The last step that is complete, or 0 if this attempt has none."""
    heartbeat = node.ranks[0].post
    if heartbeat.training:
        return heartbeat.step if heartbeat.step > heartbeat.start_step else 0
    return max(node.logged_steps, default=0)
