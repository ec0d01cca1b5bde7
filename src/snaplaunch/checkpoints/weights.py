"""Files that hold a model's weights alone."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from snaplaunch.common.records import publishing
from snaplaunch.runs.failures import DivergedError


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


def fit(saved: Mapping[str, Any], model: nn.Module) -> Mapping[str, Any]:
    """Another program's weights under the model's own names. What is really missing stays so.

    DDP and `torch.compile` add to the names, and safetensors stores tied weights under only one.
    """
    wanted = model.state_dict(keep_vars=True)
    if saved.keys() == wanted.keys():
        return saved
    own_names = {_uncompiled(name): name for name in wanted}
    readings = [{_uncompiled(name): value for name, value in saved.items()}]
    while readings[-1] and all(name.startswith("module.") for name in readings[-1]):
        readings.append({key.removeprefix("module."): value for key, value in readings[-1].items()})
    best = max(readings, key=lambda reading: len(reading.keys() & own_names.keys()))
    fitted = {own_names.get(name, name): value for name, value in best.items()}

    memory = {
        name: _memory(each) for name, each in wanted.items() if isinstance(each, torch.Tensor)
    }
    found = {memory[name]: value for name, value in fitted.items() if name in memory}
    tied = {name: found[where] for name, where in memory.items() if where in found}
    fitted = OrderedDict(tied | fitted)
    vars(fitted).update(getattr(saved, "__dict__", {}))  # the layers' versions
    return fitted


def _uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _memory(tensor: torch.Tensor) -> object:
    """Equal for two tensors that are tied."""
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
