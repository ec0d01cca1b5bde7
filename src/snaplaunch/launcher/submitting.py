"""Send a plan's runs to Slurm, as chains and job arrays."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from snaplaunch.common.records import write_record
from snaplaunch.launcher.plan import Plan, PlannedRun
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.slurm import arrays, chain, commands
from snaplaunch.slurm.commands import Slurm, SlurmError

_SUBMIT_LIMIT = re.compile(r"MaxSubmit|submit limit|temporarily un", re.IGNORECASE)

Sbatch = Callable[[list[str]], str]
"""Takes an sbatch line, and gives the job's id."""


@dataclass(frozen=True)
class Batch:
    """What is submitted whole or not at all: one run's chain, or one array."""

    runs: Sequence[PlannedRun]
    table: str | None = None  # the name of an array's table
    lane: int | None = None  # batches in one lane follow each other

    @property
    def spec(self) -> SlurmSpec:
        spec, exclude = self.runs[0].spec.slurm, self.runs[0].exclude
        assert spec
        avoiding = {"exclude": exclude} if exclude else {}
        return replace(spec, sbatch_options=spec.sbatch_options | avoiding)


def batches(plan: Plan) -> list[Batch]:
    limit = plan.max_parallel
    chains, groups = [], defaultdict(list)
    for each in plan.runs:
        spec = Batch([each]).spec
        if plan.sweep and spec.max_links == 1 and spec.executor == "sbatch":
            groups[tuple(spec.sbatch_options.items())].append(each)
        else:
            chains.append(each)
    size = (Slurm().max_array_size() if commands.installed() else 1000) if groups else 0
    if not size or (limit and chains):  # lanes of chains cannot share a limit with an array
        return [Batch([run], lane=i % limit if limit else None) for i, run in enumerate(plan.runs)]
    parts = (runs[at : at + size] for runs in groups.values() for at in range(0, len(runs), size))
    return [*(_array(part, 0 if limit else None) for part in parts), *(Batch([c]) for c in chains)]


def _array(runs: Sequence[PlannedRun], lane: int | None) -> Batch:
    return Batch(runs, os.urandom(4).hex(), lane)


class Dispatcher:
    """Forms each batch's sbatch lines. `print_only` and a launch differ only in their `sbatch`."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lanes: dict[int, list[str]] = defaultdict(lambda: plan.live_job_ids)

    def send(self, batch: Batch, sbatch: Sbatch) -> list[list[str]]:
        """The job ids of each run in the batch."""
        plan, spec = self._plan, batch.spec
        after = [*plan.waits.job_ids, *([] if batch.lane is None else self._lanes[batch.lane])]
        if batch.table:
            table, size = plan.root.arrays / batch.table, len(batch.runs)
            options = spec.sbatch_options
            ids = [
                sbatch(
                    arrays.array_command(plan.root, options, table, size, plan.max_parallel, after)
                )
            ]
            result = [[f"{ids[0]}_{index}"] for index in range(size)]
        else:
            (planned,), ids = batch.runs, []
            submission = planned.history.submission
            for link in range(spec.links):
                line = chain.link_command(planned.run, spec, submission, link, [*after, *ids])
                ids.append(sbatch(line))
            result = [ids]
        if batch.lane is not None:
            self._lanes[batch.lane] = ids
        return result


def submit(plan: Plan, no_return: Callable[[], None]) -> Iterator[tuple[PlannedRun, list[str]]]:
    """Yield each run with its job ids, once they are on record and free to start.

    `no_return` is called as soon as a job may be left in the queue.
    """
    dispatcher, pending = Dispatcher(plan), deque(batches(plan))
    while pending:
        batch = pending.popleft()
        try:
            yield from _submit_whole(plan, batch, dispatcher, no_return)
        except SlurmError as error:
            if len(batch.runs) == 1 or not _SUBMIT_LIMIT.search(str(error)):
                raise
            half = len(batch.runs) // 2  # a part of the array may still fit
            pending.extendleft(
                _array(part, batch.lane) for part in (batch.runs[half:], batch.runs[:half])
            )


def _submit_whole(
    plan: Plan, batch: Batch, dispatcher: Dispatcher, no_return: Callable[[], None]
) -> list[tuple[PlannedRun, list[str]]]:
    first = batch.runs[0]
    if batch.table:
        tasks = [(each.run, each.history.submission) for each in batch.runs]
        arrays.write_table(plan.root.arrays / batch.table, tasks)
    folder = plan.root.path if batch.table else first.run.path
    with chain.all_or_nothing(folder, None, plan.live_job_ids, no_return) as held:
        sbatch: Sbatch = held.submit
        if batch.spec.executor == "submitit":
            from snaplaunch.slurm import through_submitit

            sbatch = partial(
                through_submitit.submit,
                first.run,
                batch.spec,
                first.history.submission.number,
                held,
            )
        sent = list(zip(batch.runs, dispatcher.send(batch, sbatch), strict=True))
        # These runs are `queued` in our name and their jobs are held, so nobody else writes them.
        for each, ids in sent:
            each.check_current()
            history = each.history.with_jobs(ids, held.slurm.cluster)
            write_record(each.run.history_file, history)
    return sent
