"""Read the adapter checkpoints of version 0.2, in which our part is a pickle of our classes."""

import io
import pickle
from types import SimpleNamespace
from typing import Any

import torch

from snaplaunch.ranks.attributes import generator_state

State = dict[str, Any]


def upgrade_shared(state: State) -> None:
    if "trainer_state" in state:  # an object of transformers
        state["trainer_state"] = vars(state["trainer_state"])


def own_part(packed: torch.Tensor) -> State:
    """Unpack one rank's part into today's form."""
    reader = SimpleNamespace(__name__=__name__, Unpickler=_Reader)
    file = io.BytesIO(packed.numpy().tobytes())
    own: State = torch.load(file, _on_this_device, reader, weights_only=False)
    return {key: _plain(value) for key, value in own.items()}


class _Fields:
    """Receives the fields of a pickled `Position` or `Generators`."""


class _Generator:
    _is_torch: bool
    _state: Any  # the state of a generator of torch, or else the generator itself
    _device: torch.device | None


_CLASSES = {
    "snaplaunch.adapters.loaders.Position": _Fields,
    "snaplaunch.training.seeding.Generators": _Fields,
    "snaplaunch.adapters.attributes._GeneratorState": _Generator,
}


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _CLASSES.get(f"{module}.{name}") or super().find_class(module, name)


def _plain(value: Any) -> Any:
    if isinstance(value, _Fields):
        return _plain(vars(value))
    if isinstance(value, _Generator) and value._is_torch:
        return generator_state(torch.Generator()) | {
            "state": value._state,
            "device": str(value._device),
        }
    if isinstance(value, _Generator):
        return generator_state(value._state)
    return {key: _plain(item) for key, item in value.items()} if type(value) is dict else value


def _on_this_device(storage: Any, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage
