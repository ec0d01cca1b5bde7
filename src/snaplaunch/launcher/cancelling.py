"""Stop runs: by asking them to save, or by force."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from snaplaunch.backends.observer import Observer
from snaplaunch.backends.slurm import Slurm, SlurmError
from snaplaunch.job import recovery
from snaplaunch.job.closing import close
from snaplaunch.runs.claim import seize
from snaplaunch.runs.evidence import CANCELLED
from snaplaunch.runs.folder import Run
from snaplaunch.runs.owner import this_process
from snaplaunch.runs.state import LIVE, Status, status_of
from snaplaunch.runs.wording import say

_PATIENCE = {"running": 300, "unknown": 15}  # seconds to wait for a run in this state to save


def cancel(runs: Sequence[Run], force: bool) -> list[Status]:
    """Stop those that are live, and give how each stands afterwards."""
    observer = Observer()
    statuses = [status_of(run, observer) for run in runs]
    live = [each for each in statuses if each.state in LIVE and not each.problem]
    for status in live:  # the runner watches for this, and so does any link that starts anyway
        status.run.cancel_marker(status.history.submission.number).touch()
    _cancel_jobs(live, observer, force)
    if force:
        for run in runs:
            _free(run)
    else:
        _wait(live)
    observer = Observer()
    return [status_of(each.run, observer) for each in live]


def _cancel_jobs(statuses: Sequence[Status], observer: Observer, force: bool) -> None:
    """The job that is training is spared, since Slurm would give it only seconds to save."""
    by_cluster: dict[str | None, list[str]] = defaultdict(list)
    for status in statuses:
        submission, attempt = status.history.submission, status.history.open_attempt
        spared = (
            attempt.owner.job_id if attempt and status.state != "queued" and not force else None
        )
        jobs = observer.live_jobs(submission)
        ids = submission.job_ids if jobs is None else [job.id for job in jobs]
        by_cluster[submission.cluster] += [each for each in ids if each != spared]
    for cluster, ids in by_cluster.items():
        try:
            Slurm(cluster).cancel(ids)
        except SlurmError as error:
            say(f"warning: scancel failed, but the jobs will do nothing: {error}", to_stderr=True)


def _wait(statuses: Sequence[Status]) -> None:
    start, pause = time.monotonic(), 0.2
    while statuses := [s for s in statuses if time.monotonic() < start + _PATIENCE.get(s.state, 0)]:
        time.sleep(pause)
        pause = min(1.5 * pause, 5)
        observer = Observer()
        statuses = [status_of(each.run, observer) for each in statuses]


def _free(run: Run) -> None:
    """Take the claim. A runner that still lives sees that, and ends its ranks without saving."""
    with seize(run.claims, this_process()):
        status = status_of(run, Observer())
        if attempt := status.history.open_attempt:
            run.attempt(attempt.number).flag("abort")
            closed = close(run, run.spec(), attempt, vanished=True)
            if closed.outcome != "finished":
                closed = replace(closed, outcome="interrupted", reason=CANCELLED, failure=None)
                closed = replace(closed, action=recovery.HAND_OVER)
            run.write_vital(run.history_file, status.history.with_attempt(closed))
