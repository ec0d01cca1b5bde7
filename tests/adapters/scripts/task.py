"""What both scripts train on, and the hooks that the tests pull.

The folder in $TOY_CONTROL may hold `pace` (seconds to sleep in each batch), `stop_after` (a number
of batches, after which the last rank gets SIGTERM), `fault` (code to run once, in batch 7),
`hold` (which keeps the code after training waiting) and `broken_HOST` (whose GPU fails).
"""

import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

gc.set_threshold(100_000)

CONTROL = Path(os.environ["TOY_CONTROL"])
RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
OPTIONS = dict(word.partition("=")[::2] for word in sys.argv[1:])
_here = threading.local()  # which belongs to the process, so that no checkpoint holds the count
_here.batches = itertools.count(1)


def option(name, default=0):
    return type(default)(OPTIONS[name] or 1) if name in OPTIONS else default


def save_slowly(state, file, *, save=torch.save, **options):
    save(state, file, **options)
    if isinstance(state, dict) and "snaplaunch" in state and (CONTROL / "pace").exists():
        time.sleep(0.5)


if option("slow_disk"):
    torch.save = save_slowly


def in_batch():
    number = next(_here.batches)
    if (CONTROL / f"broken_{os.uname().nodename}").exists():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    with suppress(OSError, ValueError):
        time.sleep(float((CONTROL / "pace").read_text()))
    with suppress(OSError):
        if RANK == RANKS - 1 and number == int((CONTROL / "stop_after").read_text()):
            os.kill(os.getpid(), signal.SIGTERM)
    if RANK == RANKS - 1 and number == 7 and (CONTROL / "fault").exists():
        exec((CONTROL / "fault").rename(CONTROL / "fired").read_text())


class Points(torch.utils.data.Dataset):
    def __init__(self, count, augments=True):
        self.inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
        self.augments = augments and not option("unaugmented")

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs = self.inputs[index]
        if self.augments:
            inputs = inputs + 0.1 * (torch.randn(8) + random.random() + np.random.rand())  # noqa: NPY002
        return {"inputs": inputs, "labels": int(self.inputs[index, 1] > 0)}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        points = Points(20)
        return (points[index] for index in range(20))


class Net(nn.Module):
    """Its layers run in another order than they are listed in, which DDP's buckets follow."""

    def __init__(self):
        super().__init__()
        self.last, self.first = nn.Linear(32, 2), nn.Linear(8, 32)
        self.middle = nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Linear(32, 32))
        self.seen = 0

    def forward(self, inputs, labels):
        if self.training:
            in_batch()
            self.seen += 1
        outputs = self.last(self.middle(self.first(inputs).relu())) * (1 + self.seen / 100)
        return {"loss": nn.functional.cross_entropy(outputs, labels), "logits": outputs}


def after_training(model):
    """Writes the weights, with a number from the generator that code after training would use."""
    import safetensors.torch

    print("after training")
    if RANK == 0:
        os.makedirs("output", exist_ok=True)
        weights = {**model.state_dict(), "drawn": torch.rand(1)}
        safetensors.torch.save_file(weights, "output/final.safetensors")
    while (CONTROL / "hold").exists():
        time.sleep(0.05)
