"""A session's checkpoint in one file, state.pt, which rank 0 writes."""

from pathlib import Path
from typing import Any

import torch

from snaplaunch.checkpoints.encoding import same, untagged
from snaplaunch.checkpoints.manifest import STATE_FILE, Manifest
from snaplaunch.checkpoints.store import in_one_file
from snaplaunch.checkpoints.team import Team


def write(state: dict[str, Any], team: Team, folder: Path, manifest: Manifest) -> Manifest:
    return in_one_file(_for_any_reader(state), team, folder, manifest)


def read(checkpoint: Path) -> dict[str, Any]:
    """Read a session's state, with each registered object in its stored form.

    Its tensors are mapped, so the ranks of a node share them and read only what they use.
    """
    state: dict[str, Any] = torch.load(checkpoint / STATE_FILE, "cpu", weights_only=True, mmap=True)
    tagged = state.pop("tagged", [])
    for things, exact in zip([state["shared"], *state["per_rank"]], tagged, strict=False):
        things.update(exact)
    return state


def _for_any_reader(state: dict[str, Any]) -> dict[str, Any]:
    """Put plain values under the public keys, and the tagged forms that differ beside them.

    The two share their tensors, which torch writes once.
    """
    stored = [state["shared"], *state["per_rank"]]
    plain = [{name: untagged(value) for name, value in things.items()} for things in stored]
    tagged = [
        {name: value for name, value in things.items() if not same(value, simple[name])}
        for things, simple in zip(stored, plain, strict=True)
    ]
    return {**state, "shared": plain[0], "per_rank": plain[1:], "tagged": tagged}
