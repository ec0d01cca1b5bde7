"""`snaplaunch status`: many runs as a table, one run in detail, and either as JSON."""

import itertools
import re
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from snaplaunch.common.wording import count, duration, moment, show, some, tally
from snaplaunch.config.masking import Mask
from snaplaunch.job.trackers import unsent_upload
from snaplaunch.report.cells import (
    gpu_texts,
    marks_explained,
    note_text,
    pruned_at,
    state_text,
    step_text,
    why_ended,
)
from snaplaunch.report.forecast import end_text, forecast_of, last_measured, outlook, speed_text
from snaplaunch.report.next_steps import next_steps
from snaplaunch.report.objectives import objectives_of
from snaplaunch.report.tables import table
from snaplaunch.report.timeline import Allocation, allocation
from snaplaunch.runs import advice
from snaplaunch.runs.failures import Failure
from snaplaunch.runs.history import Attempt
from snaplaunch.runs.metrics import metric_names
from snaplaunch.runs.metrics.rows import Row
from snaplaunch.runs.output import Output, format_metrics
from snaplaunch.runs.pruning import why_none_was_judged
from snaplaunch.runs.state import LIVE, State, Status
from snaplaunch.slurm.bad_nodes import left_nodes
from snaplaunch.slurm.observer import Observer

_MOST_TRIALS_SHOWN = 20  # of each sweep, when all runs are listed


def as_json(status: Status, observer: Observer) -> dict[str, Any]:
    """Return a run's record for `status --json`. The keys are public."""
    measured, forecast = last_measured(status), forecast_of(status, observer)
    spent = allocation(status, time.time())
    return {
        "name": status.identity.name,
        "path": str(status.run.path),
        "state": status.state,
        "launched": status.identity.created,
        "metrics": _latest_metrics(status),
        "notes": status.notes,
        "step": status.step,
        "max_steps": status.max_steps,
        "job_ids": status.job_ids,
        "attempts": [_attempt_json(attempt) for attempt in status.history.attempts],
        "failure": _failure_json(status.failure),
        "inexact": status.inexact,
        "caveats": status.caveats,
        "resume_check": check.result if (check := status.resume_check) else None,
        "code_from": status.identity.code_from,
        "after_run": status.identity.after and status.identity.after.path,
        "pruned": asdict(rung) if (rung := pruned_at(status)) else None,
        "why_cancelled": status.why_cancelled or None,
        "changed_packages": status.changed_packages,
        "steps_per_second": measured and measured.steps_per_second,
        "seconds_left": forecast and forecast.seconds_left,
        "links_short": forecast and forecast.links_short,
        "seconds": {re.sub(r"\W", "_", name): seconds for name, seconds in spent.parts.items()}
        or None,
        "gpu_hours": spent.gpu_hours,
        "metrics_lost_from": status.history.metrics_lost_from,
    }


def _attempt_json(attempt: Attempt) -> dict[str, Any]:
    names = ("hosts", "ranks", "log", "started", "ended", "start_step", "step", "outcome", "reason")
    return {
        "job_id": attempt.owner.job_id,
        **{name: getattr(attempt, name) for name in names},
        "failure": _failure_json(attempt.failure),
        "steps_per_second": attempt.steps_per_second,
        "gpu_use": attempt.gpus and attempt.gpus.use,
        "gpu_peak_memory": attempt.gpus and attempt.gpus.peak_memory,
    }


def _failure_json(failure: Failure | None) -> dict[str, Any] | None:
    names = ("kind", "rank", "message", "host", "traceback", "advice")
    return {name: getattr(failure, name) for name in names} if failure else None


def overview(
    statuses: Sequence[Status], found: Sequence[Status], observer: Observer
) -> Iterator[str]:
    """Yield a table of the single runs, then one for each sweep with the keys that differ.

    `statuses` are shown, and a sweep's heading counts all its trials among `found`.
    """
    whole: dict[str, list[Status]] = defaultdict(list)
    for status in found:
        whole[status.sweep_name].append(status)
    groups: dict[str, list[Status]] = defaultdict(list, {"": []})
    for status in sorted(statuses, key=lambda status: status.identity.created):
        groups[status.sweep_name].append(status)
    singles = groups.pop("")
    yield from table(
        [{"RUN": status.identity.name, **_progress(status, observer)} for status in singles]
    )
    for position, (sweep, trials) in enumerate(groups.items()):
        states = Counter(trial.state for trial in whole[sweep])
        yield from [""] if singles or position else []
        root, total = trials[0].run.sweep, len(whole[sweep])
        shown = f"; {len(trials)} shown" if len(trials) < total else ""
        note = note_text(root.notes())
        yield f"{sweep}: {count(total, 'trial')}, {tally(states.most_common())}{shown}" + (
            f". Note: {note}" if note else ""
        )
        if states.keys().isdisjoint(LIVE) and (idle := why_none_was_judged(root)):
            yield idle
        if len(trials) <= _MOST_TRIALS_SHOWN or len(trials) == len(statuses):
            later = [trial for trial in trials if trial.identity.awaits_draw][1:]
            hidden = {trial.run for trial in later}
            yield from _trial_table([t for t in trials if t.run not in hidden], observer)
            yield from [f"{count(len(later), 'more trial')} with no point yet."] if later else []
    yield from marks_explained(statuses)


def _trial_table(trials: Sequence[Status], observer: Observer) -> Iterator[str]:
    swept = [trial.identity.swept for trial in trials if not trial.problem]
    keys = [
        key
        for key in {key: None for values in swept for key in values}
        if len({repr(values.get(key)) for values in swept}) > 1
    ]

    def cell(status: Status, key: str) -> str:
        if key not in status.identity.swept:
            return ""
        return show(Mask(status.masked).value(key, status.identity.swept[key]))

    return table(
        [
            {
                "TRIAL": trial.run.path.name,
                **{key: cell(trial, key) for key in keys},
                **_progress(trial, observer),
            }
            for trial in trials
        ]
    )


def _progress(status: Status, observer: Observer) -> dict[str, str]:
    forecast, remark = forecast_of(status, observer), _remark(status, observer)
    if forecast and forecast.links_short:
        remark += f"; {count(forecast.links_short, 'link')} too few"
    if status.state == State.RUNNING and _full_disk(status):
        remark += "; its disk is full"
    return {
        "STARTED": moment(status.identity.created) if status.identity.created else "",
        "STATE": state_text(status),
        "STEP": step_text(status),
        "METRIC": _metric_text(status),
        "STEPS/S": speed_text(last_measured(status)) if forecast or status.state in LIVE else "",
        "ENDS": end_text(status, forecast),
        "DETAIL": remark,
        "NOTE": note_text(status.notes),
    }


def _latest_metrics(status: Status) -> Row:
    latest = Output(status.run.output).latest_metrics() if status.history.attempts else {}
    return {name: value for name, value in latest.items() if name != "step"}


def _returned(status: Status) -> Row:
    found = objectives_of(status.run) if status.state == State.FINISHED else {}
    return {name: objective.value for name, objective in found.items()}


def _metric_text(status: Status) -> str:
    latest = _latest_metrics(status) or _returned(status)
    name = metric_names.preferred(latest)
    return format_metrics({name: latest[name]}) if name else ""


def _remark(status: Status, observer: Observer) -> str:
    if status.problem:
        return status.problem
    if status.failure:
        return status.failure.headline[:120]
    if status.state in LIVE:
        return next(_jobs(status, observer), status.whereabouts)
    if status.state == State.INTERRUPTED:
        return (
            _ending(status.last, status)
            if status.history.current_attempts and status.last
            else "it never started"
        )
    return why_ended(status) or (status.last.trouble[:120] if status.last else "")


def _jobs(status: Status, observer: Observer) -> Iterator[str]:
    jobs = observer.jobs_of(status)
    if jobs is None:
        yield observer.why_unseen(status.carrier)
    elif status.pack and not all(job.pending for job in jobs):
        own = status.history.submission.job_ids[-1:] if status.state == State.RUNNING else []
        jobs = [job for job in jobs if job.id in own]
    elif status.pack:
        jobs = jobs[:1]
    for job in jobs or ():
        if job.pending:
            yield f"job {job.id} waits: {'its turn' if job.reason == 'None' else job.reason}"
        else:
            left = f", time left {job.time_left}" if job.time_left[:1].isdigit() else ""
            yield f"job {job.id} {job.state.lower()}{left}"


def detail(status: Status, observer: Observer) -> Iterator[str]:
    yield f"{status.identity.name}: {state_text(status)}" + (
        f", step {step}" if (step := step_text(status)) else ""
    )
    yield f"  {status.run.path}"
    if status.problem:
        yield status.problem
        yield from next_steps([status], observer, named=True)
        return
    if status.identity.code_from:
        yield f"  code from {status.identity.code_from}"
    yield from (f"  note: {note}" for note in status.notes)
    if why := why_ended(status):
        yield f"  {why}"
    elif status.identity.after:
        yield f"  follows {status.identity.after.path}"
    if status.identity.init_from:
        yield f"  started from {status.identity.init_from}"
    changes = (
        " ".join(submission.overrides)
        for submission in status.history.submissions
        if submission.overrides
    )
    yield from (f"  resumed with {line}" for line, _ in itertools.groupby(changes))
    if metrics := format_metrics(Output(status.run.output).latest_metrics() | _returned(status)):
        yield f"  {metrics}"
    if status.was_shrunk:
        yield "  Recovery shrank the micro-batch, so the weights differ from an unbroken run's."
    lead = "It may be inexact" if status.inexact else "A resume may be inexact"
    yield from (f"  {lead}: {text}" for text in status.caveats)
    if check := status.resume_check:
        yield f"  Resume check: {check}"
    if status.mismatches:
        yield f"  It went on with what had changed since its launch: {some(status.mismatches)}."
    yield from (f"  {line}" for line in marks_explained([status]))
    if status.state in LIVE:
        yield from (f"  {line}" for line in list(_jobs(status, observer)) or [status.whereabouts])
    if forecast := forecast_of(status, observer):
        yield from (f"  {line}" for line in outlook(status, forecast))
    if status.history.attempts:
        yield f"  {_time_text(allocation(status, time.time()))}"
    if status.last and status.state not in (*LIVE, State.PRUNED) and status.last.unsaved:
        yield f"  {status.last.unsaved}"
    if status.state == State.FINISHED and (upload := unsent_upload(status.run)):
        yield f"  {upload} was not sent to W&B."
    if troubled := [attempt for attempt in status.history.current_attempts if attempt.trouble]:
        when = "" if troubled[-1] == status.last else f"In attempt {troubled[-1].number}: "
        yield f"  {when}{troubled[-1].trouble}"
    elif status.state in LIVE and (full := _full_disk(status)):
        yield f"  The disk that holds {full} is full, so the step and the log may lag behind."
    if status.state != State.FINISHED and (left := left_nodes(status.history)):
        way_out = " If too few others are in service, cancel and resume it."
        is_waiting = status.state == State.QUEUED
        yield f"  It has left {some(left)} after failures there.{way_out if is_waiting else ''}"
    if status.original:
        yield f"  It is a copy of {status.original.path}, which may be live."
    yield from (f"  {line}" for line in next_steps([status], observer, named=True))
    if status.history.attempts:
        yield ""
        yield from table([_attempt_row(attempt, status) for attempt in status.history.attempts])
    if status.failure:
        yield from ("", status.failure.explanation())
        if status.failure.may_need_fork and not advice.if_not_ours(status.run):
            yield advice.fork(status.run)


def _time_text(spent: Allocation) -> str:
    hours = f", {spent.gpu_hours:,.2f} GPU-hours" if spent.gpu_hours else ""
    shares = ", ".join(
        f"{name} {seconds / spent.seconds:.0%}" for name, seconds in spent.parts.items() if seconds
    )
    return f"Time: {duration(spent.seconds)}{hours}" + (f" ({shares})." if shares else ".")


def _full_disk(status: Status) -> Path | None:
    with suppress(OSError):
        for folder in (status.run.path, status.run.output):
            if not shutil.disk_usage(folder).free:
                return folder
    return None


def _attempt_row(attempt: Attempt, status: Status) -> dict[str, str]:
    end = status.end_of(attempt, time.time())
    return {
        "ATTEMPT": str(attempt.number),
        "JOB": attempt.owner.job_id or "",
        "HOSTS": some(attempt.hosts, 2),
        "STARTED": moment(attempt.started),
        "TOOK": duration(max(0, end - attempt.started)),
        "STEPS": f"{attempt.start_step}-{attempt.step}" if attempt.step else "",
        "STEPS/S": speed_text(attempt),
        **dict(zip(("GPU USE", "GPU MEMORY"), gpu_texts(attempt.gpus), strict=True)),
        "LOG": attempt.log,
        "OUTCOME": _ending(attempt, status),
    }


def _ending(attempt: Attempt, status: Status) -> str:
    return status.state if status.is_under_way(attempt) else attempt.ending[:120]
