"""Start the agents of one attempt, and watch over them until they end."""

import os
import re
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from snaplaunch.backends.slurm import flags
from snaplaunch.job import processes
from snaplaunch.job.console import Console
from snaplaunch.job.watchdog import Watchdog
from snaplaunch.runs.evidence import NodeRecord, Stop
from snaplaunch.runs.failures import Failure, kind_from_text
from snaplaunch.runs.folder import Run
from snaplaunch.runs.output import Output
from snaplaunch.runs.records import Attempt, Progress
from snaplaunch.runs.spec import JobSpec
from snaplaunch.runs.storage import write_record

_START_UP_GRACE = 3  # seconds after which ranks that are still starting have nothing to save
_AGENT_PATIENCE = 30  # seconds that agents get to end once they are told to
_LOST_TASK = re.compile(rb"(?m)^srun: error: (\S+): tasks? [\d,-]+: (.*)$")


def agent_command(run: Run, spec: JobSpec, attempt: int, use_srun: bool) -> list[str]:
    entry = str(Path(__file__).with_name("__main__.py"))
    agent = [sys.executable, "-I", "-S", entry, "agent", str(run.path), str(attempt)]
    return [*srun_command(spec), *agent, "--srun"] if use_srun else agent


def srun_command(spec: JobSpec) -> list[str]:
    options = {"nodes": str(spec.nodes), "ntasks": str(spec.nodes), "ntasks-per-node": "1"}
    # Sites may set srun to kill the other tasks when one ends, which would cut a save short.
    options |= {
        "kill-on-bad-exit": "0",
        "wait": "0",
        "export": "ALL",
        "input": "none",
        "unbuffered": "",
    }
    if spec.slurm:
        if cpus := spec.slurm.sbatch_options.get("cpus-per-task"):  # 22.05 does not pass it on
            options["cpus-per-task"] = cpus
        options |= spec.slurm.srun_options
    return ["srun", *flags(options)]


@dataclass
class Supervisor:
    run: Run
    spec: JobSpec
    attempt: Attempt
    console: Console
    requests: Callable[[], list[Stop]]
    still_ours: Callable[[], bool]
    noticed: Failure | None = None

    def __post_init__(self) -> None:
        self._folder = self.run.attempt(self.attempt.number)
        self._watchdog = Watchdog(self.spec)
        self._stop_since: float | None = None
        self._abort_since: float | None = None
        self._slurm_said = b""

    def watch(self, use_srun: bool, environment: Mapping[str, str]) -> None:
        older = processes.descendants(os.getpid())  # such as the `tee` that reads our output
        processes.adopt_orphans()
        agents = subprocess.Popen(
            agent_command(self.run, self.spec, self.attempt.number, use_srun),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=not use_srun,  # Ctrl-C comes to the runner alone
        )
        assert agents.stdout
        pipe = agents.stdout.fileno()
        interval = 1 if use_srun else 0.2
        last_look = time.monotonic()
        try:
            while agents.poll() is None:
                self._pump(pipe, 0.05)
                if (now := time.monotonic()) >= last_look + interval:
                    self._look(now, now - last_look)
                    last_look = now
                if self._abort_since and now > self._abort_since + _AGENT_PATIENCE:
                    agents.kill()
        finally:
            processes.kill_descendants(spare=older)
        while self._pump(pipe, 0):
            pass
        agents.stdout.close()
        nodes = self._folder.node_records()
        self._take_progress(nodes)
        if agents.returncode and not self._folder.stops():
            self.noticed = self.noticed or self._lost_agent(agents.returncode, nodes)

    def _pump(self, pipe: int, timeout: float) -> bool:
        if not select.select([pipe], [], [], timeout)[0]:
            return False
        data = os.read(pipe, 1 << 20)
        if not data:
            time.sleep(timeout / 10)
        self.console.write(data)
        if b"srun: " in data or b"slurmstepd: " in data:
            self._slurm_said = (self._slurm_said + data)[-4096:]
            if _LOST_TASK.search(data) and not self._folder.stops():
                self._folder.flag("abort")
        return bool(data)

    def _look(self, now: float, elapsed: float) -> None:
        for stop in self.requests():
            self._folder.request_stop(stop)
        nodes = self._folder.node_records()
        self.console.show(self._take_progress(nodes))
        if self._abort_since:
            return
        if stops := self._folder.stops():
            self._follow_stop(stops[-1], nodes, now)
        if not self.still_ours():
            self._folder.flag("abort")
        elif hang := self._watchdog.check(nodes, elapsed):
            self.noticed = hang
            self._folder.flag("hang")
        if self._folder.names() & {"abort", "hang"}:
            self._abort_since = now

    def _follow_stop(self, stop: Stop, nodes: Sequence[NodeRecord], now: float) -> None:
        if self._stop_since is None:
            self._stop_since = now
            hint = " Ctrl-\\ quits without saving." if stop.signal == signal.SIGINT else ""
            self.console.note(f"asked to stop ({stop.reason}).{hint}")
        views = [view for node in nodes for view in node.ranks]
        starting = all(
            (self.spec.built_in or view.has_session) and not view.post.training for view in views
        )
        if views and starting and now > self._stop_since + _START_UP_GRACE:
            self._folder.flag("abort")

    def _take_progress(self, nodes: Sequence[NodeRecord]) -> Progress:
        attempt = self.attempt
        posts = [view.post for node in nodes for view in node.ranks if view.post.training]
        progress = Progress(
            attempt=attempt.number,
            time=time.time(),
            start_step=posts[0].start_step if posts else attempt.start_step,
            step=max((post.step for post in posts), default=attempt.step),
            saved_step=Output(self.run.output).newest_step(),
            max_steps=max((post.max_steps for post in posts), default=0) or None,
            training_since=attempt.training_since or (time.time() if posts else None),
        )
        self.attempt = attempt.at(progress)
        if self.still_ours():
            with suppress(OSError):
                write_record(self.run.progress_file, progress, durable=False)
        return progress

    def _lost_agent(self, status: int, nodes: Sequence[NodeRecord]) -> Failure:
        said = self._slurm_said.decode(errors="replace")
        task = _LOST_TASK.search(self._slurm_said)
        host = next((node.host for node in nodes if not node.ended), None)
        failure = Failure("node", f"the agent was lost (status {status})", host=host, details=said)
        if task:
            how = task[2].decode(errors="replace").strip()
            failure = replace(failure, host=task[1].decode(), message=f"the agent was lost ({how})")
        if kind_from_text(said) == "oom":
            return replace(failure, kind="oom", message="Slurm killed the step for lack of memory")
        if not nodes and 0 < status < 128:
            reason = said.strip().partition("\n")[0] or "see the log"
            return replace(failure, kind="setup", message=f"the agents could not start: {reason}")
        return failure
