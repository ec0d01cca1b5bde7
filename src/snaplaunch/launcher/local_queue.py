"""Run a sweep's trials side by side on this machine."""

import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from snaplaunch.common import machine
from snaplaunch.config.masking import masked
from snaplaunch.job.descendants import signal_at_parents_death
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.runs import variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.state import Status
from snaplaunch.slurm.observer import status_now


@dataclass(frozen=True)
class _Started:
    planned: PlannedRun
    gpus: list[str]
    process: subprocess.Popen[bytes]


class LocalQueue:
    def __init__(self, plan: Plan) -> None:
        self._waiting = deque(plan.runs)
        self._running: list[_Started] = []
        specs = [each.spec for each in plan.runs]
        booked = [spec.gpus_per_node for spec in specs]
        self._free = machine.visible_gpus("cpu") if any(booked) else []
        if all(booked):
            self._slots = min(len(self._free) // min(booked), plan.max_parallel or len(specs))
        else:
            self._slots = plan.max_parallel or max(
                1, machine.cores() // max(s.ranks for s in specs)
            )
        self.signal = 0

    def run(self, on_start: Callable[[PlannedRun], None], on_end: Callable[[Status], None]) -> None:
        with ExitStack() as handlers:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                    handlers.callback(signal.signal, number, signal.signal(number, self._note))
            self._serve(on_start, on_end)

    def _note(self, number: int, frame: object) -> None:
        self.signal = number

    def _serve(
        self, on_start: Callable[[PlannedRun], None], on_end: Callable[[Status], None]
    ) -> None:
        told = False
        while self._running or (self._waiting and not self.signal):
            while self._waiting and not self.signal and self._fits(self._waiting[0]):
                planned = self._waiting.popleft()
                if planned.is_current():
                    on_start(planned)
                    self._running.append(self._start(planned))
            time.sleep(0.05)
            if self.signal and not told:
                told = True
                for started in self._running:
                    started.process.send_signal(self.signal)
            for started in [each for each in self._running if each.process.poll() is not None]:
                self._running.remove(started)
                self._free += started.gpus
                on_end(masked(status_now(started.planned.run)))

    def _fits(self, planned: PlannedRun) -> bool:
        return len(self._running) < self._slots and planned.spec.gpus_per_node <= len(self._free)

    def _start(self, planned: PlannedRun) -> _Started:
        needed = planned.spec.gpus_per_node
        gpus, self._free = self._free[:needed], self._free[needed:]
        environment = variables.callers_own(os.environ)
        environment[variables.CORES] = str(max(1, machine.cores() // self._slots))
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        process = subprocess.Popen(
            local_command(planned.run, planned.history.submission.number, quiet=True),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,  # it is all in the trial's log
            preexec_fn=lambda: signal_at_parents_death(signal.SIGTERM),  # noqa: PLW1509 (it takes no lock)
        )
        return _Started(planned, gpus, process)


def local_command(run: Run, submission: int, quiet: bool) -> list[str]:
    return ["bash", str(run.command), "--local", str(submission), *(["--quiet"] if quiet else [])]
