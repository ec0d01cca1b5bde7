"""Follow the ranks' progress in the node records: how fast it is, and whether it has stopped."""

from collections.abc import Sequence

from snaplaunch.client import Role
from snaplaunch.common import wording
from snaplaunch.runs.attempts import NodeRecord, RankView
from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.spec import JobSpec

_LONGEST_GAP = 2  # a longer one between two polls means that the whole job was suspended


class Watchdog:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._highest: dict[int, tuple[int, ...]] = {}  # each rank's highest ticks, output and exit
        self._most_nodes = self._most_ticks = -1
        self._silence = 0.0

    @property
    def silence(self) -> float:
        """The seconds since the last sign of life."""
        return self._silence

    def check(self, nodes: Sequence[NodeRecord], elapsed: float) -> Failure | None:
        """Return a hang, or None, from the reports `elapsed` seconds after the last check."""
        views = [view for node in nodes for view in node.ranks if view.exit_code is None]
        has_risen = [self._has_risen(view) for node in nodes for view in node.ranks]
        ticks = sum(node.ticks for node in nodes)
        is_alive = any(has_risen) or len(nodes) > self._most_nodes or ticks > self._most_ticks
        self._most_ticks = max(self._most_ticks, ticks)
        self._most_nodes = max(self._most_nodes, len(nodes))
        self._silence = 0 if is_alive else self._silence + min(elapsed, _LONGEST_GAP)
        limit = self._limit(views, has_agents=bool(nodes))
        if limit is None or self._silence < limit:
            return None
        silence = f"no progress for {wording.duration(self._silence)}"
        for node in nodes:
            for view in node.ranks:
                if view.suspended:
                    return Failure(
                        FailureKind.HANG,
                        f"{silence}; the process is suspended",
                        view.rank,
                        node.host,
                    )
        return Failure(FailureKind.HANG, silence)

    def _has_risen(self, view: RankView) -> bool:
        """Whether one of a rank's counters rose. A stale or missed report is no progress."""
        now = view.post.ticks, view.output_bytes, int(view.exit_code is not None)
        before = self._highest.get(view.rank, (-1, -1, 0))
        ticks, output, exits = (new > old for new, old in zip(now, before, strict=True))
        self._highest[view.rank] = tuple(map(max, now, before))
        return ticks or exits or (output and not view.role.sends_heartbeats)

    def _limit(self, views: Sequence[RankView], *, has_agents: bool) -> float | None:
        rules = self._spec.recovery
        strict = rules.step_seconds
        if any(view.in_debugger for view in views):
            return None
        if any(view.suspended for view in views):
            return strict
        if self._spec.built_in or any(view.role.sends_heartbeats for view in views):
            in_step = [view.role.sends_heartbeats and not view.post.busy for view in views]
            busy = not (views and all(in_step))
        elif rules.hang_seconds is None and has_agents:
            return None  # an unchanged script may be silent by design, but its agents must report
        else:
            has_spoken = any(view.output_bytes for view in views)
            busy = not has_spoken or any(view.role == Role.FRAMEWORK for view in views)
        return max(rules.busy_seconds, strict) if busy else strict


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
