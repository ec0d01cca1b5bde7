"""A Lightning model with as many layers and weights as ResNet-50, and ImageNet's list of files.

With `pause`, time saves that take turns with and without the capture and the digests. With
`captured` or `bare`, do only the one or the other from the start, and print the peak of memory.
"""

import json
import re
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import lightning
import torch
from torch import nn

from snaplaunch.adapters import fit_state
from snaplaunch.ranks.capture.baseline import Baseline
from snaplaunch.ranks.capture.changes import Capture, Changes
from snaplaunch.ranks.checkpointer import Checkpointer
from snaplaunch.ranks.patching import Call, skip, wrap, wrapping
from snaplaunch.ranks.resuming import Resuming

MODE, WIDTH = sys.argv[1], 686


class Files(torch.utils.data.Dataset):
    """It has the lists of torchvision's `ImageFolder`."""

    def __init__(self) -> None:
        labels = (number // 1280 for number in range(1_280_000))
        self.samples = self.imgs = [
            (f"/data/imagenet/train/n{label:08}/n{label:08}_{number}.JPEG", label)
            for number, label in enumerate(labels)
        ]
        self.targets = [label for _, label in self.samples]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.randn(WIDTH), self.samples[index][1]


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        blocks = ((nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()) for _ in range(53))
        self.layers = nn.Sequential(*(layer for block in blocks for layer in block))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1] % WIDTH)


def bare_saves() -> ExitStack:
    """Leave out the changes, the fingerprints, the loaders' places and the digest of weights."""
    patches = ExitStack()
    for owner, name, wrapper in (
        (Capture, "save", lambda *_: Changes({"entries": [], "lost": []}, b".", [])),
        (Resuming, "save", skip),
        (fit_state, "weights_digest", skip),
    ):
        patches.enter_context(wrapping(owner, name, wrapper))
    return patches


def timed(save: Call, checkpointer: Checkpointer, **options: bool) -> None:
    checkpointer.wait()  # as if there had been minutes of training since the last save
    name = ("captured", "bare")[trainer.global_step % 2]
    with bare_saves() if name == "bare" else ExitStack():
        start = time.perf_counter()
        save(checkpointer, **options)
        if trainer.global_step > 2 and not options["final"]:
            times[name].append(time.perf_counter() - start)


def watch_memory() -> None:
    while True:
        status = Path("/proc/self/status").read_text()
        sizes.append(1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
        time.sleep(0.005)


times: dict[str, list[float]] = defaultdict(list)
sizes: list[int] = []
if MODE == "pause":
    wrap(Checkpointer, "save", timed)
else:
    threading.Thread(target=watch_memory, daemon=True).start()
if MODE == "bare":
    wrap(Baseline, "add", skip)  # so nothing is copied or fingerprinted at set-up
trainer = lightning.Trainer(
    accelerator="cpu",
    max_steps=17 if MODE == "pause" else 3,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
with bare_saves() if MODE == "bare" else ExitStack():
    trainer.fit(Model(), torch.utils.data.DataLoader(Files(), 8, shuffle=True, num_workers=2))
if MODE == "pause":
    Path("times.json").write_text(json.dumps(times))
else:
    print("peak of", max(sizes))
