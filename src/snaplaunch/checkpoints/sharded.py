"""A checkpoint in shards: its tensors as torch.distributed.checkpoint (DCP) writes them.

rest.pt holds the other state, with a key in the place of each tensor.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_saver import save

from snaplaunch.checkpoints.encoding import with_items
from snaplaunch.checkpoints.manifest import REST_FILE, SHARDED, Checksum, Manifest
from snaplaunch.checkpoints.shards import WAS_ON_GPU, Region, Shard, Unread
from snaplaunch.checkpoints.snapshot import SHARD_KEY
from snaplaunch.checkpoints.store import summed
from snaplaunch.checkpoints.team import Team


def write(
    rest: dict[str, Any], shards: dict[str, Shard], team: Team, folder: Path, manifest: Manifest
) -> Manifest:
    """Write the shards. All ranks call this, and nothing else may use the team's process group."""
    files = _SummedFiles()
    # To copy ahead, DCP would open a stream on the first GPU. The shards are on the CPU already.
    writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
    writer.fs = files
    try:
        save({}, storage_writer=writer, planner=_Saving(shards), process_group=team.gloo)
    except CheckpointException as error:  # every rank has it, and it is no `Exception`
        cause, _ = error.failures.get(team.rank) or error.failures[min(error.failures)]
        raise cause from None

    def finish() -> dict[str, Checksum]:
        if team.rank == 0:
            with summed(folder / REST_FILE, files.checksums) as file:
                torch.save(rest, file)
        return files.checksums

    checksums = [entry for of_rank in team.on_each(finish) for entry in of_rank.items()]
    # With the shards first, each rank checks the one that it will load.
    checksums.sort(key=lambda entry: not entry[0].endswith(".distcp"))
    return replace(manifest, format=SHARDED, files=dict(checksums))


class _SummedFiles(FileSystem):
    def __init__(self) -> None:
        self.checksums: dict[str, Checksum] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[Any]:
        with summed(Path(path), self.checksums) as file:
            yield file

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        super().rename(path, new_path)
        self.checksums[Path(new_path).name] = self.checksums.pop(Path(path).name)

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        """Do nothing. The folder exists unless its run was deleted, and must not come back then."""


class _Saving(DefaultSavePlanner):
    """Saves copies of shards. DCP has only one rank write a shard that several hold."""

    def __init__(self, shards: dict[str, Shard]) -> None:
        super().__init__()
        self._shards = shards

    def create_local_plan(self) -> SavePlan:
        items = [
            WriteItem(
                MetadataIndex(key, shard.region.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    ChunkStorageMetadata(*shard.region),
                    TensorProperties(shard.values.dtype),
                    shard.shape,
                ),
            )
            for key, shard in self._shards.items()
        ]
        paths = {key: shard.path for key, shard in self._shards.items()}
        return SavePlan(items, planner_data=paths)

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self._shards[index.fqn].values


def read(checkpoint: Path) -> dict[str, Any]:
    """Return the state as `single_file.read` does, but with each tensor still `Unread`."""
    reader = FileSystemReader(checkpoint)
    metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    tensors: dict[str, Any] = metadata.state_dict_metadata

    def read_into(key: str, target: torch.Tensor, region: Region) -> None:
        wanted = [ChunkStorageMetadata(*region)] if target.numel() else []
        items = create_read_items_for_chunk_list(key, tensors[key], wanted)
        reader.read_data(LoadPlan(items), _Loading(target)).wait()

    def with_tensors(stored: Any) -> Any:
        if type(stored) in (list, tuple):
            return type(stored)(map(with_tensors, stored))
        if not isinstance(stored, dict):
            return stored
        if (key := stored.get(SHARD_KEY)) is None:
            return with_items(stored, with_tensors)
        found, read = tensors[key], partial(read_into, key)
        return Unread(
            found.size, found.properties.dtype, stored["dims"], read, stored.get(WAS_ON_GPU, False)
        )

    rest = torch.load(checkpoint / REST_FILE, "cpu", weights_only=True, mmap=True)
    state: dict[str, Any] = with_tensors(rest)
    return state


def read_adapted_weights(checkpoint: Path) -> dict[str, Any]:
    """Return the weights that an adapter's checkpoint lists by name beside its pickle."""
    rest = read(checkpoint)
    return {name: rest["tensors"][at] for name, at in rest["weights"].items() if at is not None}


class _Loading(DefaultLoadPlanner):
    def __init__(self, target: torch.Tensor) -> None:
        super().__init__()
        self._target = target

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._target
