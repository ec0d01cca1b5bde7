"""An attempt's steps a second."""

from collections.abc import Sequence

from snaplaunch.runs.attempts import NodeRecord


class Speedometer:
    """It goes by the first node's reports and that node's clock, however late they are read."""

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None  # a time, and the step at that time
        self._step = 0
        self._speed: float | None = None

    def read(self, nodes: Sequence[NodeRecord]) -> float | None:
        """The mean from the end of the first step, which compiles and warms up, to the latest."""
        node = next((each for each in nodes if each.node == 0 and each.ranks), None)
        if node and (step := _step_of(node)) > self._step:
            self._step = step
            since, first = self._first = self._first or (node.time, step)
            if node.time > since:
                self._speed = (step - first) / (node.time - since)
        return self._speed


def _step_of(node: NodeRecord) -> int:
    """The last step that is complete, or 0 if this attempt has none."""
    post = node.ranks[0].post
    if post.training:
        return post.step if post.step > post.start_step else 0
    return max(node.logged_steps, default=0)
