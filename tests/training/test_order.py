from types import SimpleNamespace

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from snaplaunch.training.batches import Batches, Source
from snaplaunch.training.order import SampleOrder

sizes, seeds = st.integers(1, 300), st.integers(0, 2**40)


@given(sizes, seeds, st.integers(0, 10**6))
def test_every_epoch_is_a_permutation(size, seed, epoch):
    assert sorted(SampleOrder(size, seed).indices(epoch * size, size)) == list(range(size))


@given(sizes, seeds, st.integers(0, 9000))
def test_a_position_needs_no_replay(size, seed, start):
    assert (
        SampleOrder(size, seed).indices(start, 9)
        == SampleOrder(size, seed).indices(0, start + 9)[start:]
    )


def test_epochs_and_seeds_differ_and_a_huge_set_costs_nothing():
    orders = [
        SampleOrder(10**12, seed).indices(epoch * 10**12, 50) for seed in (0, 1) for epoch in (0, 1)
    ]
    assert len({index for order in orders for index in order}) == 200


@settings(max_examples=40)
@given(sizes, seeds, st.lists(st.sampled_from([1, 2, 3, 6]), min_size=1, max_size=5))
def test_augmented_batches_ignore_restarts_on_other_numbers_of_ranks(size, seed, layouts):
    source = Source(range(size), seed, augment=lambda index: index + torch.rand(()).double())

    def stream(rank, ranks):
        return Batches(
            source, 6, 0, SimpleNamespace(rank=rank, size=ranks, device=torch.device("cpu"))
        )

    whole = stream(0, 1)
    for ranks in layouts:
        shares = [stream(rank, ranks) for rank in range(ranks)]
        for share in shares:
            share.load_state_dict(whole.state_dict())
        assert torch.equal(torch.cat([next(share) for share in shares]), next(whole))
