"""A Lightning model whose checkpoint takes 500 MB.

With `pause`, time the adapter's pause beside Lightning's own save. With `memory`, stop halfway in
the first attempt, and note each rank's peak of private memory.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

import lightning
import torch

TIMES_PAUSE, ATTEMPT = sys.argv[1] == "pause", os.environ["SNAPLAUNCH_ATTEMPT"]
times: dict[str, list[float]] = defaultdict(list)
samples: list[int] = []


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.randn(1_000_000) for _ in range(42))
        self.step_ended = 0.0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return sum(layer.sum() for layer in self.layers)

    def on_train_batch_start(self, batch: torch.Tensor, index: int) -> None:
        if TIMES_PAUSE and index and index % 3 == 0:
            times["adapter"].append(time.perf_counter() - self.step_ended)
            time.sleep(4)  # training goes on, and the background work ends

    def on_train_batch_end(self, *_: object) -> None:
        if TIMES_PAUSE and self.global_step % 3 == 2:
            start = time.perf_counter()
            self.trainer.save_checkpoint(path := f"theirs_{self.global_step}.ckpt")
            times["lightning"].append(time.perf_counter() - start)
            os.remove(path)
        if not TIMES_PAUSE and ATTEMPT == "0" and self.global_step == 4:
            os.kill(os.getpid(), signal.SIGTERM)
        self.step_ended = time.perf_counter()


def watch_memory() -> None:
    while True:
        status = Path("/proc/self/status").read_text()
        samples.append(1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]))
        time.sleep(0.005)


if not TIMES_PAUSE:
    threading.Thread(target=watch_memory, daemon=True).start()
lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ["WORLD_SIZE"]),
    max_steps=22 if TIMES_PAUSE else 10,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
try:
    trainer.fit(Model(), torch.utils.data.DataLoader(range(100)))
finally:
    if TIMES_PAUSE:
        Path("times.json").write_text(json.dumps(times))
    else:
        Path(f"memory_{ATTEMPT}_{os.environ['RANK']}").write_text(str(max(samples)))
