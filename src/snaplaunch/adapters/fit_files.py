"""The files of an adapter's checkpoint: state.pt, or the shards of a sharded model.

Either holds a pickle, since a framework's state may be any object.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from snaplaunch.checkpoints import pickled, untrusted
from snaplaunch.checkpoints.manifest import ADAPTED, SHARDED, STATE_FILE, Manifest
from snaplaunch.checkpoints.restoring import copy_of
from snaplaunch.checkpoints.shards import Shard
from snaplaunch.checkpoints.snapshot import Snapshotter
from snaplaunch.checkpoints.store import in_one_file
from snaplaunch.ranks.capture.packing import as_bytes, as_tensor
from snaplaunch.ranks.checkpointer import Snapshot

State = dict[str, Any]


def taken_apart(state: State) -> pickled.Pickled:
    with naming_what_fails_to_pickle(state):
        return pickled.Pickled(state)


@contextmanager
def naming_what_fails_to_pickle(state: State) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TypeError(
            f"Cannot checkpoint {pickled.unpicklable(state) or error}. Leave it out of the "
            "trainer's state, or launch with script_adapter=null to train without our checkpoints."
        ) from error


def whole(
    state: State, finite: Sequence[torch.Tensor], snapshotter: Snapshotter, manifest: Manifest
) -> Snapshot:
    """Copy the state for one file. `finite` are tensors in it that must not have diverged."""
    parts = taken_apart(state)
    copies = snapshotter.copy(parts.tensors, (), {})
    contents = partial(in_one_file, parts.rebuilt(copies))
    checked = [copies[key] for key in map(parts.key_of, finite) if key in copies]
    return Snapshot(contents, replace(manifest, format=ADAPTED), checked)


def in_shards(
    state: State,
    weights: State,
    finite: Sequence[torch.Tensor],
    snapshotter: Snapshotter,
    manifest: Manifest,
    is_first: bool,
) -> Snapshot:
    """Copy this rank's shards. `weights` are listed by name too, to be read without the pickle."""
    from snaplaunch.checkpoints import sharded

    parts, shards = taken_apart(state), dict[str, Shard]()
    rest = {
        "content": as_tensor(parts.content),
        "tensors": snapshotter.split(parts.tensors, (), {}, shards, is_first),
        "weights": {name: parts.key_of(tensor) for name, tensor in weights.items()},
    }
    checked = [shards[key].values for key in map(str, map(parts.key_of, finite)) if key in shards]
    return Snapshot(partial(sharded.write, rest, shards), manifest, checked)


def read(path: Path, manifest: Manifest) -> State:
    """Return the state, which can run any code. Its tensors are mapped, or else still `Unread`."""
    if manifest.format != SHARDED:
        return pickled.read(path / STATE_FILE)
    from snaplaunch.checkpoints import sharded

    rest = sharded.read(path)
    tensors = {
        key: copy_of(saved, None, None) if type(key) is int else saved
        for key, saved in rest["tensors"].items()
    }
    state: State = pickled.rebuilt(as_bytes(rest["content"]), tensors)
    return state


def read_weights(path: Path, manifest: Manifest, key: str) -> State:
    """Return a state that has the weights under `key`, and run none of the checkpoint's code."""
    if manifest.format != SHARDED:
        return untrusted.read(path / STATE_FILE)
    from snaplaunch.checkpoints import sharded

    return {key: sharded.read_adapted_weights(path)}


def with_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copy a part of the state that `read` gave, with `change` applied to each tensor."""
    parts = pickled.Pickled(value)
    return parts.rebuilt({key: change(tensor) for key, tensor in parts.tensors.items()})
