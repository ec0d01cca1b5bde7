"""Copying and reading a framework's own checkpoint."""

import argparse
import collections
import os

import numpy as np
import pytest
import torch
from torch import nn

from snaplaunch import SetupError
from snaplaunch.checkpoints import pickled, untrusted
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


class Special(torch.Tensor):
    pass


class Command:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_an_untrusted_checkpoint_gives_its_tensors_and_runs_nothing(tmp_path):
    weights = nn.BatchNorm1d(2).bfloat16().state_dict()
    weights |= {"sparse": torch.eye(2).to_sparse(), "tiny": torch.ones(2).to(torch.float8_e4m3fn)}
    others = {
        "command": Command(str(tmp_path / "ran")),
        "nested": {"a": [argparse.Namespace(a=1)]},
        "queue": collections.deque([1]),
        "mapping": collections.defaultdict(list, a=[1]),
        "array": np.ones(2),
        "subclass": torch.ones(2).as_subclass(Special),
    }
    torch.save({"model": weights, "plain": {1, 2}, **others}, path := tmp_path / "state.pt")
    state = untrusted.read(path)
    torch.testing.assert_close(state["model"], weights)
    for key in others:
        for ask in (state.get, state.__getitem__):
            with pytest.raises(SetupError, match=f"`{key}` holds a .*with torch.load"):
                ask(key)
    assert (state["plain"], (tmp_path / "ran").exists()) == ({1, 2}, False)
    assert torch.load(path, weights_only=False)["nested"] == others["nested"]
    assert (tmp_path / "ran").exists()


def test_only_the_functions_that_set_up_has_made_are_left_out():
    first = [{"rate": lambda: 1, "rates": [lambda: 2], "phase": abs, "inner": [{"f": lambda: 3}]}]
    saved = without_functions([first[0] | {"phase": round, "epoch": 4}], first)
    assert saved == [{"phase": round, "inner": [{}], "epoch": 4}]
    put_back_functions(saved, first)
    assert saved == [first[0] | {"phase": round, "epoch": 4}]
