"""A Lightning script with random augmentation in its workers, which tells of its first step.

With `stop N`, it hurries to batch N, and stops after one step in every attempt. With `kill N`, its
last rank is killed at step N of the first attempt.
"""

import os
import random
import signal
import sys
import time
from collections.abc import Iterator

import lightning
import numpy as np
import torch

STOPS, PLACE = sys.argv[1] == "stop", int(sys.argv[2])
ATTEMPT, RANKS = int(os.environ["SNAPLAUNCH_ATTEMPT"]), int(os.environ["WORLD_SIZE"])


class Augmented(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 1_280_000

    def __getitem__(self, index: int) -> float:
        return index % 10 + random.random()


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def training_step(self, batch: np.ndarray) -> torch.Tensor:
        return self.layer(torch.tensor(batch, dtype=torch.float32)[:, None]).square().mean()

    def on_train_batch_end(self, loss: object, batch: object, index: int) -> None:
        if self.trainer.is_global_zero:
            print(f"attempt {ATTEMPT} took a step at {time.time()}", flush=True)
        if STOPS:
            assert index == PLACE - 1 + ATTEMPT
            os.kill(os.getpid(), signal.SIGTERM)
        elif (ATTEMPT, self.global_step, self.global_rank) == (0, PLACE, RANKS - 1):
            print(f"killed at {time.time()}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)


def hurry(batches: Iterator[object]) -> None:
    """Load a batch and count it, without the rest of Lightning's step."""
    if loop.batch_idx + 2 >= PLACE:
        type(loop).advance(loop, batches)
        return
    next(batches)
    loop.batch_progress.increment_by(1)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=RANKS,
    max_epochs=1,
    max_steps=-1 if STOPS else PLACE + 1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
loop = trainer.fit_loop.epoch_loop
if STOPS and not ATTEMPT:
    loop.advance = hurry
# A small array passes between processes much faster than a tensor.
loader = torch.utils.data.DataLoader(
    Augmented(), 8, shuffle=True, num_workers=2, collate_fn=np.array
)
trainer.fit(Model(), loader)
