"""Make the objects of a baseline those of set-up with some saved changes."""

import time
from collections import defaultdict
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import PurePath
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import Dataset

from snaplaunch.common.paths import with_paths_moved
from snaplaunch.ranks.capture import objects
from snaplaunch.ranks.capture.baseline import (
    ATTRIBUTE,
    ITEM,
    ITEMS,
    VALUES,
    Baseline,
    Node,
    Part,
    borrowers,
    follow,
    items_from,
)
from snaplaunch.ranks.capture.entries import Changes, Entry
from snaplaunch.ranks.capture.objects import GONE, Kind
from snaplaunch.ranks.capture.packing import Unpacker, survey
from snaplaunch.ranks.capture.values import fill
from snaplaunch.runs.checks import Finding, Result


class Restoration:
    """It also undoes what has changed in this process since set-up. Handles stay as they are."""

    def __init__(
        self,
        baseline: Baseline,
        saved: Changes,
        common: Mapping[str, Any],
        named: Mapping[str, Any],
        moves: Mapping[str, str],
        spared: Container[str],
    ) -> None:
        self._named, self._moves, self._spared = named, moves, spared
        self._baseline, self._saved, self._common = baseline, saved, common
        self._of_the_caller = set(map(id, common.values()))  # which checks those by itself
        self._wanted: dict[Node, dict[tuple[str, Any], Any]] = defaultdict(dict)  # but for set-up's
        self._handles: dict[int, Any] = {}  # this attempt's, by the numbers of the saved ones
        self._lacking_handles: set[Node] = set()
        self.findings = saved.lost
        self.restored: dict[Part, Entry] = {}

    def run(self) -> None:
        baseline = self._baseline
        for own in baseline.changes(values=False):
            self._wanted[own.node] |= {own[1:]: baseline.value_of(own)} if self._stays(own) else {}
        for tensor in (baseline.nodes[key].value for key in borrowers(baseline.nodes)):
            tensor.data = tensor.detach().clone()
        unpacker = Unpacker(self._saved.content, self._find)
        for entry in self._saved.entries:
            part, misses = entry.part_in(baseline), unpacker.misses
            self._handles |= self._counterparts(part, entry) if part else {}
            try:
                value = unpacker.load()
            except Exception as error:
                self._differs(f"{entry.name} and what follows cannot be restored ({error!r})")
                break
            if entry.name in self._spared:
                continue
            if part and not entry.handles.keys() <= self._handles.keys():
                self._leave(part, entry)
            elif part and unpacker.misses == misses:
                self._take(part, entry, _moved(value, self._moves) if self._moves else value)
            elif part or entry.has_state:
                self._differs(f"set-up has not built what {entry.name} needs")
        for node, parts in self._wanted.items():
            self._put_attributes(
                node, {key: new for (at, key), new in parts.items() if at == ATTRIBUTE}
            )
            _put_items(node, parts)

    def _find(self, kind: str, key: Any) -> Any:
        if kind == "object":
            return self._baseline.find(self._saved.index["paths"][key])
        if kind in ("common", "named"):
            return (self._common if kind == "common" else self._named)[key.decode()]
        if kind == "handle":
            return self._handles[key]
        return (self._saved.sharded if kind == "sharded" else self._saved.tensors)[key]

    def _stays(self, part: Part) -> bool:
        """Whether a change belongs to this process: a handle, or an imported module."""
        if part[1:] in part.node.kept:
            return False
        value = self._baseline.value_of(part)
        return isinstance(value, ModuleType) or bool(survey(value, self._baseline.nodes).handles)

    def _counterparts(self, part: Part, entry: Entry) -> dict[int, Any]:
        """Find the handles that this attempt has made in the places of the saved value's."""
        found = {}
        for number, path in entry.handles.items():
            value = self._baseline.value_of(part)
            with suppress(LookupError):
                for step in path:
                    value = follow(step, objects.attributes_of(value), objects.items_of(value))
                if objects.kind_of(value) != Kind.ATOM:
                    found[number] = value
        return found

    def _differs(self, text: str) -> None:
        self.findings.append(Finding(Result.DIFFERS, text))

    def _leave(self, part: Part, entry: Entry) -> None:
        """Keep this attempt's value, since the saved one needs a handle that is not there."""
        self._lacking_handles.add(part.node)
        self._wanted[part.node][part[1:]] = self._baseline.value_of(part)
        if entry.has_state:
            text = f"{entry.name} holds a file, a logger or the like, and is not restored"
            self.findings.append(Finding(Result.CLOSE, text))

    def _take(self, part: Part, entry: Entry, value: Any) -> None:
        part.node.kept.add(part[1:])
        self.restored[part] = entry
        if entry.is_view:
            part.node.value.data = value
        elif part.facet == VALUES:
            fill(part.node.value, value)
            if type(value) is torch.Tensor and id(value) not in self._of_the_caller:
                self.restored[part] = entry._replace(digest=survey(value, {}).digest)
        else:
            self._wanted[part.node][part[1:]] = time.time() - value if entry.is_clock else value

    def _put_attributes(self, node: Node, saved: dict[str, Any]) -> None:
        """An object that lacks a handle keeps its flags, and a data set all, to make it again."""
        holder, now, wanted = node.value, self._baseline.attributes(node), node.attributes | saved
        for name in (*wanted, *now.keys() - wanted.keys()):
            value = wanted.get(name, GONE)
            may_say_open = (value is True and name != "training") or isinstance(holder, Dataset)
            if node in self._lacking_handles and may_say_open:
                self.restored.pop(Part(node, ATTRIBUTE, name), None)
            elif value is not now.get(name, GONE):
                objects.set_attribute(holder, name, value)


def _put_items(node: Node, parts: Mapping[tuple[str, Any], Any]) -> None:
    if (ITEMS, None) in parts:
        objects.set_items(node.value, items_from(node, parts[ITEMS, None]))
    elif isinstance(node.items, dict):
        items = node.items | {key: new for (facet, key), new in parts.items() if facet == ITEM}
        objects.set_items(
            node.value, {key: item for key, item in items.items() if item is not GONE}
        )
    elif node.items is not None and not isinstance(node.value, tuple | frozenset):
        objects.set_items(node.value, node.items)


def _moved(value: Any, moves: Mapping[str, str], depth: int = 4) -> Any:
    """Rewrite the paths in a value. Lists and dicts change in place, as others may hold them."""
    if isinstance(value, str | PurePath):
        text = with_paths_moved(str(value), moves)
        return value if text == str(value) else type(value)(text)
    if depth and type(value) is list:
        value[:] = [_moved(item, moves, depth - 1) for item in value]
    elif depth and type(value) is dict:
        items = [_moved(item, moves, depth) for item in value.items()]
        value.clear()
        value.update(items)
    elif depth and type(value) is tuple:
        return tuple(_moved(item, moves, depth - 1) for item in value)
    return value
