"""The lines that open and close an attempt in its log."""

from datetime import datetime

from snaplaunch.common import wording
from snaplaunch.runs import advice
from snaplaunch.runs.attempts import PRUNED
from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Action, Attempt, Outcome, Saves
from snaplaunch.runs.output import Output, format_metrics
from snaplaunch.runs.spec import JobSpec

_NEXT: dict[Action | None, str] = {
    Action.RESTART: "Restarting, from the last checkpoint if there is one.",
    Action.MOVE: "Going on without that node. Its administrator may want to know.",
    Action.SHRINK: "Restarting with a smaller micro-batch. The run is no longer exact.",
}


def opening(run: Run, spec: JobSpec, attempt: Attempt, cores: int | None) -> str:
    owner = attempt.owner
    who = f"job {owner.job_id}" if owner.job_id else f"process {owner.pid}"
    requeued = f" (requeue {owner.restart_count})" if owner.restart_count else ""
    start = (
        f"resuming from step {attempt.start_step}" if attempt.start_step else "starting from step 0"
    )
    if not attempt.start_step and run.identity().init_from:
        start = "starting from init_from"
    elif not attempt.start_step and attempt.number and not spec.built_in:
        start = "starting the script again"  # it may resume from a checkpoint of its own
    return (
        f"attempt {attempt.number}, {who}{requeued} on {','.join(attempt.hosts)}, "
        f"{wording.count(spec.ranks, 'rank')}, "
        f"{wording.count(cores, 'core') + ' and ' if cores else ''}"
        f"{wording.count(spec.gpus_per_node, 'GPU')} per node, "
        f"{start}, {datetime.fromtimestamp(attempt.started):%Y-%m-%d %H:%M:%S}"
    )


def closing(run: Run, spec: JobSpec, attempt: Attempt) -> str:
    at = f" at step {attempt.step}" if attempt.step else ""
    if attempt.failure:
        lines = [f"Failed{at}.", attempt.failure.explanation(_NEXT.get(attempt.action, ""))]
    elif attempt.outcome == Outcome.FINISHED:
        took = wording.duration((attempt.ended or 0) - attempt.started)
        metrics = format_metrics(Output(run.output).latest_metrics())
        lines = [f"Finished{at} in {took}.", metrics and f"  {metrics}", f"  Output: {run.output}"]
    else:
        saved = f" Step {attempt.saved_step} is saved." if attempt.saved_step else ""
        lines = [f"Interrupted{at} ({attempt.reason}).{saved}"]
        if attempt.reason == PRUNED:
            lines = [f"Pruned{at}.{saved}"]
        elif attempt.unsaved:
            lines = [f"Interrupted{at} ({attempt.reason}). {attempt.unsaved}"]
        if attempt.saves == Saves.UNKNOWN:
            lines.append(f"  {advice.SCRIPT_STARTS_OVER}")
        if not attempt.owner.job_id:
            lines.append(f"  Continue it with: {advice.resume(run)}")
    return "\n".join(filter(None, [attempt.trouble, *lines]))


def no_progress(limit: int) -> Failure:
    return Failure(
        FailureKind.SETUP,
        f"{wording.count(limit, 'attempt')} in a row made no progress, so the chain was ended",
        details="Raise sbatch_args.time or signal_lead_seconds, or checkpoint more often.",
    )
