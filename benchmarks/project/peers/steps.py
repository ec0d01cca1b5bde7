"""Take turns between the built-in loop and a bare one, on the run's model and data.

Arguments: the number of rounds, and `lightning` to time that too.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from snaplaunch import Session
from snaplaunch.config.files import read_frozen
from snaplaunch.training import parts, seeding
from snaplaunch.training.loop import Trainer
from snaplaunch.training.objective import Phase

config = read_frozen(Path("experiment_config.yaml"))
steps, ranks, rank = (
    config["training"]["max_steps"],
    int(os.environ["WORLD_SIZE"]),
    int(os.environ["RANK"]),
)
data = parts.build_data(config["dataset"]).train
sampler = DistributedSampler(range(min(len(data), 32_000)), ranks, rank)
loader = DataLoader(data, config["training"]["batch_size"] // ranks, sampler=sampler)


class Clock:
    """Times the steps from the second to the last, by the model's forward passes."""

    def __init__(self, model: nn.Module) -> None:
        self.times: list[float] = []
        model.register_forward_pre_hook(lambda *_: self.times.append(time.perf_counter()))

    def per_step(self) -> float:
        return (self.times[steps - 1] - self.times[1]) / (steps - 2)


def snaplaunch() -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SNAPLAUNCH_OUTPUT_DIR"] = folder
        with Session() as session:
            trainer = Trainer(session, Phase())
            clock = Clock(trainer.model)
            trainer.run()
    return clock.per_step()


def bare() -> float:
    model = parts.build_model(config["model"], data)
    clock = Clock(model)
    model = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = torch.optim.AdamW(model.parameters())
    for step, (inputs, targets) in enumerate(itertools.islice(loader, steps)):
        seeding.seed_all(step)
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return clock.per_step()


def lightning() -> float:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = parts.build_model(config["model"], data)
    clock = Clock(module.model)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_steps=steps, accelerator="cpu", **quiet).fit(module, loader)
    return clock.per_step()


if ranks > 1:
    torch.distributed.init_process_group("gloo")
del os.environ["_SNAPLAUNCH_BOARD"]  # these sessions are not the run's own
contenders = [snaplaunch, bare, *([lightning] if "lightning" in sys.argv else [])]
times = defaultdict(list)
for turn in range(int(sys.argv[1])):
    for contender in contenders[:: -1 if turn % 2 else 1]:
        times[contender.__name__].append(contender())
if rank == 0:
    Path("times.json").write_text(json.dumps(times))
