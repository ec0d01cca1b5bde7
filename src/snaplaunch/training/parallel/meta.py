"""Fill a model that was built on the meta device, so that no rank ever holds it whole."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from snaplaunch.checkpoints.shards import fill, local
from snaplaunch.common.errors import Warn
from snaplaunch.common.wording import some
from snaplaunch.ranks import seeding
from snaplaunch.ranks.torch_private import layer_initializer, own_initializers, writes_to
from snaplaunch.runs.failures import SetupError


@contextmanager
def matrices_on_meta() -> Iterator[None]:
    """Create parameters of two or more dimensions on the meta device.

    Vectors and buffers are small, and often get their values in `__init__`, so they stay real.
    """

    def moved(_: nn.Module, name: str, parameter: Any) -> Any:
        if type(parameter) is not nn.Parameter or parameter.is_meta or parameter.squeeze().ndim < 2:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(moved):
        yield


def is_empty(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in _tensors(model).values())


@dataclass(frozen=True)
class _Doubt:
    """A tensor that the model's initializers have not set as its `__init__` would have."""

    name: str
    tensor: torch.Tensor
    writes: int
    is_unset: bool

    def stands(self) -> bool:
        writes = writes_to(self.tensor) - self.writes
        return _is_blank(local(self.tensor), writes) if self.is_unset else not writes


class Filling:
    """Fills a meta model by initializing an empty copy of it, one block at a time.

    Create this before the model is sharded. Each block has a seed of its own, so the values are
    the same on any number of ranks.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        if any(hasattr(module, "peft_config") for module in model.modules()):
            raise SetupError(
                "PEFT sets its adapters as it adds them, which is lost on the meta device. "
                "Build this model with from_pretrained, and not on that device."
            )
        if attributes := _empty_attributes(model):
            raise SetupError(
                f"{some(attributes)} is on the meta device, and is no parameter or buffer that "
                "could be filled. Compute it again on the CPU before the model goes to `parallel`."
            )
        self._model = model
        self._twin, twins = copy.deepcopy((model, list(blocks)))
        self._parts = [*twins, self._twin]
        # For each tensor that is yet to be filled, how often `__init__` wrote to it.
        self._writes = {
            name: writes_to(tensor) for name, tensor in _tensors(model).items() if tensor.is_meta
        }
        self._doubts: list[_Doubt] = []

    def fill(self, seed: int, device: torch.device) -> None:
        for name, tensor in _tensors(self._model).items():
            if name in self._writes:
                _replace(tensor, torch.empty_like(tensor, device=device))
        self._model.to(device)  # FSDP then takes notice of the new tensors
        with torch.no_grad(), seeding.generators_restored(with_gpu=True):
            for number in range(len(self._parts)):
                seeding.seed_all(seeding.mix(seeding.FILLING, seed, number), device)
                self._fill_part(number, device)

    def _fill_part(self, number: int, device: torch.device) -> None:
        part, targets = self._parts[number], _tensors(self._model)
        own = {*map(id, _tensors(part).values())}
        blanks = {
            name: tensor
            for name, tensor in _tensors(self._twin).items()
            if name in self._writes and id(tensor) in own
        }
        for tensor in blanks.values():
            _replace(tensor, _blank(tensor, device))
        before = {name: writes_to(tensor) for name, tensor in blanks.items()}
        self._initialize(part, done={*self._parts[:number]})
        values = _tensors(self._twin, remove_duplicate=False)  # some may be new tensors
        for name, blank in blanks.items():
            value, target = values[name], fill(targets[name], values[name])
            writes, by_init = writes_to(blank) - before[name], self._writes.pop(name)
            is_unset = value is blank and _is_blank(blank, writes)
            if is_unset or (value is blank and 0 < writes < by_init):
                self._doubts.append(_Doubt(name, target, writes_to(target), is_unset))
            _replace(value, torch.empty_like(value, device="meta"))

    def _initialize(self, part: nn.Module, done: set[nn.Module]) -> None:
        """Initialize a part, and then its ancestors, whose initializers may overwrite it."""
        way = next(chain for chain in _chains([self._twin], set()) if chain[-1] is part)
        chains = [*_chains(way, done), *(way[:depth] for depth in range(len(way) - 1, 0, -1))]
        for *_, module in chains:
            for initialize in own_initializers(module):
                initialize()
        for chain in chains:
            if initialize_layer := next(filter(None, map(layer_initializer, chain[::-1])), None):
                initialize_layer(chain[-1])

    def check(self, warn: Warn) -> None:
        """Refuse unset tensors. Call this just before the first step, once weights are loaded."""
        doubts = [doubt for doubt in self._doubts if doubt.stands()]
        if unset := [doubt.name for doubt in doubts if doubt.is_unset]:
            raise SetupError(
                f"The model was built on the meta device, and nothing has set {some(unset)}. "
                "Give its module a reset_parameters method that does, or start from saved weights."
            )
        if doubts:
            warn(
                f"the model was built on the meta device, so what its __init__ did to "
                f"{some([doubt.name for doubt in doubts])} is lost. Do that in reset_parameters."
            )


def _empty_attributes(model: nn.Module) -> list[str]:
    """Name the meta tensors that are neither parameters nor buffers, and so cannot be filled."""
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor) and value.is_meta
    ]


def _chains(chain: list[nn.Module], done: set[nn.Module]) -> Iterator[list[nn.Module]]:
    """Yield the path to the last module of `chain` and to each below it, children first."""
    for child in chain[-1].children():
        if child not in done:
            yield from _chains([*chain, child], done)
    yield chain


def _tensors(module: nn.Module, remove_duplicate: bool = True) -> dict[str, torch.Tensor]:
    return {
        **dict(module.named_parameters(remove_duplicate=remove_duplicate)),
        **dict(module.named_buffers(remove_duplicate=remove_duplicate)),
    }


def _blank(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 0, device=device)


def _is_blank(tensor: torch.Tensor, writes: int) -> bool:
    """Whether a tensor is still unset. Integers have no NaN, so their writes are counted."""
    return (
        bool(tensor.isnan().any()) if tensor.is_floating_point() else not (writes or tensor.any())
    )


def _replace(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Swap new values into a tensor. Unlike `to_empty`, this keeps tied weights tied."""
    if isinstance(tensor, nn.Parameter):
        values = nn.Parameter(values, tensor.requires_grad)
    vars(values).update(vars(tensor))
    torch.utils.swap_tensors(tensor, values)
