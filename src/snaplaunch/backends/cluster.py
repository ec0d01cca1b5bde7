"""Start runs through Slurm: as chains, as job arrays, packed, or as jobs that submitit requeues."""

import itertools
import os
import re
import signal
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from snaplaunch.backends.backend import Backend
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import sync_all, write_record
from snaplaunch.common.terminal import Bar, Terminal
from snaplaunch.common.wording import count, os_error, say
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.launcher.writing import Undo
from snaplaunch.runs import advice
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History, Submission
from snaplaunch.runs.packs import Pack, PackFolder
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.slurm import chain
from snaplaunch.slurm.commands import Slurm, SlurmError

_SUBMIT_LIMIT = re.compile(r"MaxSubmit|MaxJobCount|submit limit|temporarily un", re.IGNORECASE)


class Batch(ABC):
    """A group of jobs that is submitted entirely or not at all."""

    runs: Sequence[PlannedRun]
    folder: Path  # its jobs' working directory
    lines: dict[str, list[str]]  # the sbatch lines, by the placeholder for each job's id

    def submit(self, line: list[str], held: chain.HeldJobs) -> str:
        return held.submit(line)

    @abstractmethod
    def record(self, ids: list[str], **where: str | None) -> list[str]:
        """Write down the submitted jobs and their cluster. Return a line about each."""

    def smaller(self, plan: Plan) -> Sequence["Batch"]:
        """Return the batches to try in its place at the site's submit limit, if there are any."""
        return []


def _record_jobs(planned: PlannedRun, ids: list[str], **where: str | None) -> list[str]:
    # We marked the run `queued` and its jobs are held, so nothing else writes it.
    planned.check_current()
    write_record(planned.run.history_file, planned.history.with_jobs(ids, **where))
    first_log = planned.history.submission.first_log
    return [f"Job {job}: {planned.run.slurm_log(first_log + n)}" for n, job in enumerate(ids)]


def _links(
    run: Run, spec: SlurmSpec, submission: Submission, after: list[str], names: Iterator[str]
) -> dict[str, list[str]]:
    """Return the sbatch lines of one chain, by the placeholders of their jobs."""
    lines: dict[str, list[str]] = {}
    for link in range(spec.links):
        line = chain.link_command(run, spec, submission, link, [*after, *lines])
        lines[next(names)] = line
    return lines


class Chain(Batch):
    """One run's links, each of which waits for those before it."""

    def __init__(self, planned: PlannedRun, after: list[str], names: Iterator[str]) -> None:
        self.runs, self.folder = [planned], planned.run.path
        self.lines = _links(planned.run, _spec(planned), planned.history.submission, after, names)

    def record(self, ids: list[str], **where: str | None) -> list[str]:
        return _record_jobs(self.runs[0], ids, **where)


class Requeuing(Chain):
    """A chain of one link, which starts submitit's script in place of the proxy."""

    def submit(self, line: list[str], held: chain.HeldJobs) -> str:
        from snaplaunch.backends import through_submitit

        (planned,) = self.runs
        number = planned.history.submission.number
        return through_submitit.submit(planned.run, _spec(planned), number, held, line)


class Array(Batch):
    """Trials of one link each, which ask for the same resources."""

    def __init__(self, plan: Plan, runs: Sequence[PlannedRun], after: list[str], name: str) -> None:
        self.runs, self.folder, self._after = runs, plan.root.path, after
        self._table = plan.root.arrays / os.urandom(4).hex()
        options, limit = _spec(runs[0]).sbatch_options, plan.max_parallel
        line = chain.array_command(plan.root, options, self._table, len(runs), limit, after)
        self.lines = {name: line}

    def submit(self, line: list[str], held: chain.HeldJobs) -> str:
        chain.write_array_table(
            self._table, [(planned.run, planned.history.submission) for planned in self.runs]
        )
        return held.submit(line)

    def record(self, ids: list[str], **where: str | None) -> list[str]:
        tasks = ((planned, f"{ids[0]}_{index}") for index, planned in enumerate(self.runs))
        return [line for planned, task in tasks for line in _record_jobs(planned, [task], **where)]

    def smaller(self, plan: Plan) -> Sequence[Batch]:
        """Split the array in two.

        The second half keeps the placeholder, so that jobs that waited for the whole wait for it.
        """
        (name,), half = self.lines, len(self.runs) // 2
        if not half:
            return []
        first = Array(plan, self.runs[:half], self._after, f"{name}.{half}")
        after = [*plan.waits.job_ids, *first.lines] if plan.max_parallel else self._after
        return [first, Array(plan, self.runs[half:], after, name)]


class Packed(Batch):
    """The chains of jobs that take a pack's trials in turn."""

    def __init__(self, plan: Plan, pack: Pack, after: list[str], names: Iterator[str]) -> None:
        self.runs = [run for run in plan.runs if run.history.submission.pack == pack.name]
        self.folder, self.lines = plan.root.path, {}
        self._pack, self._after, self._home = pack, after, PackFolder(plan.root, pack.name)
        first = History().submitted(on_slurm=True, max_steps=None, overrides=[], folder=self.folder)
        self._chains = [first.with_submission(number=n, pack=pack.name) for n in range(pack.chains)]
        for history in self._chains:
            self.lines |= _links(plan.root, pack.slurm, history.submission, after, names)

    def record(self, ids: list[str], **where: str | None) -> list[str]:
        for planned in self.runs:
            planned.check_current()
        home, links, lines = self._home, self._pack.slurm.links, []
        home.path.mkdir(parents=True, exist_ok=True)
        write_record(home.record, self._pack)
        for number, history in enumerate(self._chains):
            own = ids[number * links :][:links]
            write_record(home.chain_file(number), history.with_jobs(own, **where))
            lines += [f"Job {job}: {home.log(number, link)}" for link, job in enumerate(own)]
        sync_all([home.path.parent, home.sweep.meta])
        return lines

    def smaller(self, plan: Plan) -> Sequence[Batch]:
        """Halve the number of chains. They take all the trials even so."""
        fewer = replace(self._pack, chains=self._pack.chains // 2)
        return [Packed(plan, fewer, self._after, iter(self.lines))] if fewer.chains else []


class Cluster(Backend):
    may_be_refused = True

    def __init__(self, plan: Plan) -> None:
        self._batches = deque(_batches(plan))
        lines = {name: line for batch in self._batches for name, line in batch.lines.items()}
        self.commands = [*lines.values(), ["scontrol", "release", ",".join(lines)]]
        self._ids: dict[str, str] = {}  # by placeholder
        self._runs_sent, self._job_lines = 0, list[str]()

    def start(self, plan: Plan, undo: Undo, terminal: Terminal) -> int:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the jobs outlive the terminal anyway
        try:
            with Bar("Submitting", len(plan.runs)) as bar:
                while self._batches:
                    bar.show(self._runs_sent)
                    self._send_next(plan, undo)
        except (SlurmError, OSError, KeyboardInterrupt, SystemExit) as error:
            cause = os_error(error, plan.root.path) if isinstance(error, OSError) else str(error)
            is_signal = not isinstance(error, Exception)
            if undo.is_possible and is_signal:
                raise
            if undo.is_possible:
                refusal = "It could not be submitted, and nothing is left queued:"
                raise Refusal(refusal, cause) from error
            part = f"Only {self._runs_sent} of {count(len(plan.runs), 'trial')} were queued."
            part = part if self._runs_sent else "Submitting was cut short."
            say(*_shortened(self._job_lines))
            say(
                part if is_signal else f"{part} {cause}",
                f"Nothing is lost. Complete it with: {advice.resume(plan.root)}",
                to_stderr=True,
            )
            return 1
        say(*_shortened(self._job_lines))
        plan.tell(f"Watch it with: {advice.command('status', plan.root)}")
        return 0

    def _send_next(self, plan: Plan, undo: Undo) -> None:
        batch = self._batches.popleft()
        try:
            self._send(batch, plan, undo)
        except SlurmError as error:
            if not (_SUBMIT_LIMIT.search(str(error)) and (parts := batch.smaller(plan))):
                raise
            self._batches.extendleft(reversed(parts))
            self._ids |= dict.fromkeys(batch.lines, "")

    def _send(self, batch: Batch, plan: Plan, undo: Undo) -> None:
        """Submit the jobs held, record their ids, and then release them."""
        with chain.all_or_nothing(batch.folder, None, plan.live_job_ids, undo.give_up) as held:
            for job, line in batch.lines.items():
                self._ids[job] = batch.submit(chain.with_job_ids(line, self._ids), held)
            name = held.slurm.cluster or Slurm().settings().get("ClusterName")
            lines = batch.record(held.ids, cluster=held.slurm.cluster, cluster_name=name)
        self._runs_sent += len(batch.runs)
        self._job_lines += lines


def _spec(planned: PlannedRun) -> SlurmSpec:
    spec = planned.spec.slurm
    assert spec
    return spec.excluding(planned.exclude)


def _batches(plan: Plan) -> Iterator[Batch]:
    """Group the runs into batches.

    With `sweep.max_parallel`, each batch waits for the last in its lane.
    """
    limit, names = plan.max_parallel, (f"JOB{number}" for number in itertools.count(1))
    lanes: dict[int, list[str]] = defaultdict(lambda: plan.live_job_ids)

    def after(lane: int) -> list[str]:
        return [*plan.waits.job_ids, *(lanes[lane] if limit else [])]

    parents = list(dict.fromkeys(job for planned in plan.runs for job in planned.after_jobs))
    for pack in plan.packs:
        yield (packed := Packed(plan, pack, [*after(0), *parents], names))
        lanes[0] = list(packed.lines)
    if plan.packs:
        return
    chains, groups = [], defaultdict(list)
    for planned in plan.runs:
        spec = _spec(planned)
        if (
            plan.sweep
            and spec.max_links == 1
            and spec.executor == "sbatch"
            and not planned.after_jobs
        ):
            groups[tuple(spec.sbatch_options.items())].append(planned)
        else:
            chains.append(planned)
    size = Slurm().max_array_size() if groups else 0
    if not size or (limit and chains):  # lanes of chains cannot share a limit with an array
        chains, groups = plan.runs, defaultdict(list)

    for runs in groups.values():
        for at in range(0, len(runs), size):
            yield (array := Array(plan, runs[at : at + size], after(0), next(names)))
            lanes[0] = list(array.lines)
    for position, planned in enumerate(chains):
        lane = position % (limit or 1)
        kind = Requeuing if _spec(planned).executor == "submitit" else Chain
        yield (batch := kind(planned, [*after(lane), *planned.after_jobs], names))
        lanes[lane] = list(batch.lines)


def _shortened(lines: list[str]) -> list[str]:
    return lines if len(lines) <= 40 else [*lines[:20], f"... {len(lines) - 21:,} more", lines[-1]]
