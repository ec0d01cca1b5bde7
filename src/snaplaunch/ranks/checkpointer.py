"""When and how any training loop is saved. A state provider says what is saved."""

import math
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from snaplaunch.checkpoints.manifest import Manifest
from snaplaunch.checkpoints.store import Contents, Retention, Writer
from snaplaunch.checkpoints.team import Team
from snaplaunch.client import SAVING, Client
from snaplaunch.ranks.group import Peers
from snaplaunch.ranks.tracer import Tracer
from snaplaunch.runs.output import Output

_LONG_SECONDS = 1  # a stop must not wait for one more step of this length
_SHARED_SECONDS = 0.25  # between two votes, when steps are faster than that
_MOST_STEPS = 8  # that share a vote
_RECENT_STEPS = 16


@dataclass(frozen=True)
class Policy:
    minutes: float | None
    every: int | None
    milestone_every: int | None
    keep: int

    def is_due(self, step: int) -> bool:
        return any(step % steps == 0 for steps in (self.every, self.milestone_every) if steps)


@dataclass(frozen=True)
class Snapshot:
    """A copy of the state, which can be written while training goes on."""

    contents: Contents
    manifest: Manifest
    parameters: Sequence[torch.Tensor]  # this rank's copies of those that must be finite


class StateProvider(Protocol):
    """The state of one training loop. Every rank calls each method at the same step."""

    def reserve(self) -> Sequence[torch.Tensor]:
        """Raise if the state cannot be saved. Else return the buffers that snapshots will use."""

    def snapshot(self, manifest: Manifest) -> Snapshot | None:
        """Copy the state, and complete its manifest. Return None on a rank that writes no file."""

    def trace(self, tracer: Tracer, step: int) -> None:
        """Show the state to a rehearsal."""


def layout_at(step: int, team: Team, mesh: Any = None, *, final: bool = False) -> Manifest:
    """Return the start of a manifest: this process's layout, sharded only if `mesh` is given."""
    if torch.cuda.is_initialized():
        device = torch.cuda.get_device_name()
    else:
        device = f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    shape, threads = [] if mesh is None else list(mesh.shape), torch.get_num_threads()
    return Manifest(step, team.size, threads, final=final, mesh=shape, device=device)


class Checkpointer:
    """Saves the step that `client` counts. Every rank has one, and calls it at the same steps."""

    def __init__(
        self,
        provider: StateProvider,
        policy: Policy,
        client: Client,
        peers: Peers,
        output: Output,
        check_lock: Callable[[], None],
    ) -> None:
        self._provider, self._policy, self._client, self._peers = provider, policy, client, peers
        self._output = output
        self._writer = Writer(output, Retention(policy.keep, policy.milestone_every), check_lock)
        self._vote = Vote(peers)
        self._has_buffers = False
        self.saved_step = client.step
        self._restart_clock()

    def write_on_all_ranks(self) -> None:
        """Switch to sharded saves. They run beside training, so they get their own gloo group."""
        if self._writer.team.size < self._peers.size:
            self._writer.team = Team(self._peers.new_gloo_group())

    def begin_loop(self) -> None:
        """Forget the step times of an earlier loop, which decide how often the ranks vote."""
        self._vote = Vote(self._peers)

    def between_steps(self, *, final: bool = False, leaving: bool = False) -> int:
        """Save if that is due, and return the signal on which all ranks stop here, or 0.

        `final` saves the end of training. `leaving` is for a loop that ends before that.
        """
        step, status_block = self._client.step, self._client.status_block
        self._writer.raise_if_failed()
        is_late = self._peers.rank == 0 and time.monotonic() > self._deadline
        stop, is_late = self._vote.vote(status_block.stop_signal(), is_late)
        if (tracer := Tracer.of_this_rank()) and not leaving:
            return self._rehearse(tracer, final) or stop
        must_wait = final or leaving or bool(stop)
        if must_wait or is_late or self._policy.is_due(step):
            self.save(final=final, wait=must_wait)
        elif step != self.saved_step and not self._has_buffers:  # optimizers now have their state
            with self._pause():
                self._writer.warm(self._provider.reserve())
            self._has_buffers = True
        return stop

    def _rehearse(self, tracer: Tracer, final: bool) -> int:
        step = self._client.step
        if not tracer.has_noted(step):
            self._provider.trace(tracer, step)
        if final or tracer.is_halfway(self._client.max_steps):
            self.save(final=final)
            tracer.has_saved |= not final
        if tracer.is_over:
            self._client.status_block.request_stop(signal.SIGTERM)
        return signal.SIGTERM if tracer.is_over else 0

    def save(self, *, final: bool = False, wait: bool = True, again: bool = False) -> None:
        """Save this step unless it is saved already. `again` replaces that checkpoint."""
        step = self._client.step
        if (tracer := Tracer.of_this_rank()) and tracer.has_saved:
            return
        with self._pause():
            self._writer.wait()  # the last snapshot must be out of the buffers
            if again or step != self.saved_step:
                if snapshot := self._provider.snapshot(layout_at(step, self._peers, final=final)):
                    self._writer.start(snapshot.contents, snapshot.manifest, snapshot.parameters)
                self._has_buffers = True
            elif final and self._peers.rank == 0 and self._output.checkpoint(step).is_dir():
                self._writer.mark_final(step)
            self.saved_step = step
            self._restart_clock()
            if wait:
                self._writer.wait()
                self._peers.barrier()  # no rank leaves before the checkpoint is safe

    def wait(self) -> None:
        """Wait for this rank's write in the background, and raise its error if it failed."""
        self._writer.wait()

    def _pause(self) -> AbstractContextManager[None]:
        self._client.beat(busy=True)
        return self._client.status_block.doing(SAVING)

    def _restart_clock(self) -> None:
        self._deadline = time.monotonic() + 60 * (self._policy.minutes or math.inf)


class _Ballot(NamedTuple):
    stop_signal: float
    overdue: float
    longest_step: float  # of the recent ones, in seconds
    waits: float  # whether its rank waits for the result before the next step


class Vote:
    """The ranks' vote on a stop or a save. It is sent during the next step; fast steps share one.

    A rank that has lately seen a long step waits for the result instead. If all did, which their
    ballots tell, they act on it at once. So even the first long step is not followed by another.
    """

    def __init__(self, group: Peers) -> None:
        self._group = group
        self._calls = self._last_call = self._next_call = 0
        self._last_time = time.monotonic()
        self._lengths = deque([math.inf], _RECENT_STEPS)  # the first steps count as long
        self._longest_of_all = math.inf
        self._under_way: Callable[[], list[list[float]]] | None = None

    def vote(self, stop_signal: int, overdue: bool) -> tuple[int, bool]:
        """Return the stop signal that any rank got, and whether a timed save is due on any."""
        if self._group.size == 1:
            return stop_signal, overdue
        now = time.monotonic()
        self._lengths.append(now - self._last_time)
        self._calls, self._last_time = self._calls + 1, now
        # A ballot cast just before a save would call for that save again.
        if self._under_way and any(result := self._count()):
            return result
        if self._calls < self._next_call:
            return 0, False
        longest = max(self._lengths)
        waits = max(longest, self._longest_of_all) >= _LONG_SECONDS
        self._under_way = self._group.start_exchange(*_Ballot(stop_signal, overdue, longest, waits))
        self._last_call = self._calls
        if waits and all(ballot.waits for ballot in self._ballots()):
            return self._count()
        return 0, False

    def _ballots(self) -> list[_Ballot]:
        assert self._under_way
        return [_Ballot(*values) for values in self._under_way()]

    def _count(self) -> tuple[int, bool]:
        highest = _Ballot(*map(max, zip(*self._ballots(), strict=True)))
        self._under_way, self._longest_of_all = None, highest.longest_step
        gap = int(_SHARED_SECONDS / max(highest.longest_step, 1e-6))
        self._next_call = self._last_call + min(gap, _MOST_STEPS)
        return int(highest.stop_signal), bool(highest.overdue)
