"""Start runs on this machine: one in this very process, or a sweep's trials side by side."""

import os
import signal
import subprocess
import time
from collections import Counter, deque
from contextlib import ExitStack
from dataclasses import dataclass

from snaplaunch.backends.backend import Backend
from snaplaunch.common import machine
from snaplaunch.common.descendants import signal_at_parents_death
from snaplaunch.common.processes import callers_own
from snaplaunch.common.terminal import Terminal
from snaplaunch.common.wording import say
from snaplaunch.config.masking import masked
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.launcher.writing import Undo
from snaplaunch.runs import advice, variables
from snaplaunch.runs.output import Output, format_metrics
from snaplaunch.runs.state import State, Status
from snaplaunch.slurm.observer import status_now


def _command(planned: PlannedRun, quiet: bool) -> list[str]:
    number = str(planned.history.submission.number)
    return ["bash", str(planned.run.command), "--local", number, *(["--quiet"] if quiet else [])]


class Foreground(Backend):
    """Execs the runner, so that signals and the exit status pass through no other process."""

    def __init__(self, plan: Plan) -> None:
        self.commands = [_command(plan.runs[0], plan.launch.quiet)]

    def start(self, plan: Plan, undo: Undo, terminal: Terminal) -> int:
        terminal.drain()
        plan.runs[0].check_current()
        (command,) = self.commands
        environment = callers_own(os.environ)
        if needed := plan.runs[0].spec.gpus_per_node:
            environment[machine.gpu_variable()] = ",".join(machine.visible_gpus()[:needed])
        os.execvpe(command[0], command, environment)


@dataclass(frozen=True)
class _Started:
    planned: PlannedRun
    gpus: list[str]
    process: subprocess.Popen[bytes]


class LocalQueue(Backend):
    """Starts each trial when enough GPUs or cores are free."""

    def __init__(self, plan: Plan) -> None:
        self.commands = [_command(planned, quiet=True) for planned in plan.runs]
        self._waiting = deque(zip(plan.runs, self.commands, strict=True))
        self._running: list[_Started] = []
        self._ended: Counter[str] = Counter()  # by state
        specs = [planned.spec for planned in plan.runs]
        booked = [spec.gpus_per_node for spec in specs]
        self._free = machine.visible_gpus() if any(booked) else []
        self._gpu_variable = machine.gpu_variable()
        if all(booked):
            self._slots = min(len(self._free) // min(booked), plan.max_parallel or len(specs))
        else:
            self._slots = plan.max_parallel or max(
                1, machine.cores() // max(spec.ranks for spec in specs)
            )
        self._signal = 0

    def start(self, plan: Plan, undo: Undo, terminal: Terminal) -> int:
        with ExitStack() as handlers:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                    handlers.callback(
                        signal.signal, number, signal.signal(number, self._record_signal)
                    )
            self._serve(plan)
        ended, total = self._ended, len(plan.runs)
        ended["not started"] = total - ended.total()
        say(f"Trials: {', '.join(f'{n} {state}' for state, n in ended.items() if n)}.")
        done = ended[State.FINISHED] + ended[State.PRUNED]
        if done == total:
            plan.tell(f"Rank them with: {advice.command('compare', plan.root)}")
            return 0
        say(
            f"See why with: {advice.command('status', plan.root)}",
            f"Try the rest again, on the same code, with: {advice.resume(plan.root)}",
        )
        if self._signal or done + ended[State.CANCELLED] == total:
            return 128 + (self._signal or signal.SIGTERM)
        return 1

    def _record_signal(self, number: int, frame: object) -> None:
        self._signal = number

    def _serve(self, plan: Plan) -> None:
        forwarded = False
        while self._running or (self._waiting and not self._signal):
            while self._waiting and not self._signal and self._fits(self._waiting[0][0]):
                planned, command = self._waiting.popleft()
                if planned.is_current():
                    plan.tell(f"starting {planned.run.path.name}")
                    self._running.append(self._spawn(planned, command))
            time.sleep(0.05)
            if self._signal and not forwarded:
                forwarded = True
                for started in self._running:
                    started.process.send_signal(self._signal)
            for started in [trial for trial in self._running if trial.process.poll() is not None]:
                self._running.remove(started)
                self._free += started.gpus
                self._report(plan, masked(status_now(started.planned.run)))

    def _report(self, plan: Plan, status: Status) -> None:
        self._ended[status.state] += 1
        line = f"[{self._ended.total()}/{len(plan.runs)}] {status.state} {status.run.path.name}"
        if status.failure:
            say(f"{line}: {status.failure.headline}")
        else:
            plan.tell(f"{line}  {format_metrics(Output(status.run.output).latest_metrics())}")
        if status.last and status.last.trouble:
            say(f"warning: {status.last.trouble}", to_stderr=True)

    def _fits(self, planned: PlannedRun) -> bool:
        return len(self._running) < self._slots and planned.spec.gpus_per_node <= len(self._free)

    def _spawn(self, planned: PlannedRun, command: list[str]) -> _Started:
        needed = planned.spec.gpus_per_node
        gpus, self._free = self._free[:needed], self._free[needed:]
        environment = callers_own(os.environ)
        environment[variables.CORES] = str(max(1, machine.cores() // self._slots))
        if gpus:
            environment[self._gpu_variable] = ",".join(gpus)
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # it is all in the trial's log
            preexec_fn=lambda: signal_at_parents_death(signal.SIGTERM),  # noqa: PLW1509 (it takes no lock)
        )
        return _Started(planned, gpus, process)
