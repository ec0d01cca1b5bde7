"""Carry out a plan."""

import os
import signal
from collections import Counter
from typing import NoReturn

from snaplaunch.backends import local
from snaplaunch.backends.slurm import SlurmError
from snaplaunch.launcher import questions, submitting, waiting
from snaplaunch.launcher.local_queue import LocalQueue
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.launcher.preview import headline, preview
from snaplaunch.launcher.writing import written
from snaplaunch.runs import variables
from snaplaunch.runs.output import Output, format_metrics
from snaplaunch.runs.refusal import Refusal
from snaplaunch.runs.state import Status
from snaplaunch.runs.terminal import Terminal
from snaplaunch.runs.wording import count, say

_CANCELLED = 128 + signal.SIGTERM


def carry_out(plan: Plan, terminal: Terminal) -> int:
    """Give the exit status. For one local run, this process becomes its runner instead."""
    for note in plan.notes:
        say(note, to_stderr=note.startswith("warning:"))
    if not plan.runs:
        return 0
    if plan.launch.print_only:
        say(*preview(plan))
        return 0
    questions.settle(plan)

    submits_now = plan.on_slurm and not waiting.describe(plan.waits)
    replaces = questions.replaces_a_run(plan)
    with written(plan):
        _tell(
            plan, *headline(plan), *[f"The run that was there is now in {plan.trash}."] * replaces
        )
        if submits_now:
            return _submit(plan)
    if not waiting.wait(plan):
        say("Cancelled while it was waiting.")
        return _CANCELLED
    if plan.on_slurm:
        return _submit(plan)
    if plan.sweep:
        return _run_trials(plan)
    terminal.drain()
    _become_runner(plan.runs[0], plan.launch.quiet)


def _tell(plan: Plan, *lines: str) -> None:
    if not plan.launch.quiet:
        say(*lines)


def _become_runner(planned: PlannedRun, quiet: bool) -> NoReturn:
    """With no process in between, signals and the exit status are the run's own."""
    command = local.command(planned.run, planned.history.submission.number, quiet)
    os.execvpe(command[0], command, variables.callers_own(os.environ))


def _submit(plan: Plan) -> int:
    sent: list[tuple[PlannedRun, list[str]]] = []
    try:
        for each in submitting.submit(plan):
            sent.append(each)  # one at a time, to know what was queued if Slurm refuses the rest
    except (SlurmError, KeyboardInterrupt, SystemExit) as error:
        if not sent and isinstance(error, SlurmError):
            raise Refusal(
                "Slurm did not take the job, and nothing is left queued:", str(error)
            ) from error
        if not sent:
            raise
        say(*_job_lines(plan, sent))
        say(
            f"Only {len(sent)} of {count(len(plan.runs), 'trial')} were queued. {error}",
            f"Send the rest later with: snaplaunch launch resume={plan.root.path.name}",
            to_stderr=True,
        )
        return 1
    say(*_job_lines(plan, sent))
    _tell(plan, f"Watch it with: snaplaunch status {plan.root.path.name}")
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
    name = plan.root.path.name
    say(f"Trials: {', '.join(f'{n} {state}' for state, n in states.items() if n)}.")
    if states["finished"] == len(plan.runs):
        _tell(plan, f"Rank them with: snaplaunch compare {name}")
        return 0
    say(f"See `snaplaunch status {name}`. To try the rest again, on the same code: resume={name}")
    if queue.signal:
        return 128 + queue.signal
    return _CANCELLED if states["finished"] + states["cancelled"] == len(plan.runs) else 1
