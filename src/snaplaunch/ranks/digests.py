"""Short summaries of values: exact checksums, and sketches that allow for rounding."""

import itertools
import math
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from snaplaunch.checkpoints.shards import is_sharded, local
from snaplaunch.runs.checks import Result

_ROW = 8 * 509  # bytes. A prime number of words, so that no row of a matrix lines up with it
_MOST_SUMMED = 1 << 16  # bytes; a larger tensor is reduced where it is
_MOST_ROWS = (1 << 30) // _ROW  # in host memory, where a tensor may map a huge file
_SAMPLE, _MOST_ITEMS, _DEEPEST = 1024, 256, 5
_INT = frozenset({int})
_WEIGHTS = np.sin(np.arange(1, _SAMPLE + 1) ** 2)  # so that a sketch tells an order from another


def tensor_digest(tensor: torch.Tensor) -> int:
    """Return a checksum of a tensor's values. Of a sharded tensor, it covers this rank's part."""
    numbers = _own_part(tensor).to_dense().resolve_conj().reshape(-1)
    if not numbers.numel():
        return 0
    if numbers.stride(0) != 1:
        numbers = numbers.clone(memory_format=torch.contiguous_format)
    raw = numbers.view(torch.uint8)
    if raw.numel() > _MOST_SUMMED:
        raw = raw.clone() if raw.storage_offset() % 8 else raw
        count = len(raw) // _ROW
        rows = raw[: _ROW * count].view(torch.int64).view(count, -1)
        rows = rows[:: count // _MOST_ROWS + 1] if raw.is_cpu else rows
        sums = torch.cat([rows.sum(0), rows.sum(1)])
        raw = torch.cat([sums.view(torch.uint8), raw[_ROW * count :]])
    return zlib.crc32(_as_array(raw).data)


def _own_part(tensor: torch.Tensor) -> torch.Tensor:
    return (local(tensor) if is_sharded(tensor) else tensor).detach()


def _as_array(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> np.ndarray[Any, Any]:
    """Copy a tensor. An array that shared its memory would keep it from ever being resized."""
    return tensor.to("cpu", dtype, copy=True).numpy()


def array_digest(array: np.ndarray[Any, Any]) -> int:
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if len(raw) > _MOST_SUMMED:
        count = len(raw) // _ROW
        rows = raw[: _ROW * count].view(np.int64).reshape(count, -1)[:: count // _MOST_ROWS + 1]
        return zlib.crc32(rows.sum(0).tobytes() + rows.sum(1).tobytes() + raw[_ROW * count :].data)
    return zlib.crc32(raw.data)


class Sketch(NamedTuple):
    """A summary of a sample of nested values. Of a path, only the file's name counts."""

    exact: int = 0  # a checksum of the shapes, whole numbers and texts
    total: float = 0  # a weighted sum of the floating-point numbers
    slack: float = 0  # by how much rounding may change that

    def against(self, other: "Sketch") -> Result:
        if self.exact != other.exact or abs(self.total - other.total) > self.slack:
            return Result.DIFFERS
        return Result.MATCHED if self.total == other.total else Result.CLOSE

    def with_(self, value: Any, *, on_gpu: bool = False, depth: int = 0) -> "Sketch":
        """Add a value. Tensors on a GPU count only with `on_gpu`, as reading them takes a wait."""
        if isinstance(value, torch.Tensor):
            is_readable = value.layout == torch.strided and not (value.is_meta or value.is_nested)
            return self._with_tensor(value) if is_readable and (on_gpu or value.is_cpu) else self
        if type(value) is list and _INT.issuperset(map(type, value[:_SAMPLE])):
            is_long = len(value) > _SAMPLE
            some = [value[at] for at in spread(len(value), _SAMPLE).tolist()] if is_long else value
            return self._with_bytes(repr([len(value), *some]).encode())
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            numbers = value.flat[spread(value.size, _SAMPLE)]
            return self._with_bytes(repr(value.shape).encode())._with_numbers(numbers)
        if isinstance(value, float | np.floating):
            return self._with_numbers(np.array([value]))
        if isinstance(value, str | PurePath | bytes | int | np.integer):
            return self._with_bytes(file_name(str(value)).encode(errors="replace"))
        if depth == _DEEPEST:
            return self
        sketch = self
        for part in _some_parts(value):
            sketch = sketch.with_(part, on_gpu=on_gpu, depth=depth + 1)
        return sketch

    def _with_tensor(self, tensor: torch.Tensor) -> "Sketch":
        numbers = _own_part(tensor)
        numbers = numbers if type(numbers) is torch.Tensor else numbers.as_subclass(torch.Tensor)
        if numbers.is_quantized or numbers.is_complex():
            numbers = numbers.dequantize() if numbers.is_quantized else numbers.abs()
        if numbers.numel() > _SAMPLE:
            places = torch.from_numpy(spread(numbers.numel(), _SAMPLE)).to(numbers.device)
            numbers = (
                numbers.reshape(-1)[places] if numbers.is_contiguous() else numbers.take(places)
            )
        sketch = self._with_bytes(repr(tensor.shape).encode())
        if not numbers.is_floating_point():
            return sketch._with_numbers(_as_array(numbers))
        rounding = 8 * torch.finfo(numbers.dtype).eps
        return sketch._with_numbers(_as_array(numbers, torch.float64).reshape(-1), rounding)

    def _with_numbers(self, numbers: np.ndarray[Any, Any], rounding: float = 0) -> "Sketch":
        if numbers.dtype.kind != "f":
            return self._with_bytes(numbers.tobytes())
        numbers = numbers.astype(np.float64, copy=False)
        if not (squares := float(np.vdot(numbers, numbers))) < 1e59:
            numbers = np.where(abs(numbers) < 1e30, numbers, 0)
            squares = float(np.vdot(numbers, numbers))
        slack = max(rounding, 1e-3) * math.sqrt(squares)
        total = float((numbers * _WEIGHTS[: len(numbers)]).sum())
        # The factor makes the order of the parts count.
        return Sketch(self.exact, total - 0.999 * self.total, math.hypot(self.slack, slack))

    def _with_bytes(self, content: bytes) -> "Sketch":
        return Sketch(zlib.crc32(content, self.exact), self.total, self.slack)


def file_name(text: str) -> str:
    """Return a path without its folder, which may differ from node to node."""
    return text.rpartition("/")[2]


def spread(length: int, most: int) -> np.ndarray[Any, Any]:
    """Return up to `most` indices below `length`, evenly spaced."""
    return np.arange(length) if length <= most else np.arange(most) * (length - 1) // (most - 1)


def _some_parts(value: Any) -> Sequence[Any]:
    if type(value) in (list, tuple) and len(value) <= _MOST_ITEMS:
        return [len(value), *value]
    if isinstance(value, np.ndarray):
        return list(value.flat[spread(value.size, _MOST_ITEMS)])
    if isinstance(value, list | tuple | deque | range):
        return [len(value), *(value[index] for index in spread(len(value), _MOST_ITEMS))]
    parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return [] if callable(value) else list(itertools.islice(parts.values(), _MOST_ITEMS))
