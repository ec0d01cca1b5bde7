"""Find and save what has changed since set-up, and have it restored."""

import gc
import importlib
import sys
import time
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler
from torch.utils.hooks import RemovableHandle

from snaplaunch.ranks.capture.baseline import MODULE, VALUES, Baseline, Node, Part, Views, borrowers
from snaplaunch.ranks.capture.entries import Changes, Entry, is_clock
from snaplaunch.ranks.capture.objects import Kind, project_modules
from snaplaunch.ranks.capture.packing import Packer, Survey, content_of, survey
from snaplaunch.ranks.capture.restoring import Restoration
from snaplaunch.ranks.capture.threads import InThreads
from snaplaunch.ranks.seeding import GENERATORS
from snaplaunch.runs.checks import Finding, Result


def module_roots() -> dict[str, ModuleType]:
    """Return the project's modules as roots, under names that no other root has."""
    return {MODULE + name: module for name, module in project_modules().items()}


@contextmanager
def _quietly() -> Iterator[None]:
    """Pause the garbage collector, which would go through every list of samples, and warnings."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # itertools are giving up pickle
            yield
    finally:
        if was_enabled:
            gc.enable()


class Capture:
    def __init__(
        self,
        roots: Mapping[str, Any],
        views: Views = (),
        weights: Iterable[torch.Tensor] = (),
        *,
        with_globals: bool = True,
        wrappers: Mapping[str, Container[str]] = {},
    ) -> None:
        """Take the present state of the roots, and of the project's modules, as that of set-up."""
        self.baseline = Baseline(views, weights, wrappers)
        self.named: dict[str, Any] = {}  # objects that the caller saves, and brings back, by itself
        self._modules = len(sys.modules) if with_globals else None
        self.moves: Mapping[str, str] = {}  # folders that restored paths must no longer name
        self.spared: Container[str] = ()  # the names of parts that keep set-up's values
        self.dropped: set[Node] = set()  # what the last `save` found to be out of use
        self.restored: list[Entry] = []  # by the last `restore`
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

    def _known(self, whole: bool = False) -> Container[int]:
        nodes = self.baseline.nodes
        if whole:
            return {key for key, node in nodes.items() if node.kind == Kind.HANDLE}
        return {*nodes, *map(id, self.named.values())} if self.named else nodes

    def _survey(self, part: Part, known: Container[int]) -> Survey:
        value = self.baseline.value_of(part)
        if part.facet == VALUES:
            return survey(value, {})
        if is_clock(value):
            return Survey()
        return survey(value, known)

    @_quietly()
    def save(self, common: Mapping[str, torch.Tensor] = {}) -> Changes:
        """Pickle the changes. The caller saves the tensors in `common`, once for all ranks."""
        names = {id(tensor): name for name, tensor in common.items()}
        nodes = (node for node in self.baseline.nodes.values() if node.kind == Kind.VALUES)
        # A generator that has not been used yet may have been seeded by the system.
        unread = [*names, *(id(node.value) for node in nodes if isinstance(node.value, GENERATORS))]
        unread += (views := borrowers(self.baseline.nodes))
        # Values come first, since a new tensor may be a view of one.
        parts = sorted(self.baseline.changes(unread=unread), key=lambda part: part.facet != VALUES)
        # A tensor is compared with its copy at the resume, which spares the pause a checksum.
        known = self._known()
        surveys = {
            part: None if _is_of_a_tensor(part) else self._survey(part, known) for part in parts
        }
        lost: list[tuple[str, str]] = []
        while isinstance(result := self._pack(surveys, names, views), tuple):
            part, error = result
            found = surveys.pop(part)
            is_vital = found is None or found.is_vital or found.has_tensors
            severity = Result.DIFFERS if is_vital else Result.CLOSE
            lost.append((severity.value, f"{part.name} cannot be saved ({error})"))
        result.index["lost"] = lost
        return result

    def _pack(
        self, surveys: Mapping[Part, Survey | None], common: Mapping[int, str], views: set[int]
    ) -> Changes | tuple[Part, Exception]:
        """Return the changes, or the first part that fails. That leaves a pickler unusable."""
        found = list(filter(None, surveys.values()))
        handles = {key: key for of_part in found for key in of_part.handles}
        named = {id(value): name for name, value in self.named.items()}
        packer, entries = Packer(self.baseline.nodes, common, handles, named), []
        for part, of_part in surveys.items():
            value, entry = self.baseline.value_of(part), _entry(part, of_part)
            if is_clock(value):  # so that the time between two attempts does not count
                value, entry = time.time() - value, entry._replace(digest=None, is_clock=True)
            elif part.facet == VALUES and id(value) in views:
                value, entry = value.detach(), entry._replace(is_view=True)
            elif part.facet == VALUES:
                value = content_of(value)
            try:
                packer.dump(value)
            except Exception as error:
                return part, error
            entries.append(tuple(entry))
        self.dropped = self.baseline.cut_off(surveys, packer.references)
        paths = [node.path for node in packer.references]
        index = {"entries": entries, "paths": paths, "hooks": RemovableHandle.next_id}
        return Changes(index, packer.file.getvalue(), packer.tensors, packer.sharded)

    def restore(self, saved: Changes, common: Mapping[str, Any] = {}) -> list[Finding]:
        """Make the objects those of set-up with the saved changes, and return what was left out."""
        RemovableHandle.next_id = max(RemovableHandle.next_id, saved.index["hooks"])
        paths = (*saved.index["paths"], *(entry.path for entry in saved.entries))
        for name in dict.fromkeys(path[0][1] for path in paths):
            if name.startswith(MODULE):  # the earlier attempt may have imported it as it trained
                with suppress(ImportError):
                    importlib.import_module(name.removeprefix(MODULE))
        self.notice_imports()
        restoration = Restoration(self.baseline, saved, common, self.named, self.moves, self.spared)
        restoration.run()
        self.restored = list(restoration.restored.values())
        return restoration.findings

    def differing(self, entries: Iterable[Entry], *, whole: bool = False) -> list[Entry]:
        """Return the entries whose parts do not hold now what they held then."""
        known = self._known(whole)
        checked = (entry for entry in entries if entry.digest is not None)
        return [
            entry
            for entry in checked
            if not (part := entry.part_in(self.baseline))
            or self._survey(part, known).digest != entry.digest
        ]

    def unfaithful(self) -> list[Finding]:
        """Name the restored parts that differ from those at the save."""
        in_threads = InThreads()
        return [
            Finding(Result.CLOSE, f"{entry.name} is changed by another thread")
            if (part := entry.part_in(self.baseline)) and part in in_threads and self._is_note(part)
            else Finding(Result.DIFFERS, f"{entry.name} is not as it was saved")
            for entry in self.differing(self.restored)
        ]

    def _is_note(self, part: Part) -> bool:
        """Whether a part holds plain values outside the data, as a monitor's readings are."""
        found, holders = self._survey(part, self._known()), part.node.line()
        is_of_data = any(isinstance(node.value, Dataset | Sampler | Iterator) for node in holders)
        return not (found.is_vital or found.has_tensors or is_of_data)


def _is_of_a_tensor(part: Part) -> bool:
    return part.facet == VALUES and isinstance(part.node.value, torch.Tensor)


def _entry(part: Part, found: Survey | None) -> Entry:
    if found is None:
        return Entry(part.node.path, part.facet, part.key, None)
    return Entry(part.node.path, part.facet, part.key, found.digest, found.handles, found.has_state)
