"""Describe a run's models as it begins to train, for an export that has no code to build them."""

import copy
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from snaplaunch.common.records import read_if_whole, write_record
from snaplaunch.runs.output import Output


@dataclass(frozen=True)
class Model:
    """Its weights are named as in a checkpoint, without its own name and its wrappers'."""

    weights: dict[str, str]  # each with the first name of the same tensor
    published: dict[str, str] = field(default_factory=dict)  # the names for `from_pretrained`
    is_adapter: bool = False  # PEFT's
    folder: str = ""  # beside the description, with the files that go with the weights


@dataclass(frozen=True)
class Description:
    models: dict[str, Model] = field(default_factory=dict)


def unwrapped(name: str) -> str:
    """Drop the parts that DDP, `torch.compile` and Fabric add to a name."""
    return re.sub(
        r"(^|(?<=\.))(module|_orig_mod|_forward_module)\.|\.(module|_orig_mod)$", "", name
    )


def described(output: Output) -> dict[str, Model]:
    return (read_if_whole(output.models / "models.json", Description) or Description()).models


def describe(models: Mapping[str, nn.Module], output: Output, tokenizer: Any = None) -> None:
    """Add these models to the description. Training does not depend on that, so nothing fails."""
    with suppress(Exception):
        known = described(output)
        output.models.mkdir(parents=True, exist_ok=True)
        for name, model in models.items():
            known[name] = Model(_weights_of(model))
            with suppress(Exception):
                folder = str(list(known).index(name))
                known[name] = _published(model, known[name], output, folder, tokenizer)
        write_record(output.models / "models.json", Description(known))


def _weights_of(model: nn.Module) -> dict[str, str]:
    tensors = [
        (unwrapped(f"{path}.{name}".lstrip(".")), tensor)
        for path, layer in model.named_modules(remove_duplicate=False)
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items())
        if tensor is not None and name not in layer._non_persistent_buffers_set
    ]
    firsts = {id(tensor): name for name, tensor in reversed(tensors)}
    return {name: firsts[id(tensor)] for name, tensor in tensors}


def _published(
    whole: nn.Module, plain: Model, output: Output, folder: str, tokenizer: Any
) -> Model:
    """Add the model inside that trains, and that `from_pretrained` loads."""
    found = {
        path: layer
        for path, layer in whole.named_modules()
        if hasattr(type(layer), "save_pretrained")
        and any(p.requires_grad for p in layer.parameters())
    }
    (path,) = (
        p for p in found if not any(p != q and (not q or p.startswith(f"{q}.")) for q in found)
    )
    model: Any = found[path]
    names = list(_weights_of(model))
    keys, is_adapter = {name: name for name in names}, hasattr(type(model), "get_base_model")
    if is_adapter:  # PEFT chooses and renames the tensors, here on their numbers
        numbers = {name: torch.tensor(number) for number, name in enumerate(names)}
        adapter = model.active_adapter
        chosen = sys.modules["peft"].get_peft_model_state_dict(
            model, numbers, adapter, False, False
        )
        keys = {name: name for name, weight in model.named_parameters() if weight.requires_grad}
        keys |= {names[int(number)]: name for name, number in chosen.items()}
        model.peft_config[adapter].save_pretrained(str(output.models / folder))
    else:
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.save_pretrained(str(output.models / folder))
    generation = None if is_adapter else getattr(model, "generation_config", None)
    for other in (part for part in (generation, tokenizer) if part is not None):
        with suppress(Exception):
            other.save_pretrained(str(output.models / folder))
    published = {unwrapped(f"{path}.{name}".lstrip(".")): key for name, key in keys.items()}
    return Model(plain.weights, published, is_adapter, folder)
