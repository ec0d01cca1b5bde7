import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from snaplaunch.config.schema import Training
from snaplaunch.ranks import seeding
from snaplaunch.training.builtin.objective import Objective
from snaplaunch.training.data.batches import Batches, BatchMaker
from snaplaunch.training.data.order import SampleOrder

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
    source = BatchMaker(range(size), seed, augment=lambda index: index + torch.rand(()).double())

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


class Draws:
    def __init__(self, draw, when):
        self.draw, self.when = draw, when

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return float(self.draw() if index >= self.when else 0)


@pytest.mark.parametrize(
    ("draw", "when"),
    [
        *(
            (draw, when)
            for draw in (random.random, np.random.rand, partial(torch.rand, ()))
            for when in (0, 9)
        ),
        (lambda: torch.initial_seed() % 1000, 0),
        (lambda: torch.initial_seed() % 1000, 9),
        (lambda: np.random.get_state()[1][0], 0),  # noqa: NPY002
    ],
)
def test_samples_are_seeded_however_rarely_they_need_it(draw, when):
    lazy, seeded = Draws(draw, when), Draws(draw, when)
    seeded.deterministic = False
    lazy, seeded = BatchMaker(lazy, 1), BatchMaker(seeded, 1)
    for start in (0, 4, 8, 0):
        request = (range(start, start + 4), [0] * 4)
        seeding.seed_all(start)
        batch, after = lazy[request], (random.random(), np.random.rand(), torch.rand(()))  # noqa: NPY002
        seeding.seed_all(start)
        assert after == (random.random(), np.random.rand(), torch.rand(()))  # noqa: NPY002
        assert torch.equal(batch, seeded[request])


@pytest.mark.parametrize(("collate", "count"), [(None, 0), (default_collate, 6)])
def test_the_built_in_loop_seeds_a_known_data_set_only_for_such_a_collate(
    monkeypatch, collate, count
):
    weighing = Objective(Training(), torch.device("cpu")).weighing(collate)
    data, seeds = TensorDataset(torch.rand(6), torch.arange(6)), []
    monkeypatch.setattr(seeding, "seed_all", seeds.append)
    (_, targets), weight = BatchMaker(data, 1, collate=weighing)[range(6), [0] * 6]
    assert (targets.tolist(), weight, len(seeds)) == (list(range(6)), 6, count)


@pytest.mark.parametrize(("collate", "count"), [(None, 0), (default_collate, 6)])
def test_a_known_data_set_is_seeded_only_for_a_collate_of_the_users(monkeypatch, collate, count):
    parts = [TensorDataset(torch.arange(4)), [(torch.tensor(4),), (torch.tensor(5),)]]
    source, seeds = BatchMaker(Subset(ConcatDataset(parts), range(6)), 1, collate=collate), []
    monkeypatch.setattr(seeding, "seed_all", seeds.append)
    batches = [source[[index, index + 1], [0, 0]][0].tolist() for index in (0, 2, 4)]
    assert (batches, len(seeds)) == ([[0, 1], [2, 3], [4, 5]], count)


@pytest.mark.parametrize("draw", [np.random.randn, partial(random.gauss, 0, 1)])
@pytest.mark.parametrize("earlier_draws", [0, 1])
def test_a_gaussian_that_a_generator_holds_back_counts_as_its_state(draw, earlier_draws):
    def batch_and_next_draw(promise):
        dataset = Draws(draw, 11)
        dataset.deterministic = promise
        source = BatchMaker(dataset, 1)
        source[[0], [0]]
        seeding.seed_all(0)
        for _ in range(earlier_draws):
            draw()
        return source[[11], [0]].item(), draw()

    assert batch_and_next_draw(None) == batch_and_next_draw(False)
