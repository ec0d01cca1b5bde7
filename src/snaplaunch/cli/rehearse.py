"""`snaplaunch rehearse`."""

from argparse import ArgumentParser, Namespace

from snaplaunch.backends.launching import carry_out
from snaplaunch.cli import launch
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import discard
from snaplaunch.common.wording import say
from snaplaunch.config.masking import callers_secrets, masked
from snaplaunch.manage.rehearsal import Watched, plan_rehearsal
from snaplaunch.manage.rehearsal_findings import Finding, RankTraces, judge
from snaplaunch.runs import advice
from snaplaunch.runs.folder import Run
from snaplaunch.runs.state import State
from snaplaunch.runs.traces import read_trace
from snaplaunch.slurm.observer import status_now


def add_arguments(parser: ArgumentParser) -> None:
    launch.add_config_arguments(parser)


def run(arguments: Namespace) -> int:
    flags = launch.flags_of(arguments)
    try:
        plan = plan_rehearsal(arguments.overrides, arguments.multirun, flags, arguments.words)
        status = carry_out(plan, arguments.terminal, Watched)
    except Refusal as refusal:
        raise Refusal(callers_secrets().text(str(refusal))) from refusal
    if status or plan.launch.print_only:
        return status
    finding = _finding(plan.root)
    say(*finding.lines)
    if finding.is_exact:
        discard(plan.root.path)
        return 0
    say(f"Its log is kept: {advice.command('logs', plan.root)}")
    return 1


def _finding(run: Run) -> Finding:
    status, spec = masked(status_now(run)), run.spec()
    if status.last and status.last.failure:
        when = "as it resumed" if status.last.number == 3 else "before any resume"
        return Finding(False, [status.last.failure.explanation(), f"It failed {when}."])
    caveats = [f"Beyond these steps, it may be inexact: {text}" for text in status.caveats]
    traces = [
        [read_trace(run.attempt(number).trace_file(rank)) for number in range(4)]
        for rank in range(spec.ranks)
    ]
    unbroken, *_, before, after = traces[0]
    if not all(map(all, traces)) or len(before) + len(after) <= len(unbroken):
        problem = f"It was cut short: {status.last.ending if status.last else status.state}."
        if not unbroken and status.state == State.FINISHED:
            problem = (
                "It cannot be stopped between two steps. "
                "A rehearsal needs the built-in loop, a Session, or an adapted Trainer."
            )
        elif len(unbroken) <= 3 and status.state == State.FINISHED:
            problem = "It took fewer than 3 steps between which we could stop it."
        return Finding(False, [problem, *status.caveats])
    ranks = [RankTraces(rank, *attempts) for rank, attempts in enumerate(traces)]
    is_adapted = any(
        rank.post.fits for node in run.attempt(0).node_records() for rank in node.ranks
    )
    finding = judge(ranks, is_adapted=is_adapted, on_gpu=spec.gpus_per_node > 0)
    return Finding(finding.is_exact, [*finding.lines, *caveats])
