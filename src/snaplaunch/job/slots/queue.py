"""Run a sweep's trials side by side on this machine, each on its own share of it."""

import os
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common import machine
from snaplaunch.common.descendants import signal_at_parents_death
from snaplaunch.common.errors import Refusal
from snaplaunch.common.processes import callers_own
from snaplaunch.job.slots.draws import Draws
from snaplaunch.runs import variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.packs import Slot


@dataclass(frozen=True)
class Trial:
    run: Run
    submission: int
    command: list[str]
    gpus: int
    awaits_draw: bool = False
    log: Path | None = None  # without one, its runner keeps a log by itself


@dataclass(frozen=True)
class Shares:
    slots: int
    cores: int  # of each trial
    gpus: list[str]
    per_gpu: int = 1
    is_packed: bool = False  # whether the user has chosen to put trials together


@dataclass(frozen=True)
class _Started:
    trial: Trial
    gpus: list[str]
    process: subprocess.Popen[bytes]


class SlotQueue(ABC):
    """Keeps the slots filled. A subclass says which trial is next."""

    def __init__(self, shares: Shares, signals: list[int], draws: Draws | None) -> None:
        """`signals` grows as they come. Each is passed on, and no trial starts after one."""
        self._shares, self.signals, self._draws = shares, signals, draws
        self._running: dict[int, _Started] = {}  # by slot
        self._gpu_variable = machine.gpu_variable() if shares.gpus else ""
        self.trouble: Refusal | None = None  # why no more points can be drawn

    @abstractmethod
    def take(self, free_gpus: int) -> Trial | None:
        """Return the next trial, or None if there is none just now that fits."""

    @abstractmethod
    def on_start(self, trial: Trial) -> None: ...

    @abstractmethod
    def on_end(self, trial: Trial, exit_status: int | None) -> None:
        """`exit_status` is None for a trial whose point was refused."""

    @property
    def running(self) -> list[Run]:
        return [started.trial.run for started in self._running.values()]

    def serve(self) -> None:
        """Return once nothing runs, and there is nothing to take."""
        passed_on = 0
        with self._draws or ExitStack():
            while self._fill() or self._running:
                time.sleep(0.05)
                for number in self.signals[passed_on:]:
                    passed_on += 1
                    for started in self._running.values():
                        started.process.send_signal(number)
                self._reap()

    def _fill(self) -> bool:
        """Give the first free slot a trial, and return whether one was taken."""
        free = [slot for slot in range(self._shares.slots) if slot not in self._running]
        users = Counter(gpu for started in self._running.values() for gpu in started.gpus)
        gpus = [
            gpu for gpu in dict.fromkeys(self._shares.gpus) if users[gpu] < self._shares.per_gpu
        ]
        if self.signals or not free or not (trial := self.take(len(gpus))):
            return False
        if self._has_config(trial) and not self.signals:
            self.on_start(trial)
            least_used = sorted(gpus, key=users.__getitem__)
            self._start(trial, free[0], least_used[: trial.gpus])
        return True

    def _has_config(self, trial: Trial) -> bool:
        if not trial.awaits_draw:
            return True
        if self._draws and not self.trouble:
            try:
                self._draws.draw(trial.run, trial.submission, lambda: not self.signals)
            except Refusal as refusal:
                self.trouble = refusal
        identity = trial.run.identity()
        if identity.refusal:
            self.on_end(trial, None)
        return identity.has_config

    def _start(self, trial: Trial, slot: int, gpus: list[str]) -> None:
        shares, chosen = self._shares, {self._gpu_variable: ",".join(gpus)} if gpus else {}
        environment = callers_own(os.environ) | chosen | {variables.CORES: str(shares.cores)}
        if shares.is_packed and shares.slots > 1:
            environment |= Slot(slot, shares.slots, shares.per_gpu > 1, chosen).variables
        with open(trial.log or os.devnull, "ab") as log:
            process = subprocess.Popen(
                trial.command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log if trial.log else None,
                preexec_fn=lambda: signal_at_parents_death(signal.SIGTERM),  # noqa: PLW1509 (it takes no lock)
            )
        self._running[slot] = _Started(trial, gpus, process)

    def _reap(self) -> None:
        for slot, started in list(self._running.items()):
            if (exit_status := started.process.poll()) is not None:
                del self._running[slot]
                self.on_end(started.trial, exit_status)
