"""Start the agents of one attempt, and watch over them until they end."""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from snaplaunch.client import Role
from snaplaunch.common import descendants
from snaplaunch.common.backoff import Backoff, scaled
from snaplaunch.common.records import write_record
from snaplaunch.common.terminal import write_all
from snaplaunch.job.exchange import Exchange, report_pace
from snaplaunch.job.runner.console import Console
from snaplaunch.job.runner.watchdog import Speedometer, Watchdog
from snaplaunch.job.verdict.judging import LOST_TASK, lost_agent
from snaplaunch.runs import variables
from snaplaunch.runs.attempts import NodeRecord, RankView, Stop
from snaplaunch.runs.failures import Failure
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Attempt, GpuUse, Progress
from snaplaunch.runs.lock import Lock
from snaplaunch.runs.output import Output
from snaplaunch.runs.packs import Slot
from snaplaunch.runs.spec import JobSpec
from snaplaunch.slurm.srun import srun_command

_AGENT_TIMEOUT = 30  # seconds that agents get to end once they are told to
_CHECK_SECONDS = 0.2
# Seconds after a request to stop at which ranks that are still starting are aborted. A script may
# be in a long step of a loop of its own, and not have shown that.
_BUILT_IN_GRACE, _SESSION_GRACE = 3, 15


def agent_command(run: Run, spec: JobSpec, attempt: int, use_srun: bool) -> list[str]:
    entry = str(run.release_root().runner)
    agent = [sys.executable, "-I", "-S", entry, "agent", str(run.path), str(attempt)]
    srun = srun_command(spec, shares_job=Slot.current() is not None)
    return [*srun, *agent, "--srun"] if use_srun else agent


@dataclass
class Supervisor:
    run: Run
    spec: JobSpec
    attempt: Attempt
    console: Console
    requests: Callable[[], list[Stop]]  # returns the requests to stop, and reads the run's folder
    signals: list[int]
    lock: Lock
    noticed: Failure | None = None

    def __post_init__(self) -> None:
        self.folder = Exchange(self.run.attempt(self.attempt.number).path, self.lock, self._send)
        self._agents: subprocess.Popen[bytes] | None = None
        self._watchdog = Watchdog(self.spec)
        self._stop_since: float | None = None
        self._abort_since: float | None = None
        self._stderr_tail = b""
        self._nodes: dict[int, NodeRecord] = {}  # the latest that could be read
        self._signals_seen = 0
        self._speedometer = Speedometer()

    def watch(self, use_srun: bool, environment: Mapping[str, str]) -> None:
        older = descendants.of(os.getpid())  # such as the `tee` that reads our output
        descendants.adopt_orphans()
        agents = self._agents = self._start_agents(use_srun, environment)
        assert agents.stdout
        assert agents.stderr
        readers: dict[int, Callable[[bytes], None]] = {
            agents.stdout.fileno(): self.console.write,
            agents.stderr.fileno(): self._take_errors,
        }
        # Locally, a launch could put another run at this path within a fraction of a second.
        checks = Backoff(2, 2) if use_srun else Backoff(0.1, 0.1)
        reports = report_pace(self.spec, use_srun)
        self.folder.on_news = reports.reset
        last_check = time.monotonic()
        try:
            while agents.poll() is None:
                _pump(readers, 0.05)
                now = time.monotonic()
                if checks.is_due() or len(self.signals) > self._signals_seen:
                    self._poll(self._check_run, now)
                if reports.is_due():
                    self._poll(self._read_reports, now)
                if now >= last_check + _CHECK_SECONDS:
                    self._poll(partial(self._check_ranks, elapsed=now - last_check), now)
                    last_check = now
                if self._abort_since and now > self._abort_since + _AGENT_TIMEOUT:
                    _end(agents)
        finally:
            descendants.kill_all(spare=older)
        while _pump(readers, 0):
            pass
        self._agents = None
        with agents:  # closes the pipes
            self.lock.check()
        self.folder.refresh()
        nodes = self.folder.node_records()
        self._take_progress(nodes)
        # When a node fails, srun may exit with 0, and before Slurm's signal has come.
        is_lost = agents.returncode or not nodes or not all(node.ended for node in nodes)
        if is_lost and not self.folder.stops():
            said = self._stderr_tail.decode(errors="replace")
            self.noticed = self.noticed or lost_agent(agents.returncode, nodes, said)

    def _start_agents(
        self, use_srun: bool, environment: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        with ExitStack() as stack:
            inherited = []
            if self.spec.ranks == 1 and not use_srun and self.console.has_keyboard():
                inherited.append(keyboard := os.dup(0))
                stack.callback(os.close, keyboard)
                environment = {**environment, variables.KEYBOARD: str(keyboard)}
            # A packed job outlives a killed runner. At SIGTERM, srun kills its step.
            end_with_us = partial(descendants.signal_at_parents_death, signal.SIGTERM)
            agents = subprocess.Popen(
                agent_command(self.run, self.spec, self.attempt.number, use_srun),
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=inherited,
                start_new_session=not use_srun,  # Ctrl-C comes to the runner alone
                preexec_fn=end_with_us if self.attempt.owner.shares_job else None,  # noqa: PLW1509 (it takes no lock)
            )
        assert agents.stdin
        os.set_blocking(agents.stdin.fileno(), False)
        return agents

    def _send(self, message: bytes) -> None:
        if self._agents and self._agents.stdin:
            write_all(self._agents.stdin.fileno(), message)

    def _take_errors(self, data: bytes) -> None:
        data = self.folder.receive(data, pass_on=True)
        self.console.write(data)
        self._stderr_tail = (self._stderr_tail + data)[-4096:]
        if LOST_TASK.search(data.decode(errors="replace")) and not self.folder.is_stopping():
            self.folder.flag("abort")

    def _poll(self, step: Callable[[float], None], now: float) -> None:
        """Run one polling step, and note any file system error. A lasting one shows as a hang."""
        try:
            step(now)
        except OSError as error:
            self.folder.note_fault(error)
            self._note_trouble(f"Cannot read {self.run.path}: {error.strerror}.")

    def _check_run(self, now: float) -> None:
        self._signals_seen = len(self.signals)
        if not self.lock.in_place():
            self._kill_ranks(now)
            return
        for stop in self.requests():
            self.folder.request_stop(stop)

    def _kill_ranks(self, now: float) -> None:
        """Kill the ranks at once. The run is no longer ours, so they must not even save."""
        self.folder.flag("kill")
        self._abort_since = self._abort_since or now

    def _read_reports(self, now: float) -> None:
        if not self.lock.held():
            self._kill_ranks(now)
            return
        self.folder.refresh()
        self._nodes |= {node.node: node for node in self.folder.node_records()}
        self.console.show(self._take_progress(list(self._nodes.values())))

    def _check_ranks(self, now: float, elapsed: float) -> None:
        if self._abort_since:
            return
        nodes = list(self._nodes.values())
        if hang := self._watchdog.check(nodes, elapsed):
            self.noticed = hang
            self.attempt = replace(self.attempt, hung_since=time.time() - self._watchdog.silence)
            self.folder.flag("hang")
        if self.folder.names() & {"abort", "hang"}:
            self._abort_since = now
        elif stops := self.folder.stops():
            self._follow_stop(stops[-1], nodes, now)

    def _follow_stop(self, stop: Stop, nodes: Sequence[NodeRecord], now: float) -> None:
        if self._stop_since is None:
            self._stop_since = now
            hint = " Ctrl-\\ quits without saving." if stop.signal == signal.SIGINT else ""
            self.console.note(f"asked to stop ({stop.reason}).{hint}")
        views = [view for node in nodes for view in node.ranks]
        waited = now - self._stop_since

        def has_nothing_to_save(view: RankView) -> bool:
            return view.role == Role.SESSION and not (view.post.training or view.will_stop)

        grace = scaled(_BUILT_IN_GRACE if self.spec.built_in else _SESSION_GRACE)
        if waited > grace and views and all(map(has_nothing_to_save, views)):
            self.folder.flag("abort")

    def _take_progress(self, nodes: Sequence[NodeRecord]) -> Progress:
        attempt = self.attempt
        heartbeats = [view.post for node in nodes for view in node.ranks if view.post.training]
        logged = [step for node in nodes for step in node.logged_steps]
        first = next((node for node in nodes if node.node == 0 and node.ranks), None)
        progress = Progress(
            attempt=attempt.number,
            time=time.time(),
            start_step=heartbeats[0].start_step
            if heartbeats
            else max([attempt.start_step, *logged[:1]]),
            step=max([heartbeat.step for heartbeat in heartbeats] or logged or [attempt.step]),
            saved_step=Output(self.run.output).newest_step(),
            max_steps=max((heartbeat.max_steps for heartbeat in heartbeats), default=0) or None,
            training_since=attempt.training_since or (time.time() if heartbeats else None),
            caveats=[text for node in nodes for text in node.caveats] or attempt.caveats,
            check=next((node.check for node in nodes if node.check), attempt.check),
            steps_per_second=self._speedometer.read(nodes),
            gpus=GpuUse.of([gpu for node in nodes for gpu in node.gpus]) or attempt.gpus,
            gpu_count=self.spec.nodes * self.spec.gpus_per_node,
            spent=first.ranks[0].spent if first else attempt.spent,
            hung_since=attempt.hung_since,
            unwritten_from=first.unwritten_from if first else attempt.unwritten_from,
        )
        self.attempt = attempt.at(progress)
        try:
            if self.lock.in_place():
                write_record(self.run.progress_file, progress, durable=False)
        except OSError as error:
            self._note_trouble(f"Cannot write to {self.run.path}: {error.strerror}.")
        return progress

    def _note_trouble(self, text: str) -> None:
        if not self.attempt.trouble:
            self.attempt = replace(self.attempt, trouble=text)
            self.console.note(f"warning: {text} Training goes on.")


def _end(agents: subprocess.Popen[bytes]) -> None:
    """Give srun a moment to kill its step, for whose cores the next attempt would wait."""
    agents.terminate()
    with suppress(subprocess.TimeoutExpired):
        agents.wait(5)
    agents.kill()


def _pump(readers: dict[int, Callable[[bytes], None]], timeout: float) -> bool:
    """Pass each reader what has come through its pipe, and return whether anything has."""
    ready = select.select(list(readers), [], [], timeout if readers else timeout / 10)[0]
    for pipe in ready:
        if data := os.read(pipe, 1 << 20):
            readers[pipe](data)
        else:
            del readers[pipe]
    return bool(ready)
