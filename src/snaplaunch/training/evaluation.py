"""Validation, and keeping track of the best result."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from snaplaunch.training import batches, seeding
from snaplaunch.training.objective import Objective
from snaplaunch.training.session import Session


def evaluate(
    session: Session,
    model: nn.Module,
    objective: Objective,
    source: batches.Source,
    batch_size: int,
    num_workers: int,
) -> dict[str, float]:
    """The mean of each score, with every sample counted once. A request to stop cuts it short."""
    if session.world_size > 1:
        for buffer in model.buffers():  # judge the model that will be saved, which is rank 0's
            dist.broadcast(buffer, src=0)
    seeding.seed_all(seeding.mix(seeding.VALIDATION, source.seed, session.rank), session.device)
    mine = range(session.rank, len(source.dataset), session.world_size)
    chunks = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
    requests = [(chunk, [-1] * len(chunk)) for chunk in chunks]

    sums: dict[str, Any] = defaultdict(float)
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    with (
        torch.no_grad(),
        closing(batches.load(source, lambda: requests, num_workers, session.device)) as stream,
    ):
        for chunk, batch in zip(chunks, stream, strict=True):
            if session.stop_requested:
                break
            for name, value in objective.scores(model, batch).items():
                sums[name] += value * len(chunk)
    for layer, mode in modes.items():
        layer.training = mode

    session.check_stop()
    parts = session.group.gather({name: float(total) for name, total in sums.items()})
    return {
        f"val/{name}": sum(part.get(name, 0) for part in parts) / len(source.dataset)
        for name in parts[0]
    }


@dataclass
class Monitor:
    """The best value so far, and how long it has stood."""

    validated_step: int = 0
    best: float | None = None
    rounds_since_best: int = 0

    def update(self, step: int, value: float, mode: str) -> bool:
        """Take in a validation, and say whether it is the best."""
        better = self.best is None or (value < self.best if mode == "min" else value > self.best)
        improved = better and math.isfinite(value)
        self.validated_step = step
        self.best = value if improved else self.best
        self.rounds_since_best = 0 if improved else self.rounds_since_best + 1
        return improved

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
