"""Take turns between the built-in loop and a bare one, on the run's model and data.

The argument is `by_step`, or else a number of rounds of whole runs, which Lightning joins.
`bare_peer` is the process that `by_step` takes turns with.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from snaplaunch import Session
from snaplaunch.config.files import read_frozen
from snaplaunch.ranks import checkpointer
from snaplaunch.training.builtin import parts
from snaplaunch.training.builtin.loop import Trainer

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


@contextmanager
def built_in_loop() -> Iterator[Trainer]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SNAPLAUNCH_OUTPUT_DIR"] = folder
        with Session() as session:
            yield Trainer(session)


def bare_loop(model: nn.Module) -> Iterator[None]:
    if config["training"]["strategy"] == "fsdp":
        for part in (*model.blocks, model):
            fully_shard(part)
    elif ranks > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for inputs, targets in itertools.islice(loader, steps):
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def snaplaunch() -> float:
    with built_in_loop() as trainer:
        clock = Clock(trainer.model)
        trainer.run()
    return clock.per_step()


def bare() -> float:
    model = parts.build_model(config["model"], data)
    clock = Clock(model)
    for _ in bare_loop(model):
        pass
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


def by_run(rounds: int) -> dict[str, list[float]]:
    times = defaultdict(list)
    for turn in range(rounds):
        for contender in [snaplaunch, bare, lightning][:: -1 if turn % 2 else 1]:
            times[contender.__name__].append(contender())
    return times


def start_bare_peer() -> subprocess.Popen[bytes]:
    """A process of its own shares no heap with ours, and has none of our settings for that."""
    environment = {k: v for k, v in os.environ.items() if k != "GLIBC_TUNABLES"}
    environment["MASTER_PORT"] = str(int(environment["MASTER_PORT"]) + 1)
    command = [sys.executable, "-m", "peers.steps", "bare_peer"]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, env=environment)


def bare_peer() -> None:
    os.read(0, 1)
    for _ in bare_loop(parts.build_model(config["model"], data)):
        os.write(1, b"\n")
        os.read(0, 1)


def by_step() -> dict[str, list[float]]:
    """For long steps: from one run to the next, a machine drifts by more than the difference.

    These are means, so that what the built-in loop does only now and then counts too.
    """
    peer = start_bare_peer()
    ends, theirs = [], []

    def take_turn(*_: object) -> None:
        start = time.perf_counter()
        peer.stdin.write(b"\n")
        assert peer.stdout.read(1)
        ends.append(time.perf_counter())
        theirs.append(ends[-1] - start)

    # The ranks vote by the clock, which must stand still during the other loop's steps.
    checkpointer.time = SimpleNamespace(monotonic=lambda: time.monotonic() - sum(theirs))
    with built_in_loop() as trainer:
        trainer.optimizer.register_step_post_hook(take_turn)
        trainer.run()
    both, bare_alone = ends[-1] - ends[1], sum(theirs[2:])
    return {"snaplaunch": [(both - bare_alone) / (steps - 2)], "bare": [bare_alone / (steps - 2)]}


if ranks > 1:
    torch.distributed.init_process_group("gloo")
if sys.argv[1] == "bare_peer":
    sys.exit(bare_peer())
del os.environ["_SNAPLAUNCH_BOARD"]  # these sessions are not the run's own
times = by_step() if sys.argv[1] == "by_step" else by_run(int(sys.argv[1]))
if rank == 0:
    Path("times.json").write_text(json.dumps(times))
