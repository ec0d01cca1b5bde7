"""Match the names in another program's weights to a model's own."""

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from snaplaunch.checkpoints.shards import is_sharded
from snaplaunch.common.errors import Warn
from snaplaunch.common.wording import some
from snaplaunch.runs.failures import SetupError

_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}  # as in BERT's published files


def fit(saved: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Rename the weights to the model's own names. Missing and unexpected ones stay so.

    DDP and `torch.compile` add to the names, and safetensors stores tied weights under only one.
    """
    wanted = model.state_dict(keep_vars=True)
    own_names = {_uncompiled(name): name for name in wanted}
    readings = [{_uncompiled(name): value for name, value in saved.items()}]
    while readings[-1] and all(name.startswith("module.") for name in readings[-1]):
        readings.append({key.removeprefix("module."): value for key, value in readings[-1].items()})
    if base := _base_of(model):
        newer = {_newer(name, own_names, base): value for name, value in readings[-1].items()}
        readings.append(newer)
    best = max(readings, key=lambda reading: len(reading.keys() & own_names.keys()))
    fitted = {own_names.get(name, name): value for name, value in best.items()}
    if saved.keys() == wanted.keys():
        fitted = dict(saved)

    memory = {
        name: _memory(tensor) for name, tensor in wanted.items() if isinstance(tensor, torch.Tensor)
    }
    _check_ties(fitted, memory)
    found = {memory[name]: value for name, value in fitted.items() if name in memory}
    tied = {name: found[where] for name, where in memory.items() if where in found}
    fitted = OrderedDict(tied | fitted)
    vars(fitted).update(getattr(saved, "__dict__", {}))  # the layers' versions
    return fitted


def _check_ties(fitted: Mapping[str, Any], memory: Mapping[str, object]) -> None:
    """Refuse different values for tied weights, since the later one would silently win."""
    firsts: dict[object, str] = {}
    for name in (key for key in memory if isinstance(fitted.get(key), torch.Tensor)):
        first = firsts.setdefault(memory[name], name)
        if first != name and not torch.equal(fitted[first], fitted[name]):
            raise SetupError(
                f"The model ties {name} to {first}, but in the given weights they differ. "
                "Build it without that tie."
            )


def for_another_task(fitted: dict[str, Any], model: nn.Module, warn: Warn) -> bool:
    """Whether a model of transformers may take weights that were published with another head.

    If so, remove from `fitted` the weights that the model has no place for.
    """
    if not (base := _base_of(model)):
        return False
    wanted = model.state_dict()
    has_head = isinstance(getattr(model, base, None), nn.Module)
    for name in (
        key for key in wanted if has_head and key in fitted and not key.startswith(f"{base}.")
    ):
        if getattr(fitted[name], "shape", None) != getattr(wanted[name], "shape", None):
            del fitted[name]  # as for another number of classes
    missing = [name for name in wanted if name not in fitted]
    in_base = [name for name in missing if not has_head or name.startswith(f"{base}.")]
    if needed := [name for name in in_base if "pooler." not in name]:
        raise SetupError(
            f"The given weights lack {some(needed)}. If they are of this model and transformers "
            "renames them as it loads, build the model with from_pretrained instead."
        )
    if missing:
        warn(f"the given weights lack {some(missing)}, which start afresh.")
    if unused := [name for name in fitted if name not in wanted]:
        warn(f"the model has no place for {some(unused)} of the given weights.")
    for name in unused:
        del fitted[name]
    return True


def _base_of(model: nn.Module) -> str:
    """Return the attribute in which a model of transformers keeps all but its head, or ""."""
    return getattr(type(model), "base_model_prefix", "")  # a wrapper would pass on its inner one


def _newer(name: str, own_names: Iterable[str], base: str) -> str:
    renamed = re.sub(r"(?<=\.)(gamma|beta)$", lambda old: _OLD_ENDINGS[old[0]], name)
    forms = (
        form
        for stem in (name, renamed)
        for form in (stem, f"{base}.{stem}", stem.removeprefix(f"{base}."))
    )
    return next((form for form in forms if form in own_names), name)


def _uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _memory(tensor: torch.Tensor) -> object:
    """Return a key that is equal for two tensors that are tied."""
    is_plain = not (is_sharded(tensor) or nn.parameter.is_lazy(tensor))
    if not is_plain or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
