"""Judge an attempt from what it left behind. Everything here is a pure function."""

import re
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse

from snaplaunch.client import Heartbeat, Role
from snaplaunch.runs import failures, old_formats
from snaplaunch.runs.attempts import NodeRecord, RankRecord, RankView, Stop
from snaplaunch.runs.failures import (
    NO_CONTACT,
    Failure,
    FailureKind,
    gpu_fault,
    kind_from_text,
    with_cause_first,
)
from snaplaunch.runs.history import Outcome
from snaplaunch.slurm.commands import OUTAGE

_TYPED = {cls.__name__: cls.kind for cls in failures.RunError.__subclasses__()}
_TRACEBACK = "Traceback (most recent call last)"
_UNCHAINED = re.compile(
    rf"(?<!occurred:\n\n)(?<!exception:\n\n)(?<!Original ){re.escape(_TRACEBACK)}"
)
_OF_A_WRAPPER = re.compile(  # its own traceback, after the words of the program that it ran
    rf"{re.escape(_TRACEBACK)}:\n(?: .*\n)+[\w.: ]*"
    r"(ChildFailedError|CalledProcessError: Command .*(python|\.py\b))"
)
_CHILDS_SIGNAL = re.compile(r"died with <Signals\.\w+: (\d+)>|(?s:Root Cause.*?exitcode *: -(\d+))")
_ABORTS = (  # NCCL's watchdog, any other C++ exception, and ROCm's runtime
    re.compile(
        r"(?s)terminated with exception: (.*?)(?=\nException raised|\nframe #|\nterminate|\Z)"
    ),
    re.compile(r"(?s)  what\(\):  (.*?)(?=\nException raised|\nframe #|\nFatal Python|\Z)"),
    re.compile(r"((?:HW Exception|Memory access fault) by GPU.*)"),
)
_GPU_WARNING = re.compile(r"(?m)^.*UserWarning: CUDA init.*")  # the script may have done without
_LOADING = re.compile(r'torch/utils/data/|training/data/batches\.py", line \d+ in __getitem__')
_WAITING = re.compile(
    r"torch/(distributed|autograd|nn/parallel|cuda|amp)/|ranks/group\.py|training/builtin/losses\.py"
)
LOST_TASK = re.compile(r"(?m)^srun: error: (\S+): tasks? [\d,-]+: (.*)$")
_NOT_LAUNCHED = re.compile(r"srun: error: Task launch for \S+ failed on node (\S+): (.*)")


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
    def _heartbeats(self) -> dict[int, Heartbeat]:
        return {view.rank: view.post for view, _ in self.views}

    def heartbeat(self, rank: int) -> Heartbeat:
        """Return a rank's last heartbeat, or a session's if its agent died before reporting one."""
        last = self._heartbeats.get(rank, Heartbeat())
        if last.role.sends_heartbeats or last.fits:
            return last
        if self.built_in or rank in self.records or old_formats.is_of_a_session(last):
            return replace(last, role=Role.SESSION, saving=True)
        return last


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    failure: Failure | None = None


def judge(evidence: Evidence) -> Verdict:
    done = _finished_ranks(evidence)
    if (
        len(done) == evidence.ranks
        and len({record.step for record in evidence.records.values()}) < 2
    ):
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
        view, record = views.get(rank), evidence.records.get(rank)
        if evidence.heartbeat(rank).role != Role.SESSION:  # only a stop leaves a record then
            return bool(view and view.exited_cleanly and not view.told_to_stop and not record)
        # A script may have work left after its session.
        is_over = evidence.built_in or bool(view and view.exited_cleanly)
        return is_over and record is not None and record.outcome == Outcome.FINISHED

    return list(filter(finished, range(evidence.ranks)))


def _failures(evidence: Evidence) -> Iterator[Failure]:
    stopping = any(not stop.is_warning for stop in evidence.stops)
    yield from (node.failure for node in evidence.nodes if node.failure)
    views = {view.rank: view for view, _ in evidence.views}
    for rank, record in evidence.records.items():
        if failure := record.failure:
            if rank in views and views[rank].oom_killed and failure.kind == FailureKind.NODE:
                # The kernel chose a loader's worker.
                failure = replace(failure, kind=FailureKind.OOM)
            if failure.kind != FailureKind.NODE or not stopping:  # SIGTERM also ends helpers
                yield failure
    for view, host in evidence.views:
        own = evidence.records.get(view.rank)
        excused = (
            view.told_to_stop or view.killed_by_agent or (own and own.outcome != Outcome.FINISHED)
        )
        if view.exit_code is None or excused or (stopping and view.exit_code == -signal.SIGTERM):
            continue
        if view.exit_code or (not own and evidence.heartbeat(view.rank).role.stops_by_itself):
            yield replace(_from_exit(view), rank=view.rank, host=host, time=view.ended or 0)


def _from_exit(view: RankView) -> Failure:
    """Judge a process that left no record, by its exit status and its stderr."""
    code = view.exit_code or 0
    text = re.sub(r"(?m)^\[rank\d+\]: ?", "", view.stderr)
    if view.oom_killed:
        return Failure(FailureKind.OOM, "killed by the kernel for lack of memory")
    # A wrapper reports a signal as 128 + N or 256 - N, or in its own error.
    number = -code if code < 0 else min(code - 128, 256 - code)
    if wrapped := _OF_A_WRAPPER.search(text) if code > 0 else None:
        before, of_wrapper = text[: wrapped.start()], text[wrapped.start() :]
        number = int(found[1] or found[2]) if (found := _CHILDS_SIGNAL.search(of_wrapper)) else 0
        text = before if _TRACEBACK in before or number == signal.SIGABRT else text
    if number in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP):
        return Failure(FailureKind.NODE, f"killed from outside by {signal.Signals(number).name}")
    if code == 0:
        return Failure(
            FailureKind.ERROR, f"exited at step {view.post.step}, before training had ended"
        )
    ending = (
        f"died of signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
    )
    failure = _from_stderr(text, ending, code > 0, number == signal.SIGABRT, bool(wrapped))
    # An old driver or a bad kernel may have been named before the error that they led to.
    if failure.is_of_hardware and (root := gpu_fault(text)):
        kind = kind_from_text(root) or FailureKind.ERROR
        return failure if kind == failure.kind else replace(failure, kind=kind, message=root)
    return failure


def _from_stderr(
    text: str, ending: str, has_exited: bool, has_aborted: bool, is_relayed: bool
) -> Failure:
    """`is_relayed` says that a wrapper's children wrote it. The first to fail is then the cause."""
    abort = next(filter(None, (pattern.search(text) for pattern in _ABORTS)), None)
    if abort and (has_aborted or is_relayed):
        cause = with_cause_first(abort[1].strip())
        kind = kind_from_text(cause) or FailureKind.ERROR
        return Failure(kind, cause.partition("\n")[0], details=text[abort.start() :])
    if _TRACEBACK in text and has_exited:
        starts = [match.start() for match in _UNCHAINED.finditer(text)] or [0]
        start, end = [*starts, None][:2] if is_relayed else (starts[-1], None)
        return _from_traceback(text[start:end], ending)
    lines = [line for line in text.splitlines() if line.strip()][-20:]
    errors = list(filterfalse(_GPU_WARNING.search, lines))
    telling = gpu_fault("\n".join(errors)) or next(
        filter(kind_from_text, errors), errors[-1] if errors else ""
    )
    message = f"{ending}: {telling.strip()}" if telling else ending
    return Failure(kind_from_text(telling) or FailureKind.ERROR, message, details="\n".join(lines))


def _from_traceback(chain: str, ending: str) -> Failure:
    """Judge by the last exception of a chain, unless a GPU's fault led to it."""
    last = chain[chain.rfind(_TRACEBACK) :]
    error = re.search(r"(?ms)^\S.*", last.partition("\n")[2])
    message = _GPU_WARNING.sub("", error[0]).strip() if error else ending
    typed = _TYPED.get(message.partition(":")[0].rpartition(".")[2])
    if fault := gpu_fault(_GPU_WARNING.sub("", chain.removesuffix(last))):
        message, last, typed = f"{message}\n{fault}", chain, kind_from_text(fault) or typed
    message = with_cause_first(message)
    kind = typed or kind_from_text(message) or FailureKind.ERROR
    return Failure(kind, message.partition("\n")[0], traceback=last)


def _left_early(done: list[int], evidence: Evidence) -> Failure:
    records = evidence.records
    rank = min(done, key=lambda rank: records[rank].step if rank in records else 0)
    host = next((host for view, host in evidence.views if view.rank == rank), None)
    where = f" at step {records[rank].step}" if rank in records else ""
    return Failure(
        FailureKind.ERROR, f"returned early{where}, while the other ranks went on", rank, host
    )


def _with_stacks(hang: Failure, evidence: Evidence) -> Failure:
    """Add every rank's stack, and name the rank that holds up the others."""
    asked = [(view, host) for view, host in evidence.views if view.stack or view.killed_by_agent]
    details = "\n".join(
        f"Rank {view.rank} on {host}:\n{view.stack}" for view, host in asked if view.stack
    )
    if " in make_first_contact" in details:
        return replace(hang, message=f"{NO_CONTACT}: {hang.message}", details=details)
    if details and hang.rank is None and (odd := _odd_one([view for view, _ in asked])):
        host = next(host for view, host in asked if view is odd)
        return replace(hang, rank=odd.rank, host=host, details=details)
    return replace(hang, details=details)


def _odd_one(views: list[RankView]) -> RankView | None:
    """Return the rank whose stack sets it apart, or None.

    On a GPU a rank waits for its peers in any line that reads a tensor. So a stack seldom shows
    that a rank is waiting, but those that wait tend to do so in the same place.
    """
    stacks = {view.rank: _main_frames(view.stack) for view in views}
    counts = Counter(stacks.values())

    def innocence(view: RankView) -> tuple[int, ...]:
        frames = stacks[view.rank]
        is_loading = any(map(_LOADING.search, frames))
        is_alone = len(counts) == 2 and counts[frames] == 1
        is_waiting = any(map(_WAITING.search, frames[:2]))
        return not is_loading, not is_alone, is_waiting, counts[frames], view.post.step

    first = min(views, key=innocence)
    alike = [view for view in views if innocence(view) == innocence(first)]
    is_tied = len({stacks[view.rank] for view in alike}) > 1 or len(alike) == len(views) > 1
    return None if is_tied else first


def _main_frames(dump: str) -> tuple[str, ...]:
    """The main thread's frames, innermost first. faulthandler writes that thread last."""
    main_thread = re.split(r"(?m)^(?:Current thread|Thread) ", dump)[-1]
    return tuple(re.findall(r"(?m)^  File .*", main_thread))


def lost_agent(status: int, nodes: Sequence[NodeRecord], said: str) -> Failure:
    """Return why an agent ended without its last report, from what srun and the agents said."""
    task = LOST_TASK.search(said)
    host = task[1] if task else next((node.host for node in nodes if not node.ended), None)

    def failure(kind: FailureKind, message: str, host: str | None = host) -> Failure:
        return Failure(kind, message, host=host, details=said)

    if kind_from_text(said) == FailureKind.OOM:
        return failure(FailureKind.OOM, "Slurm killed the step for lack of memory")
    if launch := _NOT_LAUNCHED.search(said):
        return failure(FailureKind.NODE, f"srun could not start there: {launch[2]}", launch[1])
    if not nodes and (OUTAGE.search(said) or "Unable to confirm allocation" in said):
        return failure(FailureKind.NODE, "srun could not have Slurm confirm the job", None)
    for line in said.splitlines():
        if (of_line := failure(FailureKind.SETUP, f"the agent failed: {line}")).is_of_storage:
            return of_line
    if not nodes and 0 < status < 128:
        reason = said.strip().partition("\n")[0] or "see the log"
        return failure(FailureKind.SETUP, f"the agents could not start: {reason}")
    how = task[2].strip() if task else f"status {status}"
    return failure(FailureKind.NODE, f"the agent was lost ({how})")
