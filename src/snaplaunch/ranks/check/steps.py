"""A record of the first steps after each checkpoint, to compare with if they are trained again."""

import math
import os
import struct
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from snaplaunch.checkpoints.shards import is_sharded, local
from snaplaunch.ranks.digests import Sketch
from snaplaunch.ranks.patching import Call, wrapping
from snaplaunch.ranks.seeding import NUMPYS, PYTHONS, state_of
from snaplaunch.runs.checks import Finding, Result

STEPS = 100  # after a checkpoint. Rounding, if any, has grown too far by then to tell anything
_RECORD = struct.Struct("<QqIIIddd")
_SLOTS = 4 * STEPS  # the file is a ring, and the newest checkpoints may not have reached the disk
_RELATIVE, _ABSOLUTE = 0.02, 1e-3  # by how much rounding may change a loss at first

_recording: "list[StepLog]" = []  # the log of the step under way, until its first backward pass


class Record(NamedTuple):
    checkpoint: int  # the random number that the checkpoint before this step holds
    step: int
    generators: int
    samples: int
    batch: Sketch
    loss: float

    def against(self, earlier: "Record") -> Finding | None:
        """Return how a repeated step differs. It judges well only the first difference."""
        step, batch = f"step {self.step}", self.batch.against(earlier.batch)
        losses = f"{step} has a loss of {self.loss:.7g}, and had {earlier.loss:.7g}"
        if self.samples != earlier.samples:
            return Finding(Result.DIFFERS, f"{step} trains on other samples than the first time")
        if batch == Result.DIFFERS:  # as after an augmentation with no seed
            return Finding(
                Result.CLOSE, f"the batch of {step} has other values than the first time"
            )
        gap = abs(self.loss - earlier.loss)
        if gap > _RELATIVE * max(abs(self.loss), abs(earlier.loss)) + _ABSOLUTE:
            return Finding(
                Result.DIFFERS, f"{losses}, so it depends on something that is not saved"
            )
        if gap > 0:
            return Finding(Result.CLOSE, losses)
        if self.generators != earlier.generators:
            return Finding(Result.CLOSE, f"{step} draws other random numbers than the first time")
        return None


def note_batch(batch: Any, indices: Any = None) -> None:
    """Add a batch to the record of this step. Batches for validation have no part in it."""
    if _recording and torch.is_grad_enabled():
        log = _recording[0]
        log.batch, log.samples = log.batch.with_(batch), log.samples.with_(indices)


def _backward(original: Call, tensors: Any, *args: Any, **options: Any) -> Any:
    if _recording:
        _recording.pop().loss = tensors
    return original(tensors, *args, **options)


class StepLog:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, -1
        self._checkpoint = self._left = self._slot = 0
        self._known: set[tuple[int, int]] = set()  # the records that the file has already
        self._unwritten: deque[tuple[Record, Any, Any]] = deque()  # with a loss on its way to us
        self._begin_step()

    @contextmanager
    def opened(self) -> Iterator[None]:
        with suppress(OSError):  # the records are evidence, and no reason to stop training
            self._path.parent.mkdir(exist_ok=True)
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with wrapping(torch.autograd, "backward", _backward):
                yield
        finally:
            _recording.clear()
            with suppress(OSError):
                os.close(self._file)

    def read(self, checkpoint: int) -> dict[int, Record]:
        """Return, by step, what earlier attempts recorded after this checkpoint. It is kept."""
        content, found = b"", {}
        with suppress(OSError):
            content = os.pread(self._file, _SLOTS * _RECORD.size, 0)
        rows = _RECORD.iter_unpack(content[: len(content) - len(content) % _RECORD.size])
        for slot, (number, step, generators, samples, *batch, loss) in enumerate(rows):
            if number == checkpoint:
                found[step] = Record(number, step, generators, samples, Sketch(*batch), loss)
                self._slot = (slot + 1) % _SLOTS if step == max(found) else self._slot
        self._known = {(checkpoint, step) for step in found}
        return found

    def pause(self) -> None:
        """Record nothing until the next checkpoint, since this attempt has gone its own way."""
        self._left = 0
        self._begin_step()

    def follow(self, checkpoint: int) -> None:
        """Record the steps after the checkpoint that holds this number."""
        self._checkpoint, self._left = checkpoint, STEPS
        self._begin_step()

    def _begin_step(self) -> None:
        self.batch = self.samples = Sketch()
        self.loss: Any = None
        _recording[:] = [self] if self._left else []

    def end_step(self, step: int, *, wait: bool = False) -> Record | None:
        """Record a step. The GPU is not waited for, unless `wait` asks for the whole record."""
        record = None
        if self._left:
            generators = _generators_digest()
            record = Record(
                self._checkpoint, step, generators, self.samples.exact, self.batch, math.nan
            )
            self._unwritten.append((record, *_on_its_way(self.loss)))
            self._left -= 1
            self._begin_step()
        while self._unwritten and (
            wait or not self._unwritten[0][2] or self._unwritten[0][2].query()
        ):
            record, loss, event = self._unwritten.popleft()
            if event:
                event.synchronize()
            self._write(record := record._replace(loss=float(loss)))
        return record

    def _write(self, record: Record) -> None:
        if record[:2] in self._known:
            return
        content = _RECORD.pack(*record[:4], *record.batch, record.loss)
        with suppress(OSError):
            os.pwrite(self._file, content, self._slot * _RECORD.size)
        self._slot = (self._slot + 1) % _SLOTS


def _generators_digest() -> int:
    """Checksum the global generators. To serialize their states would take twice as long."""
    numpys = NUMPYS.get_state(legacy=False)
    if numpys["bit_generator"] == "MT19937":
        digest = zlib.crc32(numpys["state"]["key"], numpys["state"]["pos"])
    else:
        digest = zlib.crc32(state_of(NUMPYS))
    digest ^= hash(PYTHONS.getstate()[1]) & 0xFFFFFFFF  # no seed goes into the hash of numbers
    for generator in (torch.default_generator, *_gpu_generator()):
        digest = zlib.crc32(generator.get_state().numpy().data, digest)
    return digest


def _gpu_generator() -> list[torch.Generator]:
    cuda = torch.cuda
    return [cuda.default_generators[cuda.current_device()]] if cuda.is_initialized() else []


def _on_its_way(loss: Any) -> tuple[Any, Any]:
    """Start to copy a loss to the CPU. Return the copy, and the event that ends it, if any."""
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or loss.is_complex():
        return math.nan, None
    loss = (local(loss) if is_sharded(loss) else loss).detach()
    if not loss.is_cuda:
        return float(loss), None
    copy = loss.to("cpu", non_blocking=True)
    return copy, torch.cuda.current_stream(loss.device).record_event()
