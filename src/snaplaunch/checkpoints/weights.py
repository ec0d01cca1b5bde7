"""Write, read and load files that hold only a model's weights."""

import json
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from snaplaunch.checkpoints import renaming
from snaplaunch.checkpoints.encoding import Factories
from snaplaunch.checkpoints.restoring import restored
from snaplaunch.checkpoints.shards import mesh_of, whole
from snaplaunch.checkpoints.store import is_finite
from snaplaunch.checkpoints.weight_files import INDEX, published_in
from snaplaunch.common.errors import Warn
from snaplaunch.common.records import publishing
from snaplaunch.runs.failures import DivergedError, SetupError


def write(model: nn.Module, path: Path, check: Callable[[Path], None], is_first: bool) -> None:
    """Write a safetensors file, with tied weights under each name. Equal weights give equal bytes.

    Rank 0 writes one tensor at a time. If the model is sharded, all ranks call this to send it.
    `check` is called with the complete file, just before that is renamed to `path`.
    """
    tensors = {
        name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)
    }
    parameters = {name for name, _ in model.named_parameters()}
    header = _header(tensors)

    def contents() -> Iterator[torch.Tensor]:
        for name in header:
            numbers = whole(tensors[name])
            if name in parameters and not is_finite(numbers):
                raise DivergedError(f"the weights for {path.name} are not finite")
            yield numbers

    if not is_first:
        deque(contents(), maxlen=0)
        return
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with publishing(path) as partial:
        with partial.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for numbers in filter(torch.Tensor.numel, contents()):
                flat = torch.empty(numbers.numel(), dtype=numbers.dtype, device="cpu")
                flat.view(numbers.shape).copy_(numbers)
                file.write(flat.view(torch.uint8).numpy().data)
        check(partial)


def _header(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Build the header. safetensors picks the order and type names, from one-element samples."""
    samples = {
        name: torch.zeros(1, dtype=tensor.dtype, device="cpu") for name, tensor in tensors.items()
    }
    saved = safetensors.torch.save(samples)
    header: dict[str, Any] = json.loads(saved[8 : 8 + int.from_bytes(saved[:8], "little")])
    end = 0
    for name, entry in header.items():
        start, end = end, end + tensors[name].numel() * tensors[name].element_size()
        entry |= {"shape": list(tensors[name].shape), "data_offsets": [start, end]}
    return header


def read(path: Path) -> dict[str, Any]:
    """Read weights from a safetensors file, a model folder or a torch file.

    A torch file has its state dict at the top or under a usual key. The files are mapped, so only
    what is used is read.
    """
    if path.is_dir():
        parts = [file for file in published_in(path) if not file.name.endswith(INDEX)]
        if not parts:
            raise SetupError(f"{path} has no model.safetensors, nor any other file of weights.")
        return {name: value for part in parts for name, value in read(part).items()}
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    for key in ("shared", "model", "state_dict"):
        if isinstance(content.get(key), dict):
            content = content[key]
    return dict(content)


def take(
    model: nn.Module,
    stored: Mapping[str, Any],
    factories: Factories,
    warn: Warn,
) -> None:
    """Load weights that another run or program has saved. Each rank reads only its own shards."""
    fitted = renaming.fit(stored, model)
    is_partial = renaming.for_another_task(fitted, model, warn)
    now = model.state_dict()
    state = restored(fitted, model, now, factories, mesh_of(now.values()))
    if is_partial:
        model.load_state_dict(state, strict=False)
    else:
        model.load_state_dict(state)
