"""The vote between steps, on ranks that take turns in one process and have clocks of their own."""

from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest

from snaplaunch.training import agreement

SLOW, FAST = 1, 0.001  # seconds for a step


class Waits(Exception):
    """A rank needs a ballot that another has not cast yet."""


@pytest.fixture
def votes(monkeypatch):
    """Give each rank's results by step, and the number of exchanges. `asks` gives the ballots."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(agreement, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def votes(paces, asks, steps=200):
        cast = [[] for _ in paces]

        def play(rank):
            mine = cast[rank] = []

            def start_exchange(*values):
                mine.append(values)
                return partial(ballots, len(mine))

            clock.now, results = 0, {}
            group = SimpleNamespace(size=len(paces), start_exchange=start_exchange)
            voter = agreement.Agreement(group)
            for step in range(1, steps + 1):
                clock.now += paces[rank]
                results[step] = voter.vote(*asks(rank, step))
            return results

        def ballots(turn):
            if min(map(len, cast)) < turn:
                raise Waits
            return [each[turn - 1] for each in cast]

        # A rank that would wait starts over when the others have had their turn.
        done = {}
        for rank in list(range(len(paces))) * (steps + 1):
            with suppress(Waits):
                done[rank] = play(rank)
        assert len(done) == len(paces), "a rank waits for a vote that never comes"
        return list(done.values()), len(cast[0])

    return votes


@pytest.mark.parametrize(
    ("paces", "asked_at", "most_delay"),
    [
        ([FAST], 100, 0),
        ([SLOW, SLOW], 100, 0),
        ([FAST, SLOW, FAST], 100, 0),
        ([FAST, FAST], 7, 0),
        ([0.1, FAST], 100, 2),
        *(([FAST, FAST], step, 8) for step in range(100, 108)),
    ],
)
def test_all_ranks_learn_of_a_signal_in_one_step_and_soon(votes, paces, asked_at, most_delay):
    def asks(rank, step):
        return 15 if rank == len(paces) - 1 and step >= asked_at else 0, False

    (first, *others), _ = votes(paces, asks)
    assert all(each == first for each in others)
    step = min(step for step in first if first[step] != (0, False))
    assert first[step] == (15, False)
    assert asked_at <= step <= asked_at + most_delay


def test_one_ranks_clock_calls_for_a_checkpoint_on_all(votes):
    results, _ = votes([SLOW, SLOW], lambda rank, step: (0, (rank, step) == (1, 2)), steps=3)
    assert results == [{1: (0, False), 2: (0, True), 3: (0, False)}] * 2


@pytest.mark.parametrize(
    ("paces", "least", "most"), [([FAST], 0, 0), ([SLOW, FAST], 200, 200), ([FAST, FAST], 25, 50)]
)
def test_only_fast_steps_share_a_vote(votes, paces, least, most):
    assert least <= votes(paces, lambda rank, step: (0, False))[1] <= most
