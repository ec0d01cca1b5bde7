"""Start runs on this machine: one in this very process, or a sweep's trials side by side."""

import os
import signal
from collections import Counter, deque
from contextlib import ExitStack
from functools import partial

from snaplaunch.backends.backend import Backend
from snaplaunch.common import machine
from snaplaunch.common.processes import callers_own
from snaplaunch.common.terminal import Terminal
from snaplaunch.common.wording import say, say_warning, tally
from snaplaunch.config.masking import masked
from snaplaunch.job.notifying import notify_if_ended
from snaplaunch.job.slots.draws import Draws
from snaplaunch.job.slots.queue import Shares, SlotQueue, Trial
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.launcher.writing import Undo
from snaplaunch.runs import advice
from snaplaunch.runs.output import Output, format_metrics
from snaplaunch.runs.state import State
from snaplaunch.slurm.observer import status_now

_REFUSED = "refused"  # a drawn point, which no resume would try again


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


class LocalQueue(Backend):
    """Starts each trial when enough GPUs or cores are free."""

    def __init__(self, plan: Plan) -> None:
        self.commands = [_command(planned, quiet=True) for planned in plan.runs]

    def start(self, plan: Plan, undo: Undo, terminal: Terminal) -> int:
        queue = _Queue(plan)
        with ExitStack() as handlers:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                    before = signal.signal(number, lambda got, frame: queue.signals.append(got))
                    handlers.callback(signal.signal, number, before)
            queue.serve()
        if signal.SIGINT not in queue.signals:  # in case no trial's runner was the last to end
            warn = partial(say, to_stderr=True)
            notify_if_ended(plan.root, plan.runs[0].spec.notify_command, None, warn)
        if queue.trouble:
            say(plan.mask.text(str(queue.trouble)), to_stderr=True)
        ended, total = queue.ended, len(plan.runs)
        ended["not started"] = total - ended.total()
        say(f"Trials: {tally(ended.items())}.")
        done = ended[State.FINISHED] + ended[State.PRUNED] + ended[_REFUSED]
        if done == total:
            plan.tell(f"Rank them with: {advice.command('compare', plan.root)}")
            return 0
        say(
            f"See why with: {advice.command('status', plan.root)}",
            f"Try the rest again, on the same code, with: {advice.resume(plan.root)}",
        )
        if queue.signals or done + ended[State.CANCELLED] == total:
            return 128 + next(iter(queue.signals), signal.SIGTERM)
        return 1


def _shares(plan: Plan) -> Shares:
    """Divide this machine. It counts as the one job of `sweep.per_job`."""
    assert plan.sweep
    sweep, specs = plan.sweep.sweep, [planned.spec for planned in plan.runs]
    booked = [spec.gpus_per_node for spec in specs]
    gpus = machine.visible_gpus() if any(booked) else []
    if all(booked):
        room = min(len(gpus) * sweep.per_gpu // min(booked), len(specs))
    else:
        by_cores = max(1, machine.cores() // max(spec.ranks for spec in specs))
        room = sweep.per_job or sweep.max_parallel or by_cores
    slots = min(filter(None, [room, sweep.per_job, plan.max_parallel]))
    return Shares(slots, max(1, machine.cores() // slots), gpus, sweep.per_gpu, sweep.packs)


class _Queue(SlotQueue):
    def __init__(self, plan: Plan) -> None:
        python = plan.drawing_python
        super().__init__(_shares(plan), [], Draws(plan.root, python) if python else None)
        self._plan, self._waiting = plan, deque(plan.runs)
        self.ended: Counter[str] = Counter()  # by state

    def take(self, free_gpus: int) -> Trial | None:
        while self._waiting and self._waiting[0].spec.gpus_per_node <= free_gpus:
            planned = self._waiting.popleft()
            run, number = planned.run, planned.history.submission.number
            if planned.awaits_draw and run.is_cancelled(number):
                self.ended[State.CANCELLED] += 1
            elif planned.is_current() and not (planned.awaits_draw and self.trouble):
                command, gpus = _command(planned, quiet=True), planned.spec.gpus_per_node
                return Trial(run, number, command, gpus, planned.awaits_draw)
        return None

    def on_start(self, trial: Trial) -> None:
        self._plan.tell(f"starting {trial.run.path.name}")

    def on_end(self, trial: Trial, exit_status: int | None) -> None:
        plan, status = self._plan, masked(status_now(trial.run))
        self.ended[_REFUSED if status.identity.refusal else status.state] += 1
        line = f"[{self.ended.total()}/{len(plan.runs)}] {status.state} {status.run.path.name}"
        if status.failure:
            say(f"{line}: {status.failure.headline}")
        else:
            plan.tell(f"{line}  {format_metrics(Output(status.run.output).latest_metrics())}")
        if status.last and status.last.trouble:
            say_warning(status.last.trouble)
