"""Which attributes an adapter saves, and that they come back."""

import io
import random

import numpy as np
import pytest
import torch
from torch import nn

from snaplaunch.checkpoints.encoding import as_stored, decode
from snaplaunch.ranks.attributes import Attributes
from snaplaunch.ranks.digests import generator_digest, tensor_digest


class Holder(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.count, self.history, self.handle = rate, 0, {"seen": []}, object()
        self.generators = [torch.Generator(), random.Random(0), np.random.default_rng(0)]
        self.torch, self.python, self.numpy = self.generators
        self.register_buffer("cache", torch.zeros(2), persistent=False)
        self.large = torch.zeros(2_000_000)

    def draw(self):
        return torch.rand(1, generator=self.torch).item(), self.python.random(), self.numpy.random()


def through_a_file(value):
    torch.save(as_stored(value, (), {}), file := io.BytesIO())
    return decode(torch.load(io.BytesIO(file.getvalue()), weights_only=True), {})


def test_what_has_changed_comes_back_and_settings_stay_the_new_scripts():
    old, new = Holder(rate=1), Holder(rate=2)
    before, after = Attributes({"": old}), Attributes({"": new})
    old.count, old.cache, old.handle, old.late = 3, torch.ones(5), object(), "x"
    old.history["seen"].append(torch.ones(1, requires_grad=True) * 2)
    old.large[7] = 1
    old.eval().draw()
    after.restore(through_a_file(before.changed()))
    assert (new.rate, new.count, new.late, new.training) == (2, 3, "x", False)
    assert (new.cache.tolist(), new.history["seen"], new.large.sum()) == ([1] * 5, [2], 1)
    assert new.draw() == old.draw()
    assert [new.torch, new.python, new.numpy] == new.generators
    assert after.changed().keys() == before.changed().keys()


@pytest.mark.parametrize(
    "make", [torch.Generator, random.Random, np.random.default_rng, np.random.RandomState]
)
def test_a_generator_that_training_has_made_is_made_again(make):
    old, new = Holder(rate=1), Holder(rate=1)
    before, after = Attributes({"": old}), Attributes({"": new})
    old.late = make()
    after.restore(through_a_file(before.changed()))
    assert generator_digest(new.late) == generator_digest(old.late)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(()),
        torch.ones(3, 2)[:1, 0],
        torch.ones(3, dtype=torch.bfloat16),
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.ones(2).to_sparse(),
        torch.ones(1_100_001),
    ],
)
def test_a_digest_tells_tensors_of_any_form_apart(tensor):
    assert tensor_digest(tensor) == tensor_digest(tensor.clone()) != tensor_digest(2 * tensor)
