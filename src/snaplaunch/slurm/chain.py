"""Chains of dependent jobs, and arrays: their sbatch lines, and submitting all or none."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from snaplaunch.common.records import publishing, sync
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Submission
from snaplaunch.runs.packs import PackFolder
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.slurm.commands import Slurm, SlurmError, flags


def sbatch(options: Mapping[str, str], folder: Path, log: str, after: Sequence[str]) -> list[str]:
    """Return the start of every sbatch line. Jobs are held until their ids are recorded."""
    ours = {
        "chdir": str(folder),
        "output": f"{str(folder).replace('%', '%%')}/{log}",
        "open-mode": "append",
        "export": "ALL",
    }
    if after:
        ours["dependency"] = "afterany:" + ":".join(after)
    return ["sbatch", "--parsable", "--hold", *flags({**options, **ours})]


def with_job_ids(line: Sequence[str], ids: Mapping[str, str]) -> list[str]:
    """Replace the placeholders in an sbatch line's `--dependency` with the jobs' ids.

    An empty id is of a job that was left out.
    """

    def filled(dependency: str) -> str:
        names = (ids.get(name, name) for name in dependency.split(":"))
        return ":".join(dict.fromkeys(filter(None, names)))

    return [filled(word) if word.startswith("--dependency=") else word for word in line]


def extended_dependency(dependency: str, link: str, later: Sequence[str]) -> str | None:
    """Add a chain's later links to a dependency on `link`. Return None if nothing changes."""
    awaited = re.findall(r"afterany:(\d+(?:_[\d*]+)?)", dependency)
    if link not in awaited or set(later) <= set(awaited):
        return None
    ids = (job_id.removesuffix("_*") for job_id in dict.fromkeys([*awaited, *later]))
    return "afterany:" + ":".join(ids)


def link_command(
    run: Run, spec: SlurmSpec, submission: Submission, link: int, after: Sequence[str]
) -> list[str]:
    """Return a link's sbatch line.

    A link waits for all earlier ones, so cancelling one by hand never lets two run at once.
    """
    options = dict(spec.sbatch_options)
    if events := options.pop("mail-type", None):
        is_last = link >= spec.links - 1
        if mail := mail_events(events, first=link == 0, last=is_last):
            options["mail-type"] = mail
    log, arguments = run.slurm_log(submission.first_log + link), [str(submission.number)]
    if submission.pack:  # then `run` is the sweep, and the submission one of its pack's chains
        log = PackFolder(run, submission.pack).log(submission.number, link)
        arguments = ["--pack", submission.pack, *arguments, sys.executable]
    start = sbatch(options, run.path, str(log.relative_to(run.path)), after)
    return [*start, str(run.proxy), str(run.path), *arguments]


def mail_events(events: str, *, first: bool, last: bool) -> str:
    """Return a link's `--mail-type`: the first link mails the start, and the last the end."""
    if first and last:
        return events
    asked = events.upper().replace("ALL", "BEGIN,END,FAIL").split(",")
    return ",".join(event for event in asked if (first if event == "BEGIN" else last))


def array_command(
    sweep: Run,
    options: Mapping[str, str],
    table: Path,
    size: int,
    max_parallel: int | None,
    after: Sequence[str],
) -> list[str]:
    indices = f"0-{size - 1}" + (f"%{max_parallel}" if max_parallel else "")
    options = {**options, "array": indices}
    # A task moves to its trial's log at once. This one gets only what Slurm itself has to say.
    log = f"{sweep.arrays.relative_to(sweep.path)}/%A_%a.log"
    return [
        *sbatch(options, sweep.path, log, after),
        str(sweep.proxy),
        str(sweep.path),
        "--array",
        table.name,
    ]


def write_array_table(table: Path, tasks: Sequence[tuple[Run, Submission]]) -> None:
    """Write one line for each task of an array, which slurm_job_proxy.sh reads."""
    table.parent.mkdir(exist_ok=True)
    with publishing(table) as partial, partial.open("w") as file:
        for trial, submission in tasks:
            log = trial.slurm_log(submission.first_log)
            print(trial.path.name, submission.number, log.name, file=file)
    sync(table.parent.parent)


class HeldJobs:
    """Jobs that are in the queue but cannot start yet."""

    def __init__(self, slurm: Slurm) -> None:
        self.slurm = slurm
        self.ids: list[str] = []

    def add(self, job_id: str, cluster: str | None) -> str:
        self.slurm = Slurm(cluster)
        self.ids.append(job_id)
        return job_id

    def submit(self, command: Sequence[str]) -> str:
        return self.add(*self.slurm.submit(command))


@contextmanager
def all_or_nothing(
    folder: Path,
    cluster: str | None,
    keep: Sequence[str] = (),
    no_return: Callable[[], None] = lambda: None,
) -> Iterator[HeldJobs]:
    """Release the jobs that the block submits for `folder`, or cancel them all if it fails.

    `no_return` is called once jobs may outlive this call: before their release, which can take
    effect and still report a failure, or when there is no proof that they were cancelled.
    """
    held = HeldJobs(Slurm(cluster))
    try:
        yield held
        no_return()
    except BaseException:
        withdrawn = False
        try:
            withdrawn = _withdraw(held, folder, keep)
        finally:
            if not withdrawn:
                no_return()
        raise
    held.slurm.release(held.ids)


def _withdraw(held: HeldJobs, folder: Path, keep: Sequence[str]) -> bool:
    """Cancel the jobs, and return whether it is certain that none is left."""
    # sbatch can queue a job and still report a time-out, so look for what it left.
    queue = held.slurm.queue(os.getuid())
    unreported = [
        job.id
        for job in (queue or {}).values()
        if job.folder == str(folder) and job.is_ours and job.held and job.id not in keep
    ]
    try:
        held.slurm.cancel(list(dict.fromkeys([*held.ids, *unreported])))
    except SlurmError:
        return False
    return queue is not None
