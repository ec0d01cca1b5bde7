"""Save what has changed since set-up, and make a new set-up's objects the same again."""

import importlib
import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset
from torch.utils.hooks import RemovableHandle

from snaplaunch.checkpoints.team import Team
from snaplaunch.ranks.capture.baseline import (
    ATTRIBUTE,
    ITEM,
    ITEMS,
    MODULE,
    VALUES,
    Baseline,
    Node,
    Part,
    Path,
    Views,
    borrowers,
    follow,
    items_from,
    name_of,
)
from snaplaunch.ranks.capture.objects import (
    GONE,
    Kind,
    attributes_of,
    items_of,
    kind_of,
    project_modules,
    set_attribute,
    set_items,
)
from snaplaunch.ranks.capture.packing import (
    Packer,
    Survey,
    Unpacker,
    as_bytes,
    as_tensor,
    content_of,
    survey,
)
from snaplaunch.ranks.capture.values import digest_of, fill
from snaplaunch.ranks.seeding import GENERATORS
from snaplaunch.runs.checks import Finding, Result

_OLDEST_CLOCK = 90 * 86400


class Entry(NamedTuple):
    """A changed part, by its path. Checkpoints hold these as plain tuples."""

    path: Path
    facet: str
    key: Any
    digest: int | None  # None for a clock, and for a tensor that the caller saves
    handles: Mapping[int, Path] = {}  # by their numbers in the pickle
    has_state: bool = True
    is_clock: bool = False  # then its age is saved
    is_view: bool = False  # then it is saved as a view of the tensor whose memory it has taken

    @property
    def name(self) -> str:
        return name_of((*self.path, (self.facet, self.key, 0)))


@dataclass
class Changes:
    """One rank's changes. The tensors are the live ones, until a checkpoint copies them."""

    index: dict[str, Any]
    content: bytes
    tensors: list[Any]
    digests: list[object] = field(default_factory=list)  # of those tensors
    sharded: list[Any] = field(default_factory=list)

    @property
    def entries(self) -> list[Entry]:
        return [Entry(*entry) for entry in self.index["entries"]]

    @property
    def lost(self) -> list[Finding]:
        """What has changed, and could not be saved."""
        return [Finding(Result(result), text) for result, text in self.index["lost"]]

    def on_cpu(self) -> "Changes":
        """Return these changes with copies of the tensors, which training will not alter."""
        copies = [tensor.detach().to("cpu", copy=True) for tensor in self.tensors]
        return replace(self, tensors=copies)

    def gathered(self, team: Team) -> list[dict[str, Any]]:
        """Return every rank's changes as plain data. What equals rank 0's is stored once."""
        firsts = {digest: place for place, digest in enumerate(team.gather(self.digests)[0])}
        tensors = [
            firsts[digest] if digest in firsts else tensor.detach().to("cpu", copy=True)
            for tensor, digest in zip(self.tensors, self.digests, strict=True)
        ]
        index, content = as_tensor(pickle.dumps(self.index)), as_tensor(self.content)
        parts = team.gather({"index": index, "content": content, "tensors": tensors})
        if team.rank == 0:
            parts[0]["tensors"] = [tensor.detach() for tensor in self.tensors]
        return parts

    @classmethod
    def of_rank(cls, parts: Sequence[dict[str, Any]], rank: int) -> "Changes":
        """Read what `gathered` gave. A rank that was not there gets another's."""
        part, firsts = parts[rank % len(parts)], parts[0]["tensors"]
        tensors = [firsts[tensor] if type(tensor) is int else tensor for tensor in part["tensors"]]
        return cls(pickle.loads(as_bytes(part["index"])), as_bytes(part["content"]), tensors)


def is_clock(value: Any) -> bool:
    """Whether a value is a reading of `time.time`. A count of that size would be whole."""
    return (
        type(value) is float and not value.is_integer() and -1 < time.time() - value < _OLDEST_CLOCK
    )


def module_roots() -> dict[str, ModuleType]:
    """Return the project's modules as roots, under names that no other root has."""
    return {MODULE + name: module for name, module in project_modules().items()}


class Capture:
    def __init__(
        self,
        roots: Mapping[str, Any],
        views: Views = (),
        weights: Iterable[torch.Tensor] = (),
        *,
        with_globals: bool = True,
    ) -> None:
        """Take the present state of the roots, and of the project's modules, as that of set-up."""
        self.baseline = Baseline(views, weights)
        self._modules = len(sys.modules) if with_globals else None
        self.baseline.add({**(module_roots() if with_globals else {}), **roots})

    def notice_imports(self) -> None:
        """Add the modules that were imported since. This is cheap enough for every step."""
        if self._modules not in (None, len(sys.modules)):
            self._modules, known = len(sys.modules), self.baseline.roots
            found = module_roots().items()
            self.baseline.add({name: module for name, module in found if name not in known})

    def entries(self, *, whole: bool = False) -> dict[Part, Entry]:
        """Describe what has changed, without saving it.

        With `whole`, a digest covers what set-up has built too, so it fits any other set-up.
        """
        parts, known = self.baseline.changes(), self._known(whole)
        return {part: _entry(part, self._survey(part, known)) for part in parts}

    def _known(self, whole: bool) -> Mapping[int, Node]:
        nodes = self.baseline.nodes
        return {key: n for key, n in nodes.items() if n.kind == Kind.HANDLE} if whole else nodes

    def _survey(self, part: Part, known: Mapping[int, Node] | None = None) -> Survey:
        value = self.baseline.value_of(part)
        if part.facet == VALUES:
            return survey(value, {})
        if is_clock(value):
            return Survey()
        return survey(value, self.baseline.nodes if known is None else known)

    def save(self, common: Mapping[str, torch.Tensor] = {}) -> Changes:
        """Pickle the changes. The caller saves the tensors in `common`, once for all ranks."""
        names = {id(tensor): name for name, tensor in common.items()}
        nodes = self.baseline.nodes.values()
        # A generator that has not been used yet may have been seeded by the system.
        unread = [*names, *(id(node.value) for node in nodes if isinstance(node.value, GENERATORS))]
        unread += borrowers(self.baseline.nodes)
        # Values come first, since a new tensor may be a view of one.
        parts = sorted(self.baseline.changes(unread=unread), key=lambda part: part.facet != VALUES)
        surveys = {
            part: None
            if part.facet == VALUES and id(part.node.value) in names
            else self._survey(part)
            for part in parts
        }
        lost: list[tuple[str, str]] = []
        while isinstance(result := self._pack(surveys, names), tuple):
            part, error = result
            found = surveys.pop(part)
            severity = (
                Result.DIFFERS if found is None or found.is_vital or found.tensors else Result.CLOSE
            )
            lost.append((severity.value, f"{part.name} cannot be saved ({error})"))
        result.index["lost"] = lost
        return result

    def _pack(
        self, surveys: Mapping[Part, Survey | None], common: Mapping[int, str]
    ) -> Changes | tuple[Part, Exception]:
        """Return the changes, or the first part that fails. That leaves a pickler unusable."""
        found = list(filter(None, surveys.values()))
        handles = {key: key for of_part in found for key in of_part.handles}
        packer, entries = Packer(self.baseline.nodes, common, handles), []
        views = borrowers(self.baseline.nodes)
        for part, of_part in surveys.items():
            value, entry = self.baseline.value_of(part), _entry(part, of_part)
            if is_clock(value):  # so that the time between two attempts does not count
                value, entry = time.time() - value, entry._replace(digest=None, is_clock=True)
            elif part.facet == VALUES and id(value) in views:
                value, entry = value.detach(), entry._replace(is_view=True)
            elif part.facet == VALUES:
                value = content_of(value)
            try:
                if isinstance(part.node.value, tuple):
                    raise TypeError("a tuple holds an iterator")
                packer.pack(value)
            except Exception as error:
                return part, error
            entries.append(tuple(entry))
        paths = [node.path for node in packer.references]
        index = {"entries": entries, "paths": paths, "hooks": RemovableHandle.next_id}
        known = {key: digest for of_part in found for key, digest in of_part.tensors.items()}
        digests = [known.get(id(tensor)) or digest_of(tensor) for tensor in packer.tensors]
        return Changes(index, packer.file.getvalue(), packer.tensors, digests, packer.sharded)

    def restore(self, saved: Changes, common: Mapping[str, Any] = {}) -> list[Finding]:
        """Make the objects those of set-up with the saved changes, and return what was left out.

        That also undoes what has changed here since set-up. Handles stay as they are.
        """
        baseline, findings = self.baseline, saved.lost
        RemovableHandle.next_id = max(RemovableHandle.next_id, saved.index["hooks"])
        paths, handles = saved.index["paths"], dict[int, Any]()
        for name in {path[0][1] for path, *_ in saved.index["entries"]} - baseline.roots.keys():
            if name.startswith(MODULE):  # the earlier attempt imported it as it trained
                with suppress(ImportError):
                    importlib.import_module(name.removeprefix(MODULE))
        self.notice_imports()

        def find(kind: str, key: Any) -> Any:
            if kind == "object":
                return baseline.find(paths[key])
            if kind == "common":
                return common[key.decode()]
            if kind == "handle":
                return handles[key]
            return (saved.sharded if kind == "sharded" else saved.tensors)[key]

        wanted: dict[Node, dict[tuple[str, Any], Any]] = defaultdict(dict)
        for own in baseline.changes(values=False):
            wanted[own.node] |= {own[1:]: baseline.value_of(own)} if self._stays(own) else {}
        for key in borrowers(baseline.nodes):
            baseline.nodes[key].value.data = baseline.nodes[key].value.detach().clone()
        unpacker, unready = Unpacker(saved.content, find), set()
        for entry in saved.entries:
            part, misses = self.locate(entry), unpacker.misses
            handles |= self._counterparts(part, entry) if part else {}
            try:
                value = unpacker.load()
            except Exception as error:
                text = f"{entry.name} and what follows cannot be restored ({error!r})"
                findings.append(Finding(Result.DIFFERS, text))
                break
            if part and not entry.handles.keys() <= handles.keys():
                unready.add(part.node)
                wanted[part.node][part[1:]] = baseline.value_of(part)
                if entry.has_state:
                    text = f"{entry.name} holds a file, a logger or the like, and is not restored"
                    findings.append(Finding(Result.CLOSE, text))
            elif part is None or unpacker.misses > misses:
                text = f"set-up has not built what {entry.name} needs"
                findings += [Finding(Result.DIFFERS, text)] if entry.has_state or part else []
            else:
                part.node.kept.add(part[1:])
                if entry.is_view:
                    part.node.value.data = value
                elif part.facet == VALUES:
                    fill(part.node.value, value)
                else:
                    wanted[part.node][part[1:]] = time.time() - value if entry.is_clock else value
        for node, parts in wanted.items():
            self._put(node, parts, node in unready)
        return findings

    def _stays(self, part: Part) -> bool:
        """Whether a change in this attempt is of this process: a handle, or an imported module."""
        if part[1:] in part.node.kept:
            return False
        is_module = isinstance(self.baseline.value_of(part), ModuleType)
        return is_module or bool(self._survey(part).handles)

    def locate(self, entry: Entry) -> Part | None:
        """Return this attempt's part for an entry of another's, or None if it has none."""
        with suppress(LookupError):
            node = self.baseline.nodes[id(self.baseline.find(entry.path))]
            fits = {VALUES: node.kind == Kind.VALUES, ITEMS: node.items is not None}
            fits |= {ITEM: type(node.items) is dict, ATTRIBUTE: node.kind != Kind.HANDLE}
            return Part(node, entry.facet, entry.key) if fits[entry.facet] else None
        return None

    def _counterparts(self, part: Part, entry: Entry) -> dict[int, Any]:
        """Find the handles that this attempt has made in the places of the saved value's."""
        found = {}
        for number, path in entry.handles.items():
            value = self.baseline.value_of(part)
            with suppress(LookupError):
                for step in path:
                    value = follow(step, attributes_of(value), items_of(value))
                if kind_of(value) != Kind.ATOM:
                    found[number] = value
        return found

    def _put(self, node: Node, parts: Mapping[tuple[str, Any], Any], is_unready: bool) -> None:
        """Give an object the parts that it had at set-up, or else those in `parts`.

        An object that `is_unready` lacks a handle. It keeps the flags that may say so, and a data
        set keeps all, so that they make the handle again.
        """
        holder, now = node.value, self.baseline.attributes(node)
        attributes = node.attributes | {
            key: new for (facet, key), new in parts.items() if facet == ATTRIBUTE
        }
        for name in (*attributes, *now.keys() - attributes.keys()):
            value = attributes.get(name, GONE)
            if is_unready and (value is True or isinstance(holder, Dataset)) and name != "training":
                node.kept.discard((ATTRIBUTE, name))
            elif value is not now.get(name, GONE):
                set_attribute(holder, name, value)
        if (ITEMS, None) in parts:
            set_items(holder, items_from(node, parts[ITEMS, None]))
        elif isinstance(node.items, dict):
            items = node.items | {key: new for (facet, key), new in parts.items() if facet == ITEM}
            set_items(holder, {key: item for key, item in items.items() if item is not GONE})
        elif node.items is not None and not isinstance(holder, tuple | frozenset):
            set_items(holder, node.items)

    def differing(self, entries: Iterable[Entry], *, whole: bool = False) -> list[Entry]:
        """Return the entries whose parts do not hold now what they held then."""
        known = self._known(whole)
        located = ((entry, self.locate(entry)) for entry in entries if entry.digest is not None)
        return [
            entry
            for entry, part in located
            if part is None or self._survey(part, known).digest != entry.digest
        ]

    def unfaithful(self, saved: Changes) -> list[Finding]:
        """Name the restored parts that differ from those at the save. Call this after `restore`."""
        parts = ((entry, self.locate(entry)) for entry in saved.entries)
        restored = (entry for entry, part in parts if part and part[1:] in part.node.kept)
        differing = self.differing(restored)
        return [
            Finding(Result.DIFFERS, f"{entry.name} is not as it was saved") for entry in differing
        ]


def _entry(part: Part, found: Survey | None) -> Entry:
    if found is None:
        return Entry(part.node.path, part.facet, part.key, None)
    return Entry(part.node.path, part.facet, part.key, found.digest, found.handles, found.has_state)
