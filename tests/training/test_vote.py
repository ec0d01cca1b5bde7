"""The vote between steps, on ranks that take turns in one process and have clocks of their own."""

from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest

from snaplaunch.ranks import checkpointer
from snaplaunch.ranks.group import Peers
from tests.training.sessions import on_ranks

SLOW, USUAL, FAST = 1, 0.4, 0.001  # seconds for a step


def slows_at(first):
    return lambda step: USUAL if step < first else 600


class Waits(Exception):
    """A rank needs a ballot that another has not cast yet."""


@pytest.fixture
def votes(monkeypatch):
    """Give each rank's results by step, and how many exchanges rank 0 began and waited for at once.

    `asks` gives the ballots. A pace may be a function of the step.
    """
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def votes(paces, asks, steps=200):
        cast, blocked = [[] for _ in paces], set()

        def play(rank):
            mine = cast[rank] = []

            def start_exchange(*values):
                mine.append(values)
                return partial(ballots, len(mine), rank, clock.now)

            clock.now, results = 0, {}
            group = SimpleNamespace(size=len(paces), start_exchange=start_exchange)
            voter = checkpointer.Vote(group)
            for step in range(1, steps + 1):
                clock.now += paces[rank](step) if callable(paces[rank]) else paces[rank]
                results[step] = voter.vote(*asks(rank, step))
            return results

        def ballots(turn, rank, began):
            if rank == 0 and clock.now == began:
                blocked.add(turn)
            if min(map(len, cast)) < turn:
                raise Waits
            return [each[turn - 1] for each in cast]

        # A rank that would wait starts over when the others have had their turn.
        done = {}
        for rank in list(range(len(paces))) * (steps + 1):
            with suppress(Waits):
                done[rank] = play(rank)
        assert len(done) == len(paces), "a rank waits for a vote that never comes"
        return list(done.values()), len(cast[0]), len(blocked)

    return votes


@pytest.mark.parametrize(
    ("paces", "asked_at", "most_delay"),
    [
        ([FAST], 100, 0),
        ([SLOW, SLOW], 100, 0),
        ([FAST, SLOW, FAST], 100, 0),
        ([FAST, FAST], 7, 0),
        ([0.1, FAST], 100, 2),
        ([USUAL, USUAL], 100, 1),
        ([0.99, 0.99], 100, 1),
        ([slows_at(100)] * 2, 100, 0),
        ([slows_at(100), USUAL], 100, 1),
        ([slows_at(100), USUAL], 101, 0),
        ([lambda step: FAST if step % 10 else 600] * 2, 99, 0),
        *(([FAST, FAST], step, 8) for step in range(100, 108)),
    ],
)
def test_all_ranks_learn_of_a_signal_in_one_step_and_soon(votes, paces, asked_at, most_delay):
    def asks(rank, step):
        return 15 if rank == len(paces) - 1 and step >= asked_at else 0, False

    (first, *others), *_ = votes(paces, asks)
    assert all(each == first for each in others)
    step = min(step for step in first if first[step] != (0, False))
    assert first[step] == (15, False)
    assert asked_at <= step <= asked_at + most_delay


def test_one_ranks_clock_calls_for_a_checkpoint_on_all(votes):
    results, *_ = votes([SLOW, SLOW], lambda rank, step: (0, (rank, step) == (1, 2)), steps=3)
    assert results == [{1: (0, False), 2: (0, True), 3: (0, False)}] * 2


@pytest.mark.parametrize(
    ("paces", "least", "most"), [([FAST], 0, 0), ([SLOW, FAST], 200, 200), ([FAST, FAST], 25, 50)]
)
def test_only_fast_steps_share_a_vote(votes, paces, least, most):
    assert least <= votes(paces, lambda rank, step: (0, False))[1] <= most


@pytest.mark.parametrize(("pace", "blocking"), [(FAST, 16), (USUAL, 16), (0.99, 16), (SLOW, 200)])
def test_after_the_first_steps_only_long_ones_wait_for_their_vote(votes, pace, blocking):
    assert votes([pace, pace], lambda rank, step: (0, False))[2] == blocking


def test_a_vote_that_overlaps_calls_for_one_checkpoint(votes):
    """The clock is overdue until the save, which follows the vote of the next step."""
    results, *_ = votes([USUAL, USUAL], lambda rank, step: (0, rank == 0 and step in (50, 51)))
    assert [[step for step in each if each[step][1]] for each in results] == [[51], [51]]


def vote_over_gloo(folder):
    peers = Peers(timeout=60)
    for long_on, stops_at in (((), 31), ((0, 1, 2), 30), ((2,), 31)):
        clock = mock.Mock(return_value=0)
        with mock.patch.object(checkpointer, "time", SimpleNamespace(monotonic=clock)):
            voter = checkpointer.Vote(peers)
            for step in range(1, 40):
                peers.barrier()  # the step's own traffic
                clock.return_value += 600 if step == 30 and peers.rank in long_on else USUAL
                if voter.vote(15 if peers.rank == 1 and step >= 30 else 0, False)[0]:
                    break
        assert step == stops_at


def test_real_ranks_stop_together_whichever_of_them_wait(tmp_path):
    on_ranks(3, vote_over_gloo, tmp_path)
