"""A program that is put together from kinds of state, as its one argument says in JSON.

Each kind is a function that builds it and returns a step, which changes it and gives a number that
scales the loss. `ends` maps an attempt to the batch of it in which it sends itself a signal.
"""

import collections
import copy
import gc
import itertools
import json
import os
import random
import sys
import threading
import time
import types

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from snaplaunch.client import StatusBlock

gc.set_threshold(100_000)
PLAN = types.SimpleNamespace(**json.loads(sys.argv[1]))
ATTEMPT = os.environ.get("SNAPLAUNCH_ATTEMPT", "")
HERE = threading.local()  # which belongs to the process, so that no checkpoint holds it
HERE.batches, TOTAL = 0, 0.0


def average(net):
    kept = torch.optim.swa_utils.AveragedModel(net)
    return lambda: kept.update_parameters(net) or float(kept.module[0].weight.detach().sum())


def frozen_copy(net):
    teacher = copy.deepcopy(net).requires_grad_(False)
    return lambda: float(teacher[0].weight.data.lerp_(net[0].weight.data, 0.5).sum())


def window(net):
    latest = collections.deque(maxlen=3)
    return lambda: latest.append(net[0].bias.detach().clone()) or float(sum(latest).sum())


def counts(net):
    seen = collections.defaultdict(int)

    def step():
        seen[random.randrange(3)] += 1
        return max(seen.values())

    return step


def large_array(net):
    values = np.zeros(1_500_000)
    return lambda: np.add.at(values, random.randrange(len(values)), 1) or values.sum()


def global_sum(net):
    def step():
        global TOTAL  # noqa: PLW0603
        TOTAL += 0.5
        return TOTAL

    return step


def own_generator(net):
    return np.random.default_rng(0).random


def own_schedule(net):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1.0)
    decay = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    return lambda: optimizer.step() or decay.step() or decay.get_last_lr()[0]


def made_late(net):
    box = types.SimpleNamespace(parts=[])
    return lambda: box.parts.append(nn.Linear(1, 1)) or box.parts[len(box.parts) // 2].bias.item()


def second_loader(net):
    def forever(loader):
        while True:
            yield from loader

    batches = forever(DataLoader(range(7), 2, shuffle=True))
    return lambda: float(next(batches).sum())


def cycle(net):
    return itertools.cycle([1, 5, 2]).__next__


def timers(net):
    box = types.SimpleNamespace(pid=os.getpid(), last=time.time(), took=[], file=None)

    def step():
        box.file = box.file or open(os.devnull, "w")  # noqa: SIM115
        box.took.append(time.time() - box.last)
        box.last = time.time()
        return print(box.pid, file=box.file) or 0

    return step


def running_generator(net):  # which nobody can save
    return (number % 4 for number in range(999)).__next__


def split_by_system(net):  # which differs in every attempt, and so has no unbroken run
    noise = torch.from_numpy(np.random.default_rng().normal(size=99))
    return lambda: float(noise.sum())


class Points(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs, self.shift = torch.randn(24, 4), 0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return {"x": self.inputs[index] + self.shift + (torch.randn(4) + random.random()) / 9}


class Stream(IterableDataset):
    def __init__(self):
        self.points, self.epoch = Points(), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (self.points[at] for at in random.Random(self.epoch).sample(range(24), 14))


def dataset():
    return Stream() if PLAN.data == "stream" else Subset(Points(), np.random.permutation(24)[:18])  # noqa: NPY002


def loader(data, size=4):
    options = {"num_workers": PLAN.workers, "persistent_workers": PLAN.workers > 1}
    return DataLoader(data, size, shuffle=PLAN.data != "stream", **options)


def wait_for_checkpoint():
    """The tests save every third step, in the background."""
    now = StatusBlock.inherited().read()
    step = now.step // 3 * 3
    while step > now.start_step and not os.path.exists(f"output/checkpoints/step_{step}"):
        time.sleep(0.01)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.kinds = [globals()[name](self.layers) for name in PLAN.kinds]

    def forward(self, x):
        scale = 1
        if self.training:
            HERE.batches += 1
            batch, number = PLAN.ends.get(ATTEMPT, (0, 0))
            if HERE.batches == batch:
                wait_for_checkpoint()
                os.kill(os.getpid(), number)
            scale = 2 + np.sin(sum(step() for step in self.kinds))
        return {"loss": (self.layers(x) - x[:, :1]).square().mean() * scale}


def with_lightning(net):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.data = net, dataset()

        def train_dataloader(self):
            if PLAN.data == "reloaded":
                return loader(Subset(self.data, torch.randperm(18)[: 12 + self.current_epoch]))
            return (
                [loader(self.data), loader(Points(), 10)]
                if PLAN.data == "two"
                else loader(self.data)
            )

        def val_dataloader(self):
            return loader(dataset(), 9)

        def on_train_epoch_start(self):
            getattr(self.data, "set_epoch", id)(self.current_epoch)
            getattr(self.data, "dataset", self).shift = torch.rand(()).item()

        def training_step(self, batch):
            return sum(
                self.net(**part)["loss"] for part in (batch if PLAN.data == "two" else [batch])
            )

        def validation_step(self, batch):
            self.log("loss", self.net(**batch)["loss"], batch_size=1)

        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking:
                net.layers[0].bias.data += self.trainer.callback_metrics["loss"] / 99

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    lightning.Trainer(
        max_steps=14,
        reload_dataloaders_every_n_epochs=PLAN.data == "reloaded",
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit(Model())


def with_transformers(net):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "theirs",
        use_cpu=True,
        max_steps=14,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        dataloader_num_workers=PLAN.workers,
        dataloader_persistent_workers=PLAN.workers > 1,
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to=[],
    )
    Trainer(net, arguments, train_dataset=dataset()).train()


if __name__ == "__main__":
    if PLAN.seeded:
        random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002
    model = Net()
    globals()[f"with_{PLAN.loop}"](model)
    print("\nFINAL", [weight.tolist() for weight in model.parameters()], torch.rand(()).item())
