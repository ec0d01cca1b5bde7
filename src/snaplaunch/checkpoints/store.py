"""A run's checkpoints: complete or absent, written in the background, verified before use."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

from snaplaunch.checkpoints import removal
from snaplaunch.checkpoints.manifest import MANIFEST_FILE, STATE_FILE, Checksum, Manifest, damage
from snaplaunch.checkpoints.team import Team
from snaplaunch.common.errors import Warn
from snaplaunch.common.records import (
    discard,
    hidden_twin,
    read_if_whole,
    read_record,
    sync,
    twins_in,
    write_record,
)
from snaplaunch.common.retrying import with_retries
from snaplaunch.runs.failures import DivergedError, SetupError
from snaplaunch.runs.output import MARK, Output, is_checkpoint

_RETRY_SECONDS = 300  # how long a checkpoint waits in memory for a failing file system


Contents = Callable[[Team, Path, Manifest], Manifest]
"""Writes a checkpoint's files to a folder, durably, and adds their checksums to the manifest."""

_ALONE = Team()


def newest_intact(output: Output, warn: Warn, team: Team = _ALONE) -> Path | None:
    """Return the newest intact checkpoint. Damaged ones after it are set aside, not deleted."""
    damaged: dict[Path, str] = {}
    share = slice(team.rank, None, team.size)  # on the same layout, the shard that it will load
    for step in reversed(team.on_first(lambda: _tidy(output))):
        found = team.on_each(partial(damage, output.checkpoint(step), share))
        if problem := next(filter(None, found), None):
            damaged[output.checkpoint(step)] = problem
            continue
        for path, problem in damaged.items() if team.rank == 0 else ():
            warn(f"checkpoint {path.name} is damaged ({problem}). Falling back to step {step}.")
            removal.set_aside(path, "damaged")
        return output.checkpoint(step)
    if damaged:
        problems = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
        raise SetupError(
            f"Every checkpoint is damaged ({problems}). Restore one, or start a new run."
        )
    return None


def _tidy(output: Output) -> list[int]:
    """Clean up after unfinished saves, and return the steps of the checkpoints."""
    for leftover in (*twins_in(output.checkpoints), *twins_in(output.path), *twins_in(output.own)):
        discard(leftover)
    for newer in output.own.glob("new-step_*"):
        _replace_with(newer, output)
    return output.checkpoint_steps()


def _replace_with(newer: Path, output: Output) -> None:
    """Replace a step's checkpoint with a newer one of that step, which readers already prefer."""
    name = newer.name.removeprefix("new-")
    for older in filter(is_checkpoint, (output.checkpoints / name, output.own / name)):
        removal.delete(older)
    target = output.place_for_checkpoint(int(name.removeprefix("step_")))
    if not (target.parent.is_dir() and target.parent.stat().st_dev == newer.stat().st_dev):
        target = output.own / name
    newer.rename(target)
    sync(target.parent)


def in_one_file(state: dict[str, Any], _: Team, folder: Path, manifest: Manifest) -> Manifest:
    """Write the state as state.pt. With `state` bound, this is a `Contents`."""
    checksums: dict[str, Checksum] = {}
    with summed(folder / STATE_FILE, checksums) as file:
        torch.save(state, file)
    return replace(manifest, **asdict(checksums[STATE_FILE]))


@dataclass(frozen=True)
class Retention:
    last: int
    milestone_every: int | None


class Writer:
    """Writes checkpoints in the background, one at a time.

    Rank 0 alone writes a single file. For shards, every rank of the `team` has a writer.
    """

    def __init__(
        self, output: Output, retention: Retention, check_lock: Callable[[], None]
    ) -> None:
        self._output, self._retention, self._check_lock = output, retention, check_lock
        self.team = _ALONE
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._in_flight: Future[None] | None = None

    def wait(self) -> None:
        """Wait for the checkpoint in flight, and raise whatever stopped it."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            in_flight.result()

    def raise_if_failed(self) -> None:
        if self._in_flight and self._in_flight.done():
            self.wait()

    def warm(self, buffers: Sequence[torch.Tensor]) -> None:
        """Touch new buffers in the background, since page faults can outlast the copy and write."""

        def touch() -> None:
            for buffer in buffers:
                buffer.zero_()

        self._in_flight = self._thread.submit(touch)

    def start(
        self, contents: Contents, manifest: Manifest, weights: Sequence[torch.Tensor]
    ) -> None:
        self._in_flight = self._thread.submit(self.write, contents, manifest, weights)

    def mark_final(self, step: int) -> None:
        path = self._output.checkpoint(step) / MANIFEST_FILE
        write_record(path, replace(read_record(path, Manifest), final=True))

    def write(
        self, contents: Contents, manifest: Manifest, weights: Sequence[torch.Tensor] = ()
    ) -> None:
        if not all(self.team.gather(all(map(is_finite, weights)))):
            raise DivergedError(f"the weights are not finite at step {manifest.step}")
        with_retries(lambda: self._publish(contents, manifest), _RETRY_SECONDS)
        if self.team.rank == 0:
            with_retries(self._prune, _RETRY_SECONDS)

    def _publish(self, contents: Contents, manifest: Manifest) -> None:
        folder, target = self.team.on_first(lambda: self._hidden_folder(manifest.step))
        try:
            manifest = contents(self.team, folder, manifest)
            self.team.on_first(lambda: self._complete(folder, manifest, target))
        finally:
            if self.team.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)

    def _hidden_folder(self, step: int) -> tuple[Path, Path]:
        """Make the temporary folder to write to, and return it with its final path."""
        self._check_lock()  # or this could bring back the folder of a run that was deleted
        target, newer = self._output.checkpoint(step), self._output.own / f"new-step_{step}"
        if target == newer:  # an earlier try got this far
            _replace_with(newer, self._output)
        target = newer if is_checkpoint(self._output.checkpoint(step)) else target
        folder = hidden_twin(target)
        folder.mkdir(parents=True)
        (folder / MARK).touch()
        return folder, target

    def _complete(self, folder: Path, manifest: Manifest, target: Path) -> None:
        write_record(folder / MANIFEST_FILE, manifest)
        for history in filter(Path.is_file, (self._output.metrics, self._output.public_metrics)):
            sync(history)
        self._check_lock()
        if os.path.lexists(target):  # the script has taken the name while we wrote
            target = self._output.own / f"step_{manifest.step}"
        folder.rename(target)
        sync(target.parent)
        if target.name.startswith("new-"):
            _replace_with(target, self._output)

    def _prune(self) -> None:
        milestone = self._retention.milestone_every
        for step in self._output.checkpoint_steps()[: -self._retention.last]:
            path = self._output.checkpoint(step)
            is_kept = (milestone and step % milestone == 0) or _is_final(path)
            if not is_kept and removal.has_its_sizes(path):
                self._check_lock()
                removal.delete(path)


def _is_final(checkpoint: Path) -> bool:
    manifest = read_if_whole(checkpoint / MANIFEST_FILE, Manifest)
    return manifest is not None and manifest.final


def is_finite(tensor: torch.Tensor) -> bool:
    """Whether all values are finite. The sum nearly always tells, and needs no memory."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


class _Summing:
    """A file wrapper that keeps the size and CRC-32 of what is written to it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None
        self.size = self.crc32 = 0
        self.flush, self.tell, self.close = file.flush, file.tell, file.close

    def write(self, data: bytes) -> int:
        try:
            written = self._file.write(data)
        except OSError as error:
            self.error = error
            raise
        self.size, self.crc32 = self.size + written, zlib.crc32(data, self.crc32)
        return written


@contextmanager
def summed(path: Path, checksums: dict[str, Checksum]) -> Iterator[Any]:
    """Open a file for torch to write. Then sync it, and add its checksum under its name."""
    with path.open("wb") as file:
        summing = _Summing(file)
        try:
            yield summing
        except RuntimeError:
            if summing.error:  # torch would report a full disk as "unexpected pos"
                raise summing.error from None
            raise
    sync(path)
    checksums[path.name] = Checksum(summing.size, summing.crc32)
