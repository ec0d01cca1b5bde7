"""A tiny task with everything that makes exact resume hard, and hooks for the tests to pull.

The folder in $TOY_CONTROL may hold `pace` (seconds to sleep in each step), `trace` (where the
samples are noted), `broken_HOST` (whose GPU fails) and `fault.json`. None of them is part of the
config or changes the weights.
"""

import gc
import json
import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

from snaplaunch.client import StatusBlock

gc.set_threshold(100_000)  # collecting takes a third of the time of torch's lazy imports

CONTROL = Path(os.environ.get("TOY_CONTROL", "/nonexistent"))
RANK = int(os.environ.get("RANK", "0"))
BOARD = StatusBlock.inherited()


def step():
    post = BOARD.read()
    return post.step + post.training


def hook(place):
    """Do what fault.json asks for at this place. The result is a factor for the caller to apply."""
    try:
        fault = json.loads((CONTROL / "fault.json").read_text())
    except OSError:
        return 1.0
    if fault["place"] != place or step() < fault["step"] or fault["rank"] not in (RANK, None):
        return 1.0
    if fault["once"]:
        try:
            (CONTROL / "fault.json").rename(CONTROL / "fired")
        except FileNotFoundError:  # another process came first
            return 1.0
    scope = {
        "os": os,
        "signal": signal,
        "time": time,
        "torch": torch,
        "CONTROL": CONTROL,
        "factor": 1.0,
    }
    exec(fault["code"], scope)
    return scope["factor"]


class Points(torch.utils.data.Dataset):
    def __init__(self, count):
        self.inputs = torch.randn(count, 8)
        self.inputs[:, 0] = torch.arange(count) / 1024

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        hook("data")
        return self.inputs[index], int(self.inputs[index, 1] > 0)


def points(count, held_out, path=None):
    hook("start")
    if path:
        print("data at", path, "holds", Path(path).read_text())
    return Points(count), Points(held_out)


class Jitter:
    def __call__(self, sample):
        hook("augmentation")
        noise = torch.randn(8) + random.random() + np.random.rand()  # noqa: NPY002
        noise[0] = 0
        return sample[0] + 0.1 * noise, sample[1]


class Net(nn.Sequential):
    def __init__(self, width, hunger=0):
        layers = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2)]
        super().__init__(*layers, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))
        self.hunger = hunger

    def forward(self, inputs):
        if not self.training:
            hook("validation")
            return super().forward(inputs)
        if (CONTROL / f"broken_{os.uname().nodename}").exists():
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        if len(inputs) > self.hunger > 0:
            torch.empty(1 << 50)
        with suppress(OSError, ValueError):
            time.sleep(float((CONTROL / "pace").read_text()))
        if (CONTROL / "trace").exists():
            with (CONTROL / "trace").open("a") as file:
                print(json.dumps([step(), RANK, (inputs[:, 0] * 1024).long().tolist()]), file=file)
        outputs = super().forward(inputs) * hook("model")
        outputs.register_hook(lambda gradient: gradient * hook("backward"))
        return outputs


def mean_index(outputs, targets):
    return targets.double().mean() * hook("metric")
