"""Registered state comes back from a checkpoint as it was, or is refused before the first step."""

import enum
import threading
from argparse import Namespace
from array import array
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from snaplaunch import Session

Pair = namedtuple("Pair", "left right")


class Mode(str, enum.Enum):
    WARM = "warm"


class Level(enum.Enum):
    LOW = 1


@dataclass(frozen=True, slots=True)
class Best:
    step: int
    value: object


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class History(list):
    def __init__(self, label, items):
        super().__init__(items)
        self.label = label

    def __repr__(self):
        return f"{self.label}: {list(self)}"


class Marked(torch.Tensor):
    pass


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def local_record():
    return namedtuple("Local", "x")(1)


def through_a_checkpoint(folder, first, second):
    for thing in (first, second):
        with Session(output_dir=folder) as session:
            session.register(box=thing)
            list(session.steps(1))
    torch.load(folder / "checkpoints/step_1/state.pt", weights_only=True)
    return second


VALUES = [
    deque([1, np.float32(2)], maxlen=3),
    np.float32(0.1),
    np.float64(0.1),
    np.bool_(True),
    np.str_(""),
    np.datetime64("2020-01-02"),
    np.longdouble(1) / 3,
    Mode.WARM,
    Level.LOW,
    defaultdict(list, a=[1]),
    Pair(1, Pair(2, [3])),
    local_record(),
    torch.ones(2, 2).max(0),
    {np.int64(1): 1, Level.LOW: 2, Mode.WARM: 3, (1, Pair(2, 3)): 4, frozenset([1]): 5, None: 6},
    {Best(1, 2): torch.ones(2)},
    {"__kind__": "set", "__ndarray__": 1},
    Counter({np.int64(3): 2}),
    OrderedDict([(Level.LOW, 1)]),
    {1, 2},
    {Level.LOW},
    frozenset([(1, 2)]),
    Best(3, torch.ones(2)),
    SimpleNamespace(a=1),
    Namespace(a=Path("b")),
    Attributes(a=1),
    History("loss", [1.5]),
    UserDict(a=1),
    ChainMap({"a": 1}, {"b": 2}),
    range(1, 9, 2),
    b"",
    bytearray(b"ab"),
    array("f", [1.5]),
    7**2000,
    np.zeros((0, 3), np.float32),
    np.array(1.5),
    np.array([[1, "a"], [None, [2]]], dtype=object),
    np.array([(1, [2.5, 3])], dtype=[("a", "i2"), ("b", "f4", (2,))]),
    np.asfortranarray(np.arange(6).reshape(2, 3)),
    np.ma.array([1, 2], mask=[False, True]),
    np.random.default_rng(0).bit_generator.state,
    np.random.RandomState(0).get_state(),
    OmegaConf.create({"a": [1, {"b": 2}]}),
    OmegaConf.create([0.9, 0.95]),
    nn.Parameter(torch.ones(2)),
    torch.ones(2, requires_grad=True),
    torch.ones(2).as_subclass(Marked),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_it_was(value, tmp_path):
    back = through_a_checkpoint(tmp_path, Box(value), Box()).value
    assert (type(back), repr(back)) == (type(value), repr(value))
    if isinstance(value, np.ndarray):
        assert back.flags.writeable
        assert back.size == 0 or back.strides == value.strides


def test_a_defaultdict_keeps_its_factory(tmp_path):
    def windows(size):
        box = Box()
        box.size = size
        box.value = defaultdict(lambda: deque(maxlen=box.size))
        return box

    assert through_a_checkpoint(tmp_path / "own", windows(3), windows(3)).value["new"].maxlen == 3
    nested = [defaultdict(lambda: [0.5]), defaultdict(partial(deque, maxlen=2))]
    lists, deques = through_a_checkpoint(tmp_path / "nested", Box(nested), Box()).value
    lists["one"].append(1)
    assert (lists["two"], deques["one"].maxlen) == ([0.5], 2)


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "value",
    [
        threading.Lock(),
        {object(): 1},
        np.array([object()]),
        [defaultdict(iter(range(9)).__next__)],
        cycle(),
    ],
    ids=["lock", "key", "array", "factory", "cycle"],
)
def test_anything_else_is_refused_by_name_before_the_first_step(value, tmp_path):
    with Session(output_dir=tmp_path) as session:
        session.register(box=Box(value))
        with pytest.raises(TypeError, match=r"Cannot checkpoint box\.value"):
            next(session.steps(1))


def test_other_readers_find_plain_values_in_an_optimizer(tmp_path):
    def adam():
        optimizer = torch.optim.Adam([nn.Parameter(torch.ones(1))])
        optimizer.param_groups[0].update(lr=np.float32(0.5), betas=OmegaConf.create([0.5, 0.75]))
        return optimizer

    assert type(through_a_checkpoint(tmp_path, adam(), adam()).param_groups[0]["lr"]) is np.float32
    state = torch.load(tmp_path / "checkpoints/step_1/state.pt", weights_only=True)
    (group,) = state["shared"]["box"]["param_groups"]
    assert repr((group["lr"], group["betas"])) == "(0.5, [0.5, 0.75])"


def test_a_lazy_model_and_state_that_needs_a_step_are_no_obstacle(tmp_path):
    class Late(Box):
        def state_dict(self):
            return {"value": self.value + 1}

    with Session(output_dir=tmp_path) as session:
        model, late = nn.LazyLinear(1), Late()
        session.register(model=model, late=late)
        for _ in session.steps(1):
            late.value = model(torch.ones(2)).numel()
    state = torch.load(tmp_path / "checkpoints/step_1/state.pt", weights_only=True)["shared"]
    assert (state["model"]["weight"].shape, state["late"]) == ((1, 2), {"value": 2})
