"""Find the state of a session's script that changes in training, and that nobody has registered."""

import inspect
import itertools
import traceback
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from snaplaunch.ranks.capture import objects
from snaplaunch.ranks.capture.baseline import VALUES, Node, Part, Views
from snaplaunch.ranks.capture.changes import Capture, module_roots
from snaplaunch.ranks.capture.entries import Entry, is_clock
from snaplaunch.ranks.capture.objects import Kind
from snaplaunch.ranks.seeding import GENERATORS
from snaplaunch.ranks.torch_private import LOADER_ITERATOR

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"_modules"}
_STATEFUL = (Optimizer, LRScheduler, torch.amp.GradScaler)
_SURELY_STATE = (nn.Module, *_STATEFUL, *GENERATORS)


class Unregistered:
    """Watches the variables that the script had when its loop began, and the project's globals."""

    def __init__(
        self, registered: Mapping[str, Any], data: Mapping[str, Any], *, only_objects: bool
    ) -> None:
        """With `only_objects`, no variable is held that might be a batch."""
        self._frames = list(_scripts_frames())
        self._keeps = (lambda value: isinstance(value, _SURELY_STATE)) if only_objects else None
        self._first = self._variables()
        self._scope = dict(self._first)
        own = {id(frame.f_globals) for frame in self._frames}
        modules = module_roots().items()
        others = {name: module for name, module in modules if id(vars(module)) not in own}
        roots = {**registered, "": self._scope, **data, **others}
        self.capture = Capture(roots, list(_saved_parts(registered)), with_globals=False)

    def _variables(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for frame in reversed(self._frames):
            is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
            for scope in (frame.f_globals, local := frame.f_locals):
                found |= {name: value for name, value in scope.items() if name[:2] != "__"}
            if self._keeps and is_function and type(local) is dict:
                local.clear()  # before Python 3.13 the frame keeps this copy
        return {
            name: value for name, value in found.items() if not self._keeps or self._keeps(value)
        }

    def changes(self, with_loaders: Collection[Any]) -> dict[str, tuple[bool, list[Entry]]]:
        """Return, by name, what has changed, and whether it surely decides the training."""
        schedulers = self.capture.baseline.nodes_of(LRScheduler)
        # A scheduler may not take its first step for a whole epoch.
        idle = (_with_class(node) for node in schedulers if node.kind != Kind.HANDLE)
        found: dict[str, tuple[bool, list[Entry]]] = {name: (True, []) for name in idle}
        saved = set(map(id, with_loaders))
        with self._looking():
            for part, entry in self.capture.entries(whole=True).items():
                value = self.capture.baseline.value_of(part)
                if entry.has_state and id(part.node.value) not in saved and not is_clock(value):
                    name, is_sure = _owner(part, value)
                    was_sure, entries = found.get(name, (False, []))
                    found[name] = was_sure or is_sure, [*entries, entry]
        return found

    def differs(self, entries: list[Entry]) -> bool:
        with self._looking():
            parts = filter(None, (entry.part_in(self.capture.baseline) for entry in entries))
            kinds = (objects.kind_of(self.capture.baseline.value_of(part)) for part in parts)
            return Kind.OPAQUE in kinds or bool(self.capture.differing(entries, whole=True))

    @contextmanager
    def _looking(self) -> Iterator[None]:
        now = self._variables()
        self._scope.update({name: now[name] for name in self._first.keys() & now.keys()})
        try:
            yield
        finally:
            self._scope.update(self._first)


def _scripts_frames() -> Iterator[FrameType]:
    """Yield the frame that has called the session, and those of the project above it."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    theirs = (
        frame
        for frame in frames
        if not frame.f_globals.get("__name__", "").startswith("snaplaunch.")
    )
    own = {id(vars(module)) for module in objects.project_modules().values()}
    for place, frame in enumerate(theirs):
        if id(frame.f_globals) in own or (not place and frame.f_globals.get("__name__") != "runpy"):
            yield frame


def _saved_parts(registered: Mapping[str, Any]) -> Views:
    """Yield what the registered objects hold. A model's other attributes are watched."""
    for thing in registered.values():
        if isinstance(thing, nn.Module):
            yield from _saved_parts_of_model(thing)
        elif isinstance(thing, Optimizer):
            yield from ((part, None) for part in (thing, thing.state, *thing.param_groups))
        else:
            held = objects.reachable(
                {"": thing}, lambda part: not isinstance(part, Optimizer | DataLoader)
            )
            yield from (
                (part, None) for _, part in held if part is thing or not isinstance(part, Optimizer)
            )


def _saved_parts_of_model(model: nn.Module) -> Views:
    yield from ((tensor, None) for tensor in itertools.chain(model.parameters(), model.buffers()))
    for layer in model.modules():
        cls = type(layer)
        hooks = ("state_dict", "get_extra_state", "_save_to_state_dict")
        has_own_way = any(getattr(cls, name) is not getattr(nn.Module, name) for name in hooks)
        yield layer, None if has_own_way else lambda name: name not in _OF_EVERY_MODULE


def _with_class(node: Node) -> str:
    return f"{node.name} ({type(node.value).__name__})"


def _owner(part: Part, value: Any) -> tuple[str, bool]:
    """Return the name of the object that a change belongs to, and whether that is surely state."""
    line = part.node.line()
    if stateful := next((node for node in line if isinstance(node.value, _STATEFUL)), None):
        return _with_class(stateful), True
    if part.facet == VALUES and isinstance(value, nn.Parameter):
        model = next((node for node in line if isinstance(node.value, nn.Module)), part.node)
        return _with_class(model), True
    is_in_a_list = isinstance(value, itertools.cycle | LOADER_ITERATOR) or hasattr(
        type(value), "__length_hint__"
    )
    if is_in_a_list or (part.facet == VALUES and isinstance(value, GENERATORS)):
        return f"{part.name} ({type(value).__name__})", True
    is_variable = part.node is line[0] or (part.facet == VALUES and len(line) == 2)
    return part.name if is_variable or line[0].step[1] else line[1].name, False
