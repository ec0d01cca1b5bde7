"""Carry out a plan."""

import os
import signal
from collections import Counter
from typing import NoReturn

from snaplaunch.common.errors import Refusal
from snaplaunch.common.terminal import Terminal
from snaplaunch.common.wording import count, os_error, say
from snaplaunch.launcher import leftovers, questions, submitting, waiting
from snaplaunch.launcher.local_queue import LocalQueue, local_command
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.launcher.preview import headline, preview
from snaplaunch.launcher.undo import Undo
from snaplaunch.launcher.writing import written
from snaplaunch.runs import advice, variables
from snaplaunch.runs.output import Output, format_metrics
from snaplaunch.runs.state import State, Status
from snaplaunch.slurm.commands import SlurmError

_CANCELLED = 128 + signal.SIGTERM


def carry_out(plan: Plan, terminal: Terminal) -> int:
    """Give the exit status. For one local run, this process becomes its runner instead."""
    hide = plan.mask.text
    say(*map(hide, plan.notes))
    say(*(f"warning: {hide(each)}" for each in dict.fromkeys(plan.warnings)), to_stderr=True)
    if plan.launch.print_only:
        say(*preview(plan) if plan.runs else ())
        return 0
    if plan.runs:
        questions.settle(plan)
    say(*leftovers.settle_jobs(plan))
    leftovers.remove_files(plan)
    if not plan.runs:
        return 0

    submits_now = plan.on_slurm and not waiting.describe(plan.waits)
    replaces = questions.replaces_a_run(plan)
    with written(plan) as undo:
        _tell(plan, *headline(plan))
        if replaces:
            _tell(plan, f"The run that was there is now in {plan.trash}.")
        if submits_now:
            return _submit(plan, undo)
    if not waiting.wait(plan):
        say("Cancelled while it was waiting.")
        return _CANCELLED
    if plan.on_slurm:
        return _submit(plan, undo)
    if plan.sweep:
        return _run_trials(plan)
    terminal.drain()
    _become_runner(plan.runs[0], plan.launch.quiet)


def _tell(plan: Plan, *lines: str) -> None:
    if not plan.launch.quiet:
        say(*lines)


def _become_runner(planned: PlannedRun, quiet: bool) -> NoReturn:
    """With no process in between, signals and the exit status are the run's own."""
    planned.check_current()
    command = local_command(planned.run, planned.history.submission.number, quiet)
    os.execvpe(command[0], command, variables.callers_own(os.environ))


def _submit(plan: Plan, undo: Undo) -> int:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the jobs outlive the terminal anyway
    sent: list[tuple[PlannedRun, list[str]]] = []
    try:
        for each in submitting.submit(plan, undo.give_up):
            sent.append(each)  # one at a time, to know what was queued if Slurm refuses the rest
    except (SlurmError, OSError, KeyboardInterrupt, SystemExit) as error:
        cause = os_error(error, plan.root.path) if isinstance(error, OSError) else str(error)
        is_signal = not isinstance(error, Exception)
        if undo.is_possible and is_signal:
            raise
        if undo.is_possible:
            raise Refusal(
                "It could not be submitted, and nothing is left queued:", cause
            ) from error
        part = f"Only {len(sent)} of {count(len(plan.runs), 'trial')} were queued."
        say(*_job_lines(plan, sent))
        say(
            f"{part if sent else 'Submitting was cut short.'} {'' if is_signal else cause}".strip(),
            f"Nothing is lost. Complete it with: {advice.resume(plan.root)}",
            to_stderr=True,
        )
        return 1
    say(*_job_lines(plan, sent))
    _tell(plan, f"Watch it with: {advice.command('status', plan.root)}")
    return 0


def _job_lines(plan: Plan, sent: list[tuple[PlannedRun, list[str]]]) -> list[str]:
    lines = []
    for planned, ids in sent:
        first_log = planned.history.submission.first_log
        lines += [f"Job {job}: {planned.run.slurm_log(first_log + n)}" for n, job in enumerate(ids)]
    return lines if len(lines) <= 40 else [*lines[:20], f"... {len(lines) - 21:,} more", lines[-1]]


def _run_trials(plan: Plan) -> int:
    states: Counter[str] = Counter()

    def on_end(status: Status) -> None:
        states[status.state] += 1
        line = f"[{states.total()}/{len(plan.runs)}] {status.state} {status.run.path.name}"
        if status.failure:
            say(f"{line}: {status.failure.headline}")
        else:
            _tell(plan, f"{line}  {format_metrics(Output(status.run.output).latest_metrics())}")

    queue = LocalQueue(plan)
    queue.run(lambda planned: _tell(plan, f"starting {planned.run.path.name}"), on_end)
    states["not started"] = len(plan.runs) - states.total()
    say(f"Trials: {', '.join(f'{n} {state}' for state, n in states.items() if n)}.")
    if states[State.FINISHED] == len(plan.runs):
        _tell(plan, f"Rank them with: {advice.command('compare', plan.root)}")
        return 0
    say(
        f"See why with: {advice.command('status', plan.root)}",
        f"Try the rest again, on the same code, with: {advice.resume(plan.root)}",
    )
    if queue.signal:
        return 128 + queue.signal
    return _CANCELLED if states[State.FINISHED] + states[State.CANCELLED] == len(plan.runs) else 1
