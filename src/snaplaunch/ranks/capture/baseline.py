"""A shallow copy of each object that set-up has built, and what differs from it now.

An object is named by its path from a root. A path leads through the copies and not through the
objects as they are now, so it finds the same object in every attempt, whatever has moved since.
"""

import itertools
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from types import MethodWrapperType
from typing import Any, NamedTuple

import numpy as np
import torch

from snaplaunch.checkpoints.shards import is_sharded
from snaplaunch.checkpoints.team import Team
from snaplaunch.ranks.capture.objects import (
    BULK,
    GONE,
    Kind,
    attributes_of,
    items_of,
    kind_of,
)
from snaplaunch.ranks.capture.values import form_of, memory_of, pickle_stamp, stamp_of

ATTRIBUTE, ITEM, ITEMS, VALUES = "attribute", "item", "items", "values"  # the facets of an object
MODULE = "import "  # and its name: the root that holds a module's globals
Step = tuple[str, Any, int]  # a facet, a key, and the key's position
Path = tuple[Step, ...]
Views = Iterable[tuple[object, Callable[[str], bool] | None]]
"""Objects, each with a test of the names of the attributes that count. With None, nothing does."""

_UNSPOKEN = ("", "_modules", "_parameters", "_buffers")  # their items read as attributes
_CHUNK = 1000  # items of a large container that share a checksum
_FIXED = (tuple, MethodWrapperType, partial)  # whose parts cannot be set
_DICTS = (dict, OrderedDict)
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


@dataclass(eq=False, slots=True)
class Node:
    """An object as it was at the end of set-up."""

    value: Any
    kind: Kind
    parent: "Node | None"
    step: Step
    attributes: dict[str, Any] = field(default_factory=dict)
    items: dict[Any, Any] | list[Any] | None = None
    stamp: object = None
    memory: object = None  # of a tensor
    chunks: list[int] | None = None  # the checksums of a large container's mutable items
    holders: list["Part"] = field(default_factory=list)  # of an opaque or a fixed object
    kept: set[tuple[str, Any]] = field(default_factory=set)  # parts that count as changed for good
    _path: Path = ()

    def line(self) -> list["Node"]:
        """Return the nodes from the root to this one."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes[::-1]

    @property
    def path(self) -> Path:
        self._path = self._path or tuple(node.step for node in self.line())
        return self._path

    @property
    def name(self) -> str:
        return name_of(self.path)


class Part(NamedTuple):
    """One attribute or item of an object, or all of its items or values."""

    node: Node
    facet: str
    key: Any = None

    @property
    def name(self) -> str:
        return name_of((*self.node.path, (self.facet, self.key, 0)))


def name_of(path: Path) -> str:
    """Spell a path as the user would: `model.layers[0].count`."""
    name = ""
    for (facet, key, position), before in zip(
        path, [None, *(step[1] for step in path)], strict=False
    ):
        if facet == ATTRIBUTE or before in _UNSPOKEN:
            name += "" if key is None or key in _UNSPOKEN else f".{key}"
        elif facet == ITEM:
            name += f"[{position if key is None else key!r}]"
    return name.removeprefix(".").removeprefix(MODULE).removeprefix("__main__.")


def is_private_text(value: Any) -> bool:
    """Whether a value may be a path or a secret, of which each attempt has its own."""
    return isinstance(value, PurePath) or (type(value) is str and (len(value) > 15 or "/" in value))


class Baseline:
    def __init__(
        self,
        views: Views = (),
        weights: Iterable[torch.Tensor] = (),
        wrappers: Mapping[str, Container[str]] = {},
    ) -> None:
        """`weights` are tensors that are saved in any case, so their values are not watched.

        `wrappers` names classes of handles, each with the attributes in which they hold state.
        """
        self._wrappers = wrappers
        self._viewed = [*views, (sys.modules, None), (sys.path, None)]  # this keeps their ids valid
        self._views = {id(value): view for value, view in self._viewed}
        self._weights = {id(tensor): tensor for tensor in weights}
        self.roots: dict[str, Any] = {}
        self.nodes: dict[int, Node] = {}  # by the object's id

    def add(self, roots: Mapping[str, Any]) -> None:
        """Copy all that the roots hold and that is not known yet, the nearest first."""
        self.roots |= roots
        waiting: deque[Node] = deque()
        for name, root in roots.items():
            waiting += self._meet(root, None, (ATTRIBUTE, name, 0))
        met = []
        while waiting:
            met.append(node := waiting.popleft())
            for step, part in self._copy(node):
                waiting += self._meet(part, node, step)
        for node in met:  # a stamp depends on which objects are known
            if node.kind in (Kind.VALUES, Kind.OPAQUE):
                node.stamp, node.memory = self._stamp(node), memory_of(node.value)
            elif node.items and len(node.items) > BULK and not _is_frozen(_flat(node.items)):
                node.chunks = self._chunks(node)

    def remove(self, name: str) -> None:
        """Forget a root, and all that was first reached through it."""
        self.roots.pop(name, None)
        gone: set[Node | None] = set()
        for node in self.nodes.values():
            if node.parent in gone or (node.parent is None and node.step[1] == name):
                gone.add(node)
        self.nodes = {key: node for key, node in self.nodes.items() if node not in gone}

    def _meet(self, value: Any, parent: Node | None, step: Step) -> list[Node]:
        node = self.nodes.get(id(value))
        is_new = node is None
        if node is None:
            kind = kind_of(value)
            for cls in type(value).__mro__ if kind == Kind.HANDLE else ():
                if cls.__name__ in self._wrappers:
                    self._views[id(value)] = self._wrappers[cls.__name__].__contains__
            if id(value) in self._views:
                kind = Kind.HOLDER if self._views[id(value)] else Kind.HANDLE
            is_constant = kind == Kind.ATOM or (type(value) is tuple and _is_public(value))
            if is_constant and not is_private_text(value):
                return []
            node = self.nodes[id(value)] = Node(value, kind, parent, step)
        if parent and (node.kind == Kind.OPAQUE or type(value) in _FIXED):
            is_keyed = step[0] == ATTRIBUTE or type(step[1]) is str
            node.holders.append(Part(parent, *step[:2]) if is_keyed else Part(parent, ITEMS))
        return [node] if is_new and node.kind not in (Kind.ATOM, Kind.HANDLE) else []

    def _copy(self, node: Node) -> Iterator[tuple[Step, Any]]:
        if node.kind == Kind.OPAQUE:
            return
        node.attributes = self.attributes(node)
        if (items := items_of(node.value)) is not None:
            node.items = items.copy()
        is_followed = len(items or ()) <= BULK and not isinstance(node.value, set | frozenset)
        yield from steps_into(node.attributes, items if is_followed else None)

    def attributes(self, node: Node) -> dict[str, Any]:
        """Return those of an object's present attributes that count."""
        found = attributes_of(node.value)
        if view := self._views.get(id(node.value)):
            return {name: value for name, value in found.items() if view(name)}
        return found

    def _stamp(self, node: Node) -> object:
        is_weight = id(node.value) in self._weights
        return form_of(node.value) if is_weight else stamp_of(node.value, self.nodes)

    def _chunks(self, node: Node) -> list[int]:
        items = _flat(node.items)
        starts = range(0, len(items), _CHUNK)
        return [pickle_stamp(items[start : start + _CHUNK], self.nodes) for start in starts]

    def nodes_of(self, cls: type) -> list[Node]:
        """Return the nodes of a class's instances. It goes by `type`, which no proxy can fool."""
        return [node for node in self.nodes.values() if issubclass(type(node.value), cls)]

    def instances_of(self, cls: type) -> list[Any]:
        return [node.value for node in self.nodes_of(cls)]

    def find(self, path: Path) -> Any:
        """Return the object that this path led to at set-up, or raise LookupError."""
        value = self.roots[path[0][1]]
        for step in path[1:]:
            node = self.nodes[id(value)]
            value = follow(step, node.attributes, node.items)
        return value

    def changes(self, *, unread: Iterable[int] = (), values: bool = True) -> list[Part]:
        """Return the parts that differ from set-up. The tensors of the ids `unread` all count."""
        parts, unread = [], set(unread)
        for node in [node for node in self.nodes.values() if node.kind == Kind.OPAQUE]:
            if self._stamp(node) != node.stamp and kind_of(node.value) == Kind.OPAQUE:
                self._replace(node)
        for node in self.nodes.values():
            if type(node.value) in _DICTS and not (node.value or node.items or node.kept):
                continue  # most objects of a model are its layers' empty tables of hooks
            if node.kind == Kind.VALUES and values and self._is_rewritten(node, unread):
                parts.append(Part(node, VALUES))
            if node.kind in (Kind.VALUES, Kind.HOLDER):
                parts += self._changed_parts(node)
        return parts

    def plain_parts(self) -> Iterator[tuple[Part, Any]]:
        """Yield the attributes and named items that set-up gave a text, a path or an integer."""
        for node in self.nodes.values():
            items = node.items if type(node.items) is dict and len(node.items) <= BULK else {}
            for facet, values in ((ATTRIBUTE, node.attributes), (ITEM, items)):
                for key, value in values.items():
                    if type(key) is str and (
                        type(value) in (str, int) or isinstance(value, PurePath)
                    ):
                        yield Part(node, facet, key), value

    def keep(self, part: Part) -> None:
        """Have one of the `plain_parts` saved by its value from now on, though it is unchanged."""
        part.node.kept.add(part[1:])
        if isinstance(value := self.value_of(part), str | PurePath):
            self.nodes.pop(id(value), None)

    def cut_off(self, changed: Iterable[Part], still_held: Container[Node]) -> set[Node]:
        """Return the nodes whose paths a change has broken, and that no new value holds."""
        broken, found = {part for part in changed if part.facet != VALUES}, set[Node]()
        holders = {part.node for part in broken}
        for node in self.nodes.values() if broken else ():
            if (parent := node.parent) and (parent in found or parent in holders):
                is_cut = Part(parent, *node.step[:2]) in broken or (
                    node.step[0] == ITEM and Part(parent, ITEMS) in broken
                )
                if (is_cut or parent in found) and node not in still_held:
                    found.add(node)
        return found

    def agree_on_shards(self, team: Team) -> None:
        """Count a sharded tensor as changed on all ranks if it has on one, as all must save it."""
        sharded = [n for n in self.nodes.values() if n.kind == Kind.VALUES and is_sharded(n.value)]
        own = [node.name for node in sharded if self._is_rewritten(node, set())]
        changed = set().union(*team.gather(own))
        for node in sharded:
            if node.name in changed:
                node.kept.add((VALUES, None))

    def _replace(self, node: Node) -> None:
        """Count an object as a new value from here on, and so any fixed one that holds it."""
        self.nodes.pop(id(node.value), None)
        for holder in node.holders:
            if type(holder.node.value) in _FIXED:
                self._replace(holder.node)
            else:
                holder.node.kept.add(holder[1:])

    def _is_rewritten(self, node: Node, unread: set[int]) -> bool:
        key = VALUES, None
        if key not in node.kept and (id(node.value) in unread or self._stamp(node) != node.stamp):
            node.kept.add(key)
        return key in node.kept

    def _changed_parts(self, node: Node) -> list[Part]:
        changed: dict[tuple[str, Any], None] = {}
        if node.attributes:
            keys = _changed_keys(node.attributes, self.attributes(node))
            changed = {(ATTRIBUTE, key): None for key in keys}
        if node.items is not None and not isinstance(node.value, tuple | frozenset):
            changed |= self._changed_items(node)
        changed |= {part: None for part in node.kept if part[0] != VALUES}
        if (ITEMS, None) in changed:
            changed = {part: None for part in changed if part[0] != ITEM}
        return [Part(node, *part) for part in changed]

    def _changed_items(self, node: Node) -> dict[tuple[str, Any], None]:
        before, now = node.items, items_of(node.value)
        assert before is not None
        assert now is not None
        if _are_identical(before, now) and (not node.chunks or node.chunks == self._chunks(node)):
            return {}
        if isinstance(before, dict) and isinstance(now, dict) and len(before) + len(now) <= BULK:
            keys = _changed_keys(before, now)
            # A number may be an id, or that of a hook, and stand for another one next time.
            numbers = (key for key in keys if type(key) is not str)
            are_names = all(_label(key) is not None for key in keys) and not any(
                key in before or key in self.nodes for key in numbers
            )
            if are_names and list(now) == [key for key in before | now if key in now]:
                return {(ITEM, key): None for key in keys}
        return {(ITEMS, None): None}

    def value_of(self, part: Part) -> Any:
        """Return the present value of a part, in the form that `items_from` takes for ITEMS."""
        node, facet, key = part
        if facet == VALUES:
            return node.value
        if facet == ATTRIBUTE:
            return attributes_of(node.value).get(key, GONE)
        now: Any = items_of(node.value)
        if facet == ITEM:
            return now.get(key, GONE)
        if isinstance(node.value, set):
            return set(now)
        return self._rearranged(node, _flat(now)) if len(node.items or ()) > BULK else now.copy()

    def _rearranged(self, node: Node, now: list[Any]) -> tuple[Any, list[Any]]:
        """Return each item's place at set-up, or -1 for the next of the new ones, and those."""
        chunks = zip(node.chunks, self._chunks(node), strict=True) if node.chunks else ()
        rewritten = {number for number, (old, new) in enumerate(chunks) if old != new}
        place_of = {
            id(item): place
            for place, item in enumerate(_flat(node.items))
            if (type(item) not in _PLAIN or is_private_text(item))
            and place // _CHUNK not in rewritten
        }
        places = np.fromiter(map(place_of.get, map(id, now), itertools.repeat(-1)), np.int32)
        return places, list(itertools.compress(now, (places < 0).tolist()))


def anchors(nodes: Mapping[int, Node]) -> dict[Any, torch.Tensor]:
    """Return, by their memory, the tensors that still have the memory which set-up gave them."""
    tensors = (node for node in nodes.values() if node.memory)
    return {node.memory: node.value for node in tensors if memory_of(node.value) == node.memory}


def borrowers(nodes: Mapping[int, Node]) -> set[int]:
    """Return the ids of the tensors that have taken another's memory, as `a.data = b.data` does."""
    tensors = ((key, node, memory_of(node.value)) for key, node in nodes.items() if node.memory)
    moved = {key: memory for key, node, memory in tensors if memory != node.memory}
    lent = anchors(nodes) if moved else {}
    return {key for key, memory in moved.items() if memory in lent}


def items_from(node: Node, saved: Any) -> Any:
    """Return a container's items from what `value_of` gave for them."""
    if type(saved) is not tuple:
        return saved
    before, new = _flat(node.items), iter(saved[1])
    items = [before[place] if place >= 0 else next(new) for place in saved[0].tolist()]
    half = len(items) // 2
    return dict(zip(items[:half], items[half:], strict=True)) if type(node.items) is dict else items


def steps_into(attributes: Mapping[str, Any], items: Any) -> Iterator[tuple[Step, Any]]:
    for name, value in attributes.items():
        yield (ATTRIBUTE, name, 0), value
    is_mapping = isinstance(items, dict)
    for position, key in enumerate(items or ()):
        yield (
            (ITEM, _label(key) if is_mapping else None, position),
            items[key] if is_mapping else key,
        )


def follow(step: Step, attributes: Mapping[str, Any], items: Any) -> Any:
    """Take one step of a path. A key that differs between attempts, as an id, goes by place."""
    facet, key, position = step
    if facet == ATTRIBUTE:
        return attributes[key]
    if not isinstance(items, dict):
        return (items or [])[position]
    if type(key) is str or (key is not None and key in items):
        return items[key]
    return list(items.values())[position]


def _label(key: Any) -> Any:
    """Return a key if it can stand in a path, or else None."""
    return key if type(key) is int or (type(key) is str and not key.startswith("/")) else None


def _changed_keys(before: dict[Any, Any], now: dict[Any, Any]) -> list[Any]:
    if _are_identical(before, now):
        return []
    return [key for key in before | now if not _is_same(before.get(key, GONE), now.get(key, GONE))]


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _PLAIN and one == other)


def _are_identical(before: Any, now: Any) -> bool:
    if len(before) != len(now):
        return False
    if len(now) > BULK and isinstance(now, list):
        try:
            return bool(before == now)  # ten times as fast, as it first compares identities
        except Exception:  # so some array has been replaced
            return False
    if isinstance(now, dict) and not all(map(operator.is_, before.values(), now.values())):
        return False
    return all(map(operator.is_, before, now))


def _flat(items: Any) -> list[Any]:
    return [*items, *items.values()] if isinstance(items, dict) else items


def _is_public(items: tuple[Any, ...]) -> bool:
    return all(type(item) in _PLAIN and not is_private_text(item) for item in items)


def _is_frozen(items: list[Any]) -> bool:
    """Whether nothing in these items can change."""
    classes = set(map(type, items))
    examples = (next(item for item in items if type(item) is cls) for cls in classes - _PLAIN)
    others = [item for item in examples if kind_of(item) not in (Kind.ATOM, Kind.HANDLE)]
    if not all(isinstance(item, tuple) for item in others):
        return False
    tuples = items if len(classes) == 1 else (item for item in items if isinstance(item, tuple))
    return not others or _is_frozen(list(itertools.chain.from_iterable(tuples)))
