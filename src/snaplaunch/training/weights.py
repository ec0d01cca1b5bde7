"""Files that hold a model's weights alone."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from snaplaunch.runs.failures import DivergedError
from snaplaunch.runs.storage import publishing


def write(model: nn.Module, path: Path, check_claim: Callable[[], None]) -> None:
    """Equal weights give equal bytes. Tied weights are stored under each of their names."""
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise DivergedError(f"the weights for {path.name} are not finite")
    tensors = {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in model.state_dict().items()
        if isinstance(value, torch.Tensor)
    }
    with publishing(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors))
        check_claim()


def read(path: Path) -> dict[str, Any]:
    """From safetensors, or from a torch file with a state dict at its top or under a usual key."""
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    content = torch.load(path, map_location="cpu", weights_only=True)
    for key in ("shared", "model", "state_dict"):
        if isinstance(content.get(key), dict):
            content = content[key]
    return dict(content)
