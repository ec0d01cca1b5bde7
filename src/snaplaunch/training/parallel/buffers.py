"""Buffers of a sharded model that differ between ranks, such as batch norm's statistics.

DDP gives all ranks those of rank 0 before each pass. FSDP does not, so a checkpoint needs them all.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from snaplaunch.checkpoints.team import Team
from snaplaunch.ranks.digests import tensor_digest

Saved = list[dict[tuple[str, str], torch.Tensor]]  # for each rank, by the module's name and key


def differing(things: Mapping[str, object], states: Mapping[str, Any], team: Team) -> Saved:
    """Gather every rank's copy of the buffers that differ between ranks. All ranks call this."""
    mine = {
        (name, key): buffer
        for name, thing in things.items()
        if isinstance(thing, nn.Module)
        for key, _ in thing.named_buffers(remove_duplicate=False)
        if type(buffer := states[name].get(key)) is torch.Tensor
    }
    digests = team.gather({place: tensor_digest(buffer) for place, buffer in mine.items()})
    places = [
        place
        for place in digests[0]
        if any(of_rank.get(place) != digests[0][place] for of_rank in digests)
    ]
    copies = {place: mine[place].to("cpu", copy=True) for place in places if place in mine}
    return team.gather(copies) if places else []


def take_own(shared: dict[str, Any], saved: Saved, team: Team) -> None:
    """Put this rank's buffers into the saved state. On another number of ranks, rank 0's stay."""
    if len(saved) == team.size:
        for (name, key), buffer in saved[team.rank].items():
            shared[name][key] = buffer
