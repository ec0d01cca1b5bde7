"""Read the adapter checkpoints of version 0.2, in which our part is a pickle of our classes."""

import io
import pickle
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from snaplaunch.adapters.fit_files import State
from snaplaunch.ranks.loading.passes import Position
from snaplaunch.ranks.loading.state import Values, generator_value
from snaplaunch.ranks.seeding import (
    GENERATORS,
    GLOBALS,
    Generators,
    generators_restored,
    set_state,
    state_of,
)


def upgraded(shared: State, packed: torch.Tensor) -> State:
    """Bring the framework's state into today's form, and return one rank's part in that form."""
    if "trainer_state" in shared:  # an object of transformers
        shared["trainer_state"] = vars(shared["trainer_state"])
    reader = SimpleNamespace(__name__=__name__, Unpickler=_Reader)
    file = io.BytesIO(packed.numpy().tobytes())
    own: State = _plain(torch.load(file, _on_this_device, reader, weights_only=False))
    own["gradients"] = own["framework"].pop("gradients", {})
    if old := own.pop("position"):
        source = {
            "earlier": [],
            "position": vars(_position(old, "trainer_state" in shared)),
            "feed": {},
        }
        own["old_place"] = {"batches": old["batches"], "sources": [source]}
    return own


def _position(old: State, opens_late: bool) -> Position:
    """`opens_late` says that the loader is opened as the trainer takes its first batch."""
    ahead = bool(old["last_batches"])
    events: dict[Any, Any] = {"start": old["at_start"]}
    if not opens_late:
        events["batch", int(ahead)] = old["at_first_batch"]
    if before_last := old["batches"] - old["last_batches"]:
        events["batch", before_last + 1] = old["at_last_batches"]
    draws = {}
    for event, fields in ((event, fields) for event, fields in events.items() if fields):
        with generators_restored():
            Generators(**fields).restore()
            draws[event] = dict(enumerate(map(state_of, GLOBALS)))
    return Position(old["batches"] + ahead, _values(old["parts"]), _values(old["parts_now"]), draws)


def _values(parts: dict[tuple[str, str], Any] | None) -> Values:
    return {
        (*owner.replace(".base_dataloader", "").split(".")[1:], name): (
            generator_value(value) if isinstance(value, GENERATORS) else value
        )
        for (owner, name), value in (parts or {}).items()
    }


def restore(own: State, ours: State, model: nn.Module, roots: dict[str, Any]) -> None:
    """Restore the attributes of the modules and callbacks, and which parameters were frozen."""
    owners: dict[str, Any] = {f"model.{name}": module for name, module in model.named_modules()}
    owners["trainer"] = trainer = roots["trainer"]
    callbacks = getattr(trainer, "callbacks", None) or [
        callback
        for callback in trainer.callback_handler.callbacks
        if hasattr(callback, "state") or not type(callback).__module__.startswith("transformers.")
    ]
    owners |= {f"callback.{number}": callback for number, callback in enumerate(callbacks)}
    for (owner, name), value in own["attributes"].items():
        now = getattr(owners.get(owner), name, None)
        if isinstance(now, GENERATORS):
            set_state(now, state_of(value))
        elif owner in owners:
            setattr(owners[owner], name, value)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in ours["frozen"])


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
        return torch.Generator(value._device or "cpu").set_state(value._state)
    if isinstance(value, _Generator):
        return value._state
    return {key: _plain(item) for key, item in value.items()} if type(value) is dict else value


def _on_this_device(storage: Any, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") and torch.cuda.is_available() else storage
