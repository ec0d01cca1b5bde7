"""Judge an attempt from what it left behind. Everything here is a pure function."""

import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from snaplaunch.client import Post
from snaplaunch.job.program import Program, program_of
from snaplaunch.runs import failures
from snaplaunch.runs.attempts import NodeRecord, RankRecord, RankView, Stop
from snaplaunch.runs.failures import Failure, FailureKind, kind_from_text
from snaplaunch.runs.history import Outcome

_TYPED = {cls.__name__: cls.kind for cls in failures.RunError.__subclasses__()}
_WAITING = re.compile(r"torch/(distributed|autograd|nn/parallel)/|training/group\.py")


@dataclass(frozen=True)
class Evidence:
    ranks: int
    built_in: bool
    nodes: list[NodeRecord]
    records: dict[int, RankRecord]
    stops: list[Stop]
    noticed: Failure | None = None  # by the runner: a hang, a lost agent or node, a bad set-up

    @property
    def views(self) -> Iterator[tuple[RankView, str]]:
        return ((view, node.host) for node in self.nodes for view in node.ranks)

    @cached_property
    def _posts(self) -> dict[int, Post]:
        """A rank that left a record has posted, also if its agent did not live to tell."""
        told = {view.rank: view.post for view, _ in self.views if view.has_posted}
        return dict.fromkeys(self.records, Post(ticks=1)) | told

    def program(self, rank: int) -> Program:
        return program_of(self.built_in, self._posts.get(rank, Post()))


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    failure: Failure | None = None


def judge(evidence: Evidence) -> Verdict:
    done = _finished_ranks(evidence)
    if len(done) == evidence.ranks and len({each.step for each in evidence.records.values()}) < 2:
        return Verdict(Outcome.FINISHED)
    found = sorted(_failures(evidence), key=lambda failure: failure.time)
    causes = [failure for failure in found if not failure.is_consequence]
    if causes:
        return Verdict(Outcome.FAILED, causes[0])
    if evidence.noticed:
        is_hang = evidence.noticed.kind == FailureKind.HANG
        return Verdict(
            Outcome.FAILED,
            _with_stacks(evidence.noticed, evidence) if is_hang else evidence.noticed,
        )
    if evidence.stops:
        return Verdict(Outcome.INTERRUPTED)
    if done and (found or len(done) == evidence.ranks):
        return Verdict(Outcome.FAILED, _left_early(done, evidence))
    return Verdict(Outcome.FAILED, found[0]) if found else Verdict(Outcome.INTERRUPTED)


def _finished_ranks(evidence: Evidence) -> list[int]:
    views = {view.rank: view for view, _ in evidence.views}

    def finished(rank: int) -> bool:
        return evidence.program(rank).has_finished(views.get(rank), evidence.records.get(rank))

    return list(filter(finished, range(evidence.ranks)))


def _failures(evidence: Evidence) -> Iterator[Failure]:
    stopping = any(not stop.is_warning for stop in evidence.stops)
    yield from (node.failure for node in evidence.nodes if node.failure)
    views = {view.rank: view for view, _ in evidence.views}
    for rank, record in evidence.records.items():
        if failure := record.failure:
            if rank in views and views[rank].oom_killed and failure.kind == FailureKind.NODE:
                failure = replace(
                    failure, kind=FailureKind.OOM
                )  # the kernel chose a loader's worker
            if (
                failure.kind != FailureKind.NODE or not stopping
            ):  # Slurm's SIGTERM also ends helpers
                yield failure
    for view, host in evidence.views:
        own = evidence.records.get(view.rank)
        excused = (
            view.told_to_stop or view.killed_by_agent or (own and own.outcome != Outcome.FINISHED)
        )
        if view.exit_code is None or excused or (stopping and view.exit_code == -signal.SIGTERM):
            continue
        if view.exit_code or (not own and evidence.program(view.rank).listens):
            yield replace(_from_exit(view), rank=view.rank, host=host, time=view.ended or 0)


def _from_exit(view: RankView) -> Failure:
    """Judge a process that left no record, by its exit status and its stderr."""
    code = view.exit_code or 0
    text = re.sub(r"(?m)^\[rank\d+\]: ?", "", view.stderr)
    if view.oom_killed:
        return Failure(FailureKind.OOM, "killed by the kernel for lack of memory")
    number = -code if code < 0 else code - 128  # a wrapper shell reports a signal as 128 + N
    if number in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
        return Failure(FailureKind.NODE, f"killed from outside by {signal.Signals(number).name}")
    if code == 0:
        return Failure(
            FailureKind.ERROR, f"exited at step {view.post.step}, before training had ended"
        )
    ending = (
        f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
    )
    start = text.rfind("Traceback (most recent call last)")
    if start >= 0 and code > 0:
        error = re.search(r"(?ms)^\S.*", text[start:].partition("\n")[2])
        message = error[0].strip() if error else ending
        typed = _TYPED.get(message.partition(":")[0].rpartition(".")[2])
        kind = typed or kind_from_text(message) or FailureKind.ERROR
        return Failure(kind, message.partition("\n")[0], traceback=text[start:])
    lines = [line for line in text.splitlines() if line.strip()][-20:]
    telling = next((line for line in lines if kind_from_text(line)), lines[-1] if lines else "")
    message = f"{ending}: {telling.strip()}" if telling else ending
    return Failure(kind_from_text(telling) or FailureKind.ERROR, message, details="\n".join(lines))


def _left_early(done: list[int], evidence: Evidence) -> Failure:
    records = evidence.records
    rank = min(done, key=lambda each: records[each].step if each in records else 0)
    host = next((host for view, host in evidence.views if view.rank == rank), None)
    where = f" at step {records[rank].step}" if rank in records else ""
    return Failure(
        FailureKind.ERROR, f"returned early{where}, while the other ranks went on", rank, host
    )


def _with_stacks(hang: Failure, evidence: Evidence) -> Failure:
    """Add every rank's stack, and name the rank that is not waiting for the others."""
    stacks = [(view, host) for view, host in evidence.views if view.stack]
    details = "\n".join(f"Rank {view.rank} on {host}:\n{view.stack}" for view, host in stacks)
    for view, host in stacks if hang.rank is None else ():
        main_thread = view.stack.strip().split("\n\n")[-1]
        if not _WAITING.search("\n".join(main_thread.splitlines()[:3])):
            return replace(hang, rank=view.rank, host=host, details=details)
    return replace(hang, details=details)
