"""What a session's state.pt holds."""

from pathlib import Path
from typing import Any

import torch

from snaplaunch.checkpoints.encoding import same, untagged
from snaplaunch.checkpoints.manifest import MANIFEST_FILE, STATE_FILE, Manifest
from snaplaunch.common.records import read_record
from snaplaunch.runs.failures import SetupError


def read(checkpoint: Path) -> tuple[Manifest, dict[str, Any]]:
    """The manifest and the state, in which each registered thing has its stored form."""
    manifest = read_record(checkpoint / MANIFEST_FILE, Manifest)
    if manifest.fit:
        raise SetupError(f"A session cannot go on from a checkpoint of {manifest.fit.framework}.")
    state = torch.load(checkpoint / STATE_FILE, map_location="cpu", weights_only=True)
    tagged = state.pop("tagged", [])
    for things, exact in zip([state["shared"], *state["per_rank"]], tagged, strict=False):
        things.update(exact)
    return manifest, state


def for_any_reader(state: dict[str, Any]) -> dict[str, Any]:
    """Put plain values under the public keys, and the tagged forms that differ beside them.

    The two share their tensors, which torch writes once.
    """
    stored = [state["shared"], *state["per_rank"]]
    plain = [{name: untagged(each) for name, each in things.items()} for things in stored]
    tagged = [
        {name: each for name, each in things.items() if not same(each, simple[name])}
        for things, simple in zip(stored, plain, strict=True)
    ]
    return {**state, "shared": plain[0], "per_rank": plain[1:], "tagged": tagged}
