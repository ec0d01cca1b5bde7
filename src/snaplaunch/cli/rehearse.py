"""`snaplaunch rehearse`."""

import shlex
from argparse import ArgumentParser, Namespace

from snaplaunch.backends.launching import carry_out
from snaplaunch.checkpoints.manifest import has_saved_a_loop
from snaplaunch.cli import launch
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import discard
from snaplaunch.common.wording import say
from snaplaunch.config.masking import callers_secrets, masked
from snaplaunch.manage.rehearsal import WITH_LOOPS, Watched, plan_rehearsal
from snaplaunch.manage.rehearsal_findings import Finding, RankTraces, judge, judge_own_checkpoints
from snaplaunch.runs import advice
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Saves
from snaplaunch.runs.output import Output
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
    if finding.is_good:
        output = Output(plan.root.output)
        if WITH_LOOPS not in arguments.overrides and has_saved_a_loop(output):
            say(f"That was with {WITH_LOOPS}. Launch it with: {_launch_command(arguments)}")
        discard(plan.root.path)
        return 0
    say(f"Its log is kept: {advice.command('logs', plan.root)}")
    return 1


def _launch_command(arguments: Namespace) -> str:
    typed = arguments.typed[1:]
    end = typed.index("--") if "--" in typed else len(typed)
    kept = [word for word in typed[:end] if not word.startswith("script_adapter=")]
    return callers_secrets().text(
        shlex.join(["snaplaunch", "launch", *kept, WITH_LOOPS, *typed[end:]])
    )


def _finding(run: Run) -> Finding:
    status, spec = masked(status_now(run)), run.spec()
    if status.last and status.last.failure:
        when = "as it resumed" if status.last.number else "before any resume"
        return Finding(False, [status.last.failure.explanation(), f"It failed {when}."])
    if status.last and status.last.saves == Saves.BY_ITSELF:
        names = {name: None for row in Output(run.output).rows() for name in row if name != "step"}
        return judge_own_checkpoints(status.history.attempts, list(names))
    saved = status.history.attempts[0].saved_step if status.last else 0
    traces = [
        [read_trace(run.attempt(number).trace_file(rank)) for number in range(3)]
        for rank in range(spec.ranks)
    ]
    ranks = [
        RankTraces(rank, [moment for moment in unbroken if moment.step >= saved], *resumes)
        for rank, (unbroken, *resumes) in enumerate(traces)
    ]
    if not all(rank.resumed and len(rank.resumed) >= len(rank.unbroken) for rank in ranks):
        problem = f"It was cut short: {status.last.ending if status.last else status.state}."
        if not traces[0][0] and status.state == State.FINISHED:
            problem = (
                "It cannot be stopped between two steps. "
                "A rehearsal needs the built-in loop, a Session, an adapted Trainer, or a loop "
                "that script_adapter=loop finds."
            )
        elif not ranks[0].resumed and status.state == State.FINISHED:
            problem = "It took too few steps to save between two of them, and go on."
        elif status.resume_check and status.resume_check.reasons:
            problem = f"It ended at another step after a resume: {status.resume_check.reasons}."
        return Finding(False, [problem, *status.caveats])
    finding = judge(ranks, status.resume_check, on_gpu=spec.gpus_per_node > 0)
    caveats = [f"Beyond these steps, it may be inexact: {text}" for text in status.caveats]
    return Finding(finding.is_good, [*finding.lines, *caveats])
