"""When a run will end, and whether its links have the time for that."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from snaplaunch.common.records import read_if_whole
from snaplaunch.common.wording import duration, moment
from snaplaunch.runs import advice
from snaplaunch.runs.history import Attempt
from snaplaunch.runs.spec import JobSpec, SlurmSpec
from snaplaunch.runs.state import LIVE, State, Status
from snaplaunch.slurm.commands import Job
from snaplaunch.slurm.observer import Observer
from snaplaunch.slurm.options import exact_seconds, lead_of

_NO_FORECAST = (State.FINISHED, State.PRUNED, State.UNKNOWN)


@dataclass(frozen=True)
class Forecast:
    seconds_left: float  # of training
    seconds_starting: float = 0  # that the links to come need before they train
    seconds_short: float | None = None  # that the links lack; None for a run without limits
    links_short: int | None = None
    is_requeuing: bool = False


def last_measured(status: Status) -> Attempt | None:
    """The latest attempt whose speed is known."""
    return next(
        (attempt for attempt in reversed(status.history.attempts) if attempt.steps_per_second), None
    )


def forecast_of(status: Status, observer: Observer) -> Forecast | None:
    measured = last_measured(status)
    speed = measured and measured.steps_per_second
    if (
        not (measured and speed and status.max_steps and status.last)
        or status.state in _NO_FORECAST
        or status.identity.fetched
    ):
        return None
    step = status.step if status.state == State.RUNNING else status.last.saved_step
    left = max(0, status.max_steps - step) / speed
    if status.state not in LIVE:
        return Forecast(left)
    jobs, spec = observer.jobs_of(status), read_if_whole(status.run.spec_file, JobSpec)
    if jobs and spec and spec.slurm and not status.pack:
        start_up = (measured.training_since or measured.started) - measured.started
        with suppress(ValueError):  # a job has no limit, or none yet
            return with_links(
                left, start_up, jobs, spec.slurm, len(status.history.submission.job_ids)
            )
    return Forecast(left)


def with_links(
    left: float, start_up: float, jobs: Sequence[Job], spec: SlurmSpec, submitted: int
) -> Forecast:
    """Forecast a chain. A link trains for its time limit, less start-up and the signal lead."""
    lead = lead_of(spec.sbatch_options)
    whole = max(1, exact_seconds(jobs[-1].time_limit) - lead - start_up)  # for a new link
    running = sum(max(0, exact_seconds(job.time_left) - lead) for job in jobs if not job.pending)
    waiting = sum(job.pending for job in jobs)
    is_requeuing = spec.executor == "submitit"
    to_come = (
        spec.max_num_timeout - jobs[-1].restart_count
        if is_requeuing
        else spec.max_links - submitted
    )
    later = max(0, left - running)
    short = max(0, later - (waiting + max(0, to_come)) * whole)
    starting = math.ceil(later / whole) * start_up
    return Forecast(left, starting, short, math.ceil(short / whole), is_requeuing)


def outlook(status: Status, forecast: Forecast) -> Iterator[str]:
    speed = speed_text(last_measured(status))
    yield f"At {speed} steps/s, {duration(forecast.seconds_left)} of training is left."
    if forecast.links_short and forecast.seconds_short:
        more = "" if forecast.is_requeuing else f" job_sequence_length={forecast.links_short}"
        gap = duration(forecast.seconds_short)
        yield f"Its links end {gap} too early: it needs {forecast.links_short} more."
        yield f"When they have ended: {advice.resume(status.run)}{more}"
    elif end := end_text(status, forecast):
        enough = (
            "Its links are enough, and if none has to wait it"
            if forecast.links_short == 0
            else "It"
        )
        yield f"{enough} ends at {end}."
    elif forecast.links_short == 0:
        yield "Its links are enough."


def end_text(status: Status, forecast: Forecast | None) -> str:
    if status.state != State.RUNNING or forecast is None or forecast.links_short:
        return ""
    return moment(time.time() + forecast.seconds_left + forecast.seconds_starting)


def speed_text(attempt: Attempt | None) -> str:
    speed = attempt and attempt.steps_per_second
    if not speed:
        return ""
    return f"{speed:.3g}" if speed < 100 else f"{speed:.0f}"
