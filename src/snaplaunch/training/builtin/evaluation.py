"""Validation, and keeping track of the best result."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from snaplaunch.ranks import seeding
from snaplaunch.ranks.ddp import is_of_shards
from snaplaunch.ranks.torch_private import map_tensors
from snaplaunch.training.builtin.objective import Objective, Score
from snaplaunch.training.data import batches
from snaplaunch.training.diagnosis import DATA
from snaplaunch.training.session import Session


def evaluate(
    session: Session,
    model: nn.Module,
    objective: Objective,
    maker: batches.BatchMaker,
    batch_size: int,
    num_workers: int,
) -> dict[str, float]:
    """Return each score of the whole set, with every sample counted once. A stop cuts it short."""
    size, ranks = len(maker.dataset), session.world_size
    if ranks > 1:
        take_first_ranks_buffers(model)  # judge the model that will be saved
    for metric in objective.set_metrics.values():
        metric.begin(every_rank_has_samples=size >= ranks)
    own = [metric for metric in objective.set_metrics.values() if not metric.needs_all_outputs]
    shared = [metric for metric in objective.set_metrics.values() if metric.needs_all_outputs]

    seeding.seed_all(seeding.mix(seeding.VALIDATION, maker.seed, session.rank), session.device)
    mine = range(session.rank, size, ranks)
    rounds = range(0, math.ceil(size / ranks), batch_size)  # the last may be empty on some ranks
    chunks = [mine[start : start + batch_size] for start in rounds]
    is_sharded = is_of_shards(model)
    loaded = [chunk or range(1) for chunk in chunks if chunk or is_sharded]
    requests = [(chunk, [-1] * len(chunk)) for chunk in loaded]

    sums: dict[str, Score] = {}
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    with (
        torch.no_grad(),
        closing(batches.load(maker, lambda: requests, num_workers, session.device)) as stream,
    ):
        for chunk in chunks:
            if shared or is_sharded:  # the ranks move in step, and must leave together
                session.check_stop()
            elif session.stop_requested:
                break
            arguments = None
            if chunk:
                with DATA:
                    batch, weight = next(stream)
                arguments, scores = objective.scores(model, batch, weight, len(chunk))
                _add(sums, scores)
                for metric in own:
                    metric.update(*arguments)
            elif is_sharded:  # the others need this rank's shards, which only a pass sends
                with DATA:
                    batch, weight = next(stream)
                objective.loss(model, batch, weight)
            for pair in _of_all_ranks(session, arguments) if shared else ():
                for metric in shared:
                    metric.update(*pair)
    for layer, mode in modes.items():
        layer.training = mode

    session.check_stop()
    computed = {name: metric.compute() for name, metric in objective.set_metrics.items() if size}
    totals: dict[str, Score] = {}
    for part in session.group.gather(
        {name: Score(float(total), weight) for name, (total, weight) in sums.items()}
    ):
        _add(totals, part)
    results = {name: _result(score) for name, score in totals.items()}
    results |= session.group.gather(computed)[0]
    return {f"val/{name}": value for name, value in results.items()}


def take_first_ranks_buffers(model: nn.Module) -> None:
    for buffer in model.buffers():
        packed = buffer.contiguous()  # NCCL takes no other
        dist.broadcast(packed, src=0)
        if packed is not buffer and not torch.equal(packed, buffer):  # `expand` allows no writing
            buffer.copy_(packed)


def _add(sums: dict[str, Score], scores: Mapping[str, Score]) -> None:
    for name, (total, weight) in scores.items():
        before = sums.get(name, Score(0.0, 0))
        sums[name] = Score(
            before.total + total, None if weight is None else (before.weight or 0) + weight
        )


def _result(score: Score) -> float:
    if score.weight is None:
        return float(score.total)
    return float(score.total / score.weight) if score.weight else math.nan


def _of_all_ranks(session: Session, arguments: Any) -> list[Any]:
    """Gather the output and target of each rank that had a batch in this round."""
    if session.world_size == 1:
        return [arguments]
    on_cpu = batches.to_device(arguments, torch.device("cpu"))
    sent = map_tensors(torch.clone, on_cpu)  # a view would take all its storage along
    received = [pair for pair in session.group.gather(sent) if pair is not None]
    return [batches.to_device(pair, session.device) for pair in received]


@dataclass
class Monitor:
    """The best value of the monitored metric, and the number of validations since."""

    validated_step: int = 0
    best: float | None = None
    rounds_since_best: int = 0

    def update(self, step: int, value: float, mode: str) -> bool:
        """Record a validation's value, and return whether it is the best so far."""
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
