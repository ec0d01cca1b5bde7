"""The verdict on the records and the exit codes that an attempt leaves."""

import signal

import pytest

from snaplaunch.client import Heartbeat, Role
from snaplaunch.common.records import decode
from snaplaunch.job.verdict.judging import Evidence, judge
from snaplaunch.runs.attempts import NodeRecord, RankRecord, RankView, Stop
from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.history import Outcome

STOP = {"stops": [Stop.by_signal(signal.SIGTERM)]}
WARNING = {"stops": [Stop("time limit", signal.SIGUSR1, is_warning=True)]}
HANG = {"noticed": Failure(FailureKind.HANG, "no progress")}
BUILT_IN = {"built_in": True}
IN_SESSION = Heartbeat(Role.SESSION, ticks=1, step=7)
AFTER_A_FIT = Heartbeat(Role.FRAMEWORK, ticks=9, step=7, fits=1, saving=True)
OF_0_2 = {"ticks": 9, "step": 7, "training": True, "fits": 0, "in_loop": False, "saving": False}
OLD_SESSION, OLD_FIT = decode(Heartbeat, OF_0_2), decode(Heartbeat, OF_0_2 | {"fits": 1})
ECHO = "RuntimeError: Connection closed by peer"


def exits(code, ended=1, **view):
    """A rank that left no record."""
    return {"exit_code": code, "ended": ended, **view}, None


def says(outcome, step=9, code=0, failure=None, **view):
    view = {"exit_code": code, "ended": 1, "post": IN_SESSION, **view}
    return view, RankRecord(Outcome(outcome), step, 1, failure)


def raises(kind, message, time=1, **view):
    return says("failed", code=1, failure=Failure(FailureKind(kind), message, time=time), **view)


def verdict(ranks, built_in=False, stops=(), noticed=None, of_node=None):
    nodes = [
        NodeRecord(rank, f"host{rank}", 1, [RankView(rank, 1, **view)], of_node)
        for rank, (view, _) in enumerate(ranks)
    ]
    records = {rank: record for rank, (_, record) in enumerate(ranks) if record}
    return judge(Evidence(len(ranks), built_in, nodes, records, list(stops), noticed))


def traceback(error):
    return f'Traceback (most recent call last):\n  File "job.py", line 1\n    work()\n{error}\n'


DONE, ABORTED = says("finished"), exits(-9, killed_by_agent=True)
FINISHED = {
    "a script exits with 0": ([exits(0), exits(0)], {}),
    "a script was not told of a warning": ([exits(0)], WARNING),
    "an adapted script exits with 0": ([exits(0, post=AFTER_A_FIT)], {}),
    "so does one of version 0.2": ([exits(0, post=OLD_FIT)], {}),
    "a script has only imported a framework": ([exits(0, post=Heartbeat(ticks=2))], {}),
    "a session's agent saw only its imports": (
        [says("finished", post=Heartbeat(Role.FRAMEWORK, ticks=1))],
        {},
    ),
    "sessions end at one step": ([DONE, DONE], {}),
    "a stop comes too late": ([says("finished", told_to_stop=True)], STOP),
    "the built-in loop dies after its record": ([says("finished", code=-9)], BUILT_IN),
}
INTERRUPTED = {
    "a script obeys with 0": ([exits(0, told_to_stop=True)], STOP),
    "a script obeys with an error": ([exits(1, told_to_stop=True)], STOP),
    "Slurm's SIGTERM is first": ([exits(-15)], STOP),
    "Slurm's SIGTERM ends a helper": ([raises("node", "a worker was killed")], STOP),
    "an adapter stops, and its script exits with 0": (
        [says("interrupted", post=AFTER_A_FIT)],
        STOP,
    ),
    "a session stops": ([says("interrupted", code=143)], STOP),
    "a peer loses a rank that stopped": ([says("interrupted"), exits(1, stderr=ECHO)], STOP),
    "a rank's end was never seen": ([exits(None)], {}),
}
FAILED = {
    "a script fails after its session": ([says("finished", code=3)], {}, "error", "exited with 3"),
    "a session is left unended": ([exits(0, post=IN_SESSION)], {}, "error", "exited at step 7"),
    "so is one of version 0.2": ([exits(0, post=OLD_SESSION)], {}, "error", "exited at step 7"),
    "the built-in loop says nothing": ([exits(0)], BUILT_IN, "error", "before training had ended"),
    "a warning excuses no SIGTERM": ([exits(-15)], WARNING, "node", "SIGTERM"),
    "a stop excuses no exception": ([raises("model", "bad")], STOP, "model", "bad"),
    "the earliest cause": ([raises("data", "b", 2), raises("model", "a", 1)], {}, "model", "a"),
    "a cause after its echo": ([raises("node", ECHO, 1), raises("data", "a", 2)], {}, "data", "a"),
    "an echo alone": ([raises("node", ECHO)], {}, "node", "closed by peer"),
    "the kernel chose a worker": ([raises("node", "worker", oom_killed=True)], {}, "oom", "worker"),
    "a hung script exits with 0": ([exits(0, killed_by_agent=True)], HANG, "hang", "no progress"),
    "a cause behind a hang": ([ABORTED, raises("data", "torn")], HANG, "data", "torn"),
    "a node cannot start": (
        [exits(None)],
        {"of_node": Failure(FailureKind.SETUP, "no room")},
        "setup",
        "no room",
    ),
}


@pytest.mark.parametrize("case", [*FINISHED, *INTERRUPTED])
def test_what_is_no_failure(case):
    ranks, rest = (FINISHED | INTERRUPTED)[case]
    result = verdict(ranks, **rest)
    expected = "finished" if case in FINISHED else "interrupted"
    assert (result.outcome, result.failure) == (expected, None)


@pytest.mark.parametrize("case", FAILED)
def test_what_is_a_failure(case):
    ranks, rest, kind, message = FAILED[case]
    result = verdict(ranks, **rest)
    assert (result.outcome, result.failure.kind) == ("failed", kind)
    assert message in result.failure.message


@pytest.mark.parametrize(
    ("rank", "kind", "message"),
    [
        (exits(1, stderr=traceback("KeyError: 'x'")), "error", "KeyError: 'x'"),
        (exits(1, stderr=traceback("a.b.DataError: torn")), "data", "a.b.DataError: torn"),
        (exits(1, stderr=traceback("MemoryError")), "oom", "MemoryError"),
        (exits(1, stderr=traceback("E: CUDA out of memory.")), "oom", "E: CUDA out of memory."),
        (exits(1, stderr=traceback("ImportError: x")), "setup", "ImportError: x"),
        (exits(1, stderr=traceback("MemoryError") + traceback("E: last")), "error", "E: last"),
        (exits(1, stderr=traceback("E: x").replace("\n", "\n[rank1]: ")), "error", "E: x"),
        (exits(1, stderr="usage\nno such flag\n"), "error", "exited with 1: no such flag"),
        (exits(2, stderr="std::bad_alloc\nbye\n"), "oom", "exited with 2: std::bad_alloc"),
        (exits(-6), "error", "died of signal 6 (Aborted)"),
        (exits(-9), "node", "killed from outside by SIGKILL"),
        (exits(128 + 1), "node", "killed from outside by SIGHUP"),
        (exits(-9, oom_killed=True), "oom", "killed by the kernel for lack of memory"),
    ],
)
def test_a_rank_without_a_record_is_judged_by_its_exit(rank, kind, message):
    failure = verdict([ABORTED, rank]).failure
    assert (failure.kind, failure.message, failure.rank, failure.host) == (
        kind,
        message,
        1,
        "host1",
    )


@pytest.mark.parametrize("peer", [DONE, raises("node", ECHO)], ids=["finishes", "loses it"])
def test_a_rank_that_returns_before_its_peer_is_named(peer):
    failure = verdict([peer, says("finished", step=3)]).failure
    assert (failure.kind, failure.rank, failure.host) == ("error", 1, "host1")
    assert "returned early at step 3" in failure.message


@pytest.mark.parametrize(
    ("files", "suspended", "culprit"),
    [
        (["torch/distributed/c10d.py", "mine.py"], None, 1),
        (["mine.py", "torch/autograd/graph.py"], None, 0),
        (["ranks/group.py", "torch/nn/parallel/ddp.py"], None, None),
        (["mine.py", "torch/distributed/c10d.py"], 1, 1),
    ],
)
def test_a_hang_is_blamed_on_the_rank_that_waits_for_no_other(files, suspended, culprit):
    stacks = [f'Thread 1:\n  File "other.py"\n\nThread 0:\n  File "{name}"\n' for name in files]
    ranks = [exits(-9, killed_by_agent=True, stack=stack) for stack in stacks]
    failure = verdict(ranks, noticed=Failure(FailureKind.HANG, "", suspended)).failure
    assert failure.rank == culprit
    for rank, stack in enumerate(stacks):
        assert f"Rank {rank} on host{rank}:\n{stack}" in failure.details


READS, OWN = 'train.py", line 40 in main', 'train.py", line 12 in fetch'
LOADS = 'torch/utils/data/dataloader.py", line 9 in _next_data'
VOTES = 'snaplaunch/ranks/group.py", line 7 in wait'
BACKWARD = 'torch/autograd/graph.py", line 8 in _engine_run_backward'
SYNCS = 'torch/cuda/__init__.py", line 3 in synchronize'


@pytest.mark.parametrize(
    ("places", "steps", "culprit"),
    [
        ([READS, READS, OWN, READS], "7777", 2),
        ([READS, READS, BACKWARD], "777", 2),
        ([READS, READS, None], "777", 2),  # stuck in a driver, it writes no stack
        ([READS] * 4 + [OWN] * 2, "777777", 4),
        ([VOTES, READS, READS, OWN], "7777", 3),
        ([VOTES, LOADS, LOADS], "777", 1),
        ([READS, LOADS], "77", 1),
        ([SYNCS, OWN], "77", 1),
        ([READS, OWN], "87", 1),
        ([READS, READS, READS], "877", 1),
        ([READS, OWN], "77", None),
        ([READS, READS, READS], "777", None),
        ([OWN], "7", 0),
    ],
)
def test_where_ranks_wait_in_their_own_code_the_odd_one_is_blamed(places, steps, culprit):
    def rank(number, place):
        head = "0x{:x} (most recent call first):\n  File"
        other = f'Thread {head.format(number)} "threading.py", line {number} in wait\n\n'
        stack = f'{other}Current thread {head.format(number + 9)} "{place}\nrank {number} logs\n'
        heartbeat = Heartbeat(Role.SESSION, ticks=1, step=int(steps[number]))
        return exits(-9, killed_by_agent=True, post=heartbeat, stack=stack if place else "")

    failure = verdict([rank(*pair) for pair in enumerate(places)], **HANG).failure
    assert (failure.rank, failure.host) == (culprit, None if culprit is None else f"host{culprit}")
