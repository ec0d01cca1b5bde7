"""Copying and reading a framework's own checkpoint."""

import argparse
import collections
import os

import numpy as np
import torch
from torch import nn

from snaplaunch.checkpoints import pickled
from snaplaunch.ranks.schedulers import put_back_functions, without_functions


def test_a_copy_shares_nothing_with_the_state_and_keeps_tied_weights_as_one():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    state = {"weights": model.state_dict(), "settings": argparse.Namespace(model=model, seen=[1])}
    parts, before = pickled.Pickled(state), model[0].weight.detach().clone()
    copy = parts.rebuilt({number: tensor.clone() for number, tensor in parts.tensors.items()})
    nn.init.zeros_(model[0].weight)
    state["settings"].seen.append(2)
    assert (len(parts.tensors), copy["settings"].seen) == (1, [1])
    assert isinstance(copy["settings"].model[1].weight, nn.Parameter)
    for tensor in (*copy["weights"].values(), copy["settings"].model[1].weight):
        assert torch.equal(tensor, before)


def test_what_cannot_be_pickled_is_named():
    assert pickled.unpicklable({"a": [torch.ones(1)]}) is None
    assert pickled.unpicklable({"a": 1, "b": [0, {"c": lambda: 0}]}).startswith("b.1.c (")


class Command:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_an_untrusted_checkpoint_gives_its_tensors_and_runs_nothing(tmp_path):
    weights = nn.BatchNorm1d(2).bfloat16().state_dict()
    weights |= {"sparse": torch.eye(2).to_sparse(), "tiny": torch.ones(2).to(torch.float8_e4m3fn)}
    others = [
        Command(str(tmp_path / "ran")),
        argparse.Namespace(a=1),
        collections.deque([1]),
        collections.defaultdict(list, a=[1]),
        np.ones(2),
    ]
    torch.save({"model": weights, "others": others, "plain": {1, 2}}, path := tmp_path / "state.pt")
    state = pickled.read(path, trusted=False)
    torch.testing.assert_close(state["model"], weights)
    assert [isinstance(value, pickled.Omitted) for value in state["others"]] == [True] * 5
    assert (state["plain"], (tmp_path / "ran").exists()) == ({1, 2}, False)
    pickled.read(path, trusted=True)
    assert (tmp_path / "ran").exists()


def test_only_the_functions_that_set_up_has_made_are_left_out():
    first = [{"rate": lambda: 1, "rates": [lambda: 2], "phase": abs, "inner": [{"f": lambda: 3}]}]
    saved = without_functions([first[0] | {"phase": round, "epoch": 4}], first)
    assert saved == [{"phase": round, "inner": [{}], "epoch": 4}]
    put_back_functions(saved, first)
    assert saved == [first[0] | {"phase": round, "epoch": 4}]
