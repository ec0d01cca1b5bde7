"""A framework's step with our adapter and without, in short trainings that take turns.

A `recorded` training saves after its first step, so that the check records all steps that are
timed. An `adapted` one saves only at its end, and its steps are like most of a real run's.
"""

import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from snaplaunch.ranks.check.steps import _recording
from snaplaunch.ranks.checkpointer import Policy
from snaplaunch.ranks.patching import wrap

FRAMEWORK, WIDTH, ROUNDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
RANKS, STEPS = int(os.environ["WORLD_SIZE"]), 40
DATA = [{"inputs": each} for each in torch.randn(32 * STEPS * RANKS, 32)]
times: list[float] = []
recorded: list[bool] = []


class Net(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(32, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        times.append(time.perf_counter())
        recorded.append(bool(_recording))
        return {"loss": super().forward(inputs).square().mean()}


@contextmanager
def loaders_followed(are_followed: bool) -> Iterator[None]:
    """An adapter patches DataLoader as its framework is imported, for the whole process."""
    ours = DataLoader.__iter__
    DataLoader.__iter__ = ours if are_followed else ours.__wrapped__
    yield
    DataLoader.__iter__ = ours


def with_lightning(is_adapted: bool) -> None:
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = Net()

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            loss = self.net(**batch)["loss"]
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        devices=RANKS,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    fit = lightning.Trainer.fit if is_adapted else lightning.Trainer.fit.__wrapped__
    with loaders_followed(is_adapted):
        fit(trainer, Model(), DataLoader(DATA, 32, shuffle=True))


def with_transformers(is_adapted: bool) -> None:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "theirs",
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=32,
        save_strategy="no",
        disable_tqdm=True,
    )
    train = Trainer.train if is_adapted else Trainer.train.__wrapped__
    with loaders_followed(is_adapted):
        train(Trainer(Net(), arguments, train_dataset=DATA))


wrap(Policy, "is_due", lambda _, policy, step: name == "recorded" and step % STEPS == 1)
steps: dict[str, list[float]] = {"adapted": [], "recorded": [], "alone": []}
for name in [*steps, *reversed(steps)] * (ROUNDS // 2):
    times.clear()
    recorded.clear()
    {"lightning": with_lightning, "transformers": with_transformers}[FRAMEWORK](name != "alone")
    assert set(recorded[16:]) == {name == "recorded"}
    steps[name].append(statistics.mean(b - a for a, b in itertools.pairwise(times[16:])))
if os.environ["RANK"] == "0":
    Path("times.json").write_text(json.dumps(steps))
