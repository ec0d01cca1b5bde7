"""Compare what set-up has built with the first time: the data, and the tensors that are not saved.

No sample is loaded for this, since that could open files or draw numbers before their time.
"""

import os
import zlib
from collections.abc import Container, Iterator, Sized
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from snaplaunch.ranks.capture.baseline import VALUES, Baseline, Node, Path, name_of
from snaplaunch.ranks.capture.objects import attributes_of, items_of, reachable
from snaplaunch.ranks.capture.values import has_plain_values
from snaplaunch.ranks.digests import Sketch, file_name, spread
from snaplaunch.runs.checks import Finding, Result

_ROWS = 64  # that are read of a table
_FEW_NUMBERS = 16  # outside models and data, so few may as well be readings of a clock


class Print(NamedTuple):
    """The fingerprint of a data set or a tensor. Checkpoints hold these as plain tuples."""

    is_data: bool
    size: object
    digest: int | None  # of all a tensor's values, or of a data set's files in any order
    sketch: tuple[Any, ...] = tuple(Sketch())

    def against(self, other: "Print") -> Result:
        return Sketch(*self.sketch).against(Sketch(*other.sketch))


class SetUp:
    def __init__(self, baseline: Baseline, *, only_models_and_data: bool = False) -> None:
        self._baseline, self._only_models_and_data = baseline, only_models_and_data
        self._prints: dict[Node, Print] = {}

    def note(self, *data: Any) -> None:
        """Take the fingerprints of what is new in the baseline. `data` are more data sets in it."""
        nodes = self._baseline.nodes
        values = [node.value for node in nodes.values()]
        loaded = (vars(value).get("dataset") for value in values if type(value) is DataLoader)
        sets = {
            *map(id, (*data, *loaded)),
            *(id(v) for v in values if issubclass(type(v), Dataset)),
        }
        split = {id(value.dataset) for value in values if issubclass(type(value), Subset)}
        prints = {}
        for key, node in nodes.items():
            if node in self._prints:
                prints[node] = self._prints[node]
            elif _is_compared(node) and (not self._only_models_and_data or _is_vital(node, sets)):
                assert isinstance(node.stamp, tuple)
                sketch = Sketch().with_(node.value, on_gpu=True)
                prints[node] = Print(key in sets, node.stamp[0], node.stamp[1], tuple(sketch))
            elif key in sets:
                prints[node] = _print_of_data(node.value, is_split=key in split)
        self._prints, self._sets = prints, sets

    def save(self, dropped: Container[Node] = ()) -> list[tuple[Path, tuple[Any, ...]]]:
        """Return the fingerprints of what the checkpoint does not hold. Save the changes first.

        What training has `dropped` no longer matters.
        """
        return [
            (node.path, tuple(found))
            for node, found in self._prints.items()
            if (VALUES, None) not in node.kept and node not in dropped
        ]

    def compare(
        self, saved: list[tuple[Path, Any]]
    ) -> tuple[list[Finding], list[Finding], dict[str, int]]:
        """Return the differences in data sets and in other tensors, and how many were compared."""
        of_data: list[Finding] = []
        of_tensors: list[Finding] = []
        counts = {"data set": 0, "unsaved tensor": 0}
        for path, fields in saved:
            with suppress(LookupError):  # only one attempt has built it, so it is not what trains
                node = self._baseline.nodes[id(self._baseline.find(path))]
                now, before = self._prints[node], Print(*fields)
                counts["data set" if before.is_data else "unsaved tensor"] += 1
                is_of_data = any(id(holder.value) in self._sets for holder in node.line())
                pair = name_of(path), now, before
                found = self._of_tensor(node, *pair) if _is_compared(node) else _of_data(*pair)
                (of_data if is_of_data else of_tensors).extend(found)
        return of_data, of_tensors, counts

    def _of_tensor(self, node: Node, name: str, now: Print, before: Print) -> Iterator[Finding]:
        if (now.size, now.digest) == (before.size, before.digest):
            return
        is_rounded = "float" in str(now.size) and now.against(before) != Result.DIFFERS
        is_minor = np.prod(node.value.shape) <= _FEW_NUMBERS and not _is_vital(node, self._sets)
        if is_rounded or is_minor:
            yield Finding(Result.CLOSE, f"set-up has given {name} slightly other values")
        else:
            yield Finding(Result.DIFFERS, f"set-up has given {name} other values")


def _of_data(name: str, now: Print, before: Print) -> Iterator[Finding]:
    result, name = now.against(before), f"the data set {name}"
    if now.size != before.size:
        yield Finding(
            Result.DIFFERS, f"{name} has {now.size}, and had {str(before.size).split()[0]}"
        )
    elif result == Result.DIFFERS and now.digest is not None and now.digest == before.digest:
        yield Finding(Result.CLOSE, f"{name} lists its files in another order")
    elif result == Result.DIFFERS or now.digest != before.digest:
        yield Finding(Result.DIFFERS, f"{name} holds other samples")
    elif result == Result.CLOSE:
        yield Finding(result, f"{name} is rounded differently")


def _is_compared(node: Node) -> bool:
    """Whether this is a tensor or an array of which the baseline has a checksum."""
    if isinstance(node.value, torch.Tensor):
        return isinstance(node.stamp, tuple) and has_plain_values(node.value)
    is_array = isinstance(node.value, np.ndarray) and node.value.dtype.kind in "biufc"
    return is_array and isinstance(node.stamp, tuple)


def _is_vital(node: Node, sets: set[int]) -> bool:
    """Whether a tensor belongs to a model or a data set."""
    return any(isinstance(n.value, nn.Module) or id(n.value) in sets for n in node.line())


def _print_of_data(data: Any, *, is_split: bool) -> Print:
    """Describe a data set by its length, and by its lists and tables with a row for each sample."""
    if isinstance(data, IterableDataset) or not isinstance(data, Sized):
        return _print_of_stream(data)
    length = None
    with suppress(Exception):  # as from an abstract method
        length = len(data)
    candidates = [data, *attributes_of(data).values()]
    columns = [_rows(part, length) for part in candidates if _is_column(part, length)]
    whole = [part for part in candidates if type(part) in (list, tuple) and len(part) == length]
    # Under a split, another order of the files moves samples from one side to the other.
    files = None if is_split else next(filter(None, map(_files_digest, whole)), None)
    return Print(True, f"{length} samples", files, tuple(Sketch().with_(columns, on_gpu=True)))


def _print_of_stream(data: Any) -> Print:
    """Describe a stream by the names in its lists of files, wherever in it those are."""
    found = reachable({"": data}, lambda part: not isinstance(part, nn.Module), _ROWS)
    lists = (items for _, part in found if isinstance(items := items_of(part), list) and items)
    paths = (path for items in lists if _is_file(items[0]) for path in items)
    names = {file_name(str(path)) for path in paths if isinstance(path, str | PurePath)}
    return Print(True, f"{len(names):,} files", zlib.crc32(os.fsencode("/".join(sorted(names)))))


def _is_file(value: Any) -> bool:
    is_text = isinstance(value, str | PurePath) and len(str(value)) < 4096
    return is_text and ("://" in str(value)[:12] or os.path.isfile(value))


def _is_column(value: Any, length: int | None) -> bool:
    is_table = hasattr(type(value), "iloc") or hasattr(type(value), "with_format")
    is_array = isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
    is_sized = is_array or (is_table and isinstance(value, Sized))
    return (is_sized or isinstance(value, list | tuple | range)) and len(value) == length


def _rows(column: Any, length: int | None) -> Any:
    places = spread(length or 0, _ROWS).tolist()
    if hasattr(type(column), "iloc"):  # of pandas
        return column.iloc[places].to_numpy().tolist()
    if hasattr(type(column), "with_format"):  # of Hugging Face. No transform runs in this format
        return [column.with_format("arrow")[places].to_pydict()]
    return column


def _files_digest(samples: Any) -> int | None:
    """Checksum the names in a list of paths, or of tuples that start with one, in any order."""
    if samples and type(samples[0]) is tuple:
        samples = [sample[0] for sample in samples if type(sample) is tuple and sample]
    if not samples or not isinstance(samples[0], str | PurePath) or "/" not in str(samples[0]):
        return None
    return sum(zlib.crc32(file_name(str(path)).encode(errors="replace")) for path in samples)
