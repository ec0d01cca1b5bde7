"""A rank's record of what each file was before its first change after each checkpoint."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from snaplaunch.common.wording import some

NEW, FOLDER, REPLACED, EXTENDED = "new", "folder", "replaced", "extended"
Way = Callable[[str, Path], None] | None  # `os.replace` or `os.link`


class Change(NamedTuple):
    attempt: int
    since: int  # the step of the checkpoint before it, or -1 for a folder of set-up's
    path: str  # from the run folder, if it is in there
    kind: str
    size: int = 0  # before it
    is_of_set_up: bool = False  # then the file was not there when the script started
    is_shared: bool = False  # then other runs may have added to it


class Journal:
    def __init__(self, folder: Path, run: str, rank: str, attempt: int) -> None:
        self._folder, self._run, self._attempt = folder, run, attempt
        self._file = folder / f"rank_{rank}.jsonl"
        self._latest: dict[str, Change] = {}  # since the training began
        self._spare: list[Change] = []  # whose copies only a resume from their checkpoint needs

    def own(self) -> list[Change]:
        return list(_read(self._file))

    def of_all_ranks(self) -> list[Change]:
        return [change for file in self._folder.glob("rank_*.jsonl") for change in _read(file)]

    def paths(self) -> list[str]:
        """Return what this training has written so far."""
        return list(map(self.path_of, self._latest.values()))

    def existing(self) -> list[str]:
        return [
            name for name, change in self._latest.items() if os.path.isfile(self.path_of(change))
        ]

    def path_of(self, change: Change) -> str:
        return os.path.join(self._run, change.path)

    def copy_of(self, change: Change) -> Path:
        """Return where the file is kept as it was before this change."""
        return self._folder / "before" / f"{change.since}-{_flat(change.path)}"

    def begin(self, step: int) -> None:
        """Follow a training that began at this step. Each file's first copy is kept for good."""
        self._latest, self._spare = {}, []
        for change in self.own():
            if change.since >= step:
                self._remember(change)

    def _remember(self, change: Change) -> None:
        if change.path in self._latest or change.is_of_set_up:
            self._spare.append(change)
        self._latest[change.path] = change

    def note(self, since: int, path: str, kind: str, way: Way = None, **facts: bool) -> None:
        """Call this before a change. `way` keeps the file without a copy, if the change allows."""
        name = path.removeprefix(f"{self._run}/")
        latest = self._latest.get(name)
        if latest and latest.since == since and (latest.kind, kind) != (EXTENDED, REPLACED):
            if way is os.replace and os.path.isfile(path) and os.stat(path).st_nlink > 1:
                os.remove(path)  # one of its links may be our copy
            return
        size = 0
        if kind != FOLDER:
            kind, size = (kind, os.lstat(path).st_size) if os.path.lexists(path) else (NEW, 0)
        self._remember(change := Change(self._attempt, since, name, kind, size, **facts))
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file.open("a") as file:
            print("\n" + json.dumps(change), end="", file=file)
        if kind == REPLACED:
            _put(path, self.copy_of(change), way)

    def prune(self, before: int) -> None:
        """Delete the copies that only checkpoints before this step would need."""
        for change in (change for change in self._spare if change.since < before):
            self.copy_of(change).unlink(missing_ok=True)
        self._spare = [change for change in self._spare if change.since >= before]

    def undo(self, step: int, *, at_stop: bool) -> list[str]:
        """Undo what other attempts did after a checkpoint, or this one. Return what has to stay."""
        changes, left = self.own(), []
        undone = [
            change
            for change in changes
            if change.since >= step and (change.attempt == self._attempt) == at_stop
            if not (at_stop and change.kind == EXTENDED)  # the script may have it open
        ]
        for change in reversed(undone):
            try:
                self._undo(change)
            except OSError:
                left += [] if change.kind == FOLDER else [self.path_of(change)]
        if (names := {c.path for c in undone if c.kind != FOLDER}) and not at_stop:
            text = f"undid what the last attempt wrote after step {step} to {some(sorted(names))}."
            print(f"snaplaunch: {text}", file=sys.stderr)
        if undone:
            rest = "\n".join(json.dumps(change) for change in changes if change not in undone)
            (partial := self._file.with_suffix(".partial")).write_text(rest)
            partial.replace(self._file)
            self._latest = {k: old for k, old in self._latest.items() if old not in undone}
        return left

    def _undo(self, change: Change) -> None:
        path, aside = self.path_of(change), self._folder / "undone" / _flat(change.path)
        if change.kind == FOLDER:
            os.rmdir(path)
        elif change.kind == EXTENDED:
            if os.path.getsize(path) > change.size:
                if change.is_shared:
                    raise PermissionError
                _put(path, aside, None)
                os.truncate(path, change.size)
        elif change.is_shared:
            raise PermissionError
        else:
            kept = self.copy_of(change) if change.kind == REPLACED else None
            if kept:
                kept.lstat()
            if os.path.lexists(path):
                _put(path, aside, os.replace)
            if kept:
                _put(str(kept), Path(path), os.replace)


@dataclass(frozen=True)
class Parking:
    """Holds the real files while a shell's own commands must see older ones in their places."""

    folder: Path

    def swap_in(self, older: Mapping[str, str]) -> None:
        """`older` gives the file to show at each path. If that does not exist, none is shown."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for path, shown in older.items():
            if shown == path or os.path.isdir(path):
                continue
            is_real = os.path.lexists(path)
            note = self.folder / f"{_flat(path)}.{'moved' if is_real else 'absent'}"
            note.write_bytes(os.fsencode(path))
            if is_real:
                _put(path, note.with_suffix(".file"), os.replace)
            if os.path.isfile(shown):
                _put(shown, Path(path), None)

    def swap_out(self, keep_at: Callable[[str], str]) -> None:
        """Put the real files back. What the shell has left in their places goes to `keep_at`."""
        for note in (*self.folder.glob("*.moved"), *self.folder.glob("*.absent")):
            path, real = os.fsdecode(note.read_bytes()), note.with_suffix(".file")
            if os.path.lexists(real) or note.suffix == ".absent":
                Path(keep_at(path)).unlink(missing_ok=True)
                if os.path.isfile(path):
                    _put(path, Path(keep_at(path)), os.replace)
            if os.path.lexists(real):
                _put(str(real), Path(path), os.replace)
            note.unlink()


def first_after(step: int, changes: Iterable[Change]) -> list[Change]:
    """Return each file's first change after the checkpoint of this step."""
    found: dict[str, Change] = {}
    for change in sorted(changes, key=lambda change: change.since):
        if change.since >= step:
            found.setdefault(change.path, change)
    return list(found.values())


def _read(file: Path) -> Iterator[Change]:
    for line in file.read_text().splitlines() if file.exists() else ():
        with suppress(ValueError):  # its writer was killed, before it changed the file
            yield Change(*json.loads(line))


def _flat(path: str) -> str:
    return quote(os.fsencode(path), safe="")[-230:]


def _put(source: str, target: Path, way: Way) -> None:
    """Move, link or copy a file, so that the target is whole or is not there."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if way:
        with suppress(OSError):  # as across file systems
            return way(source, target)
    shutil.copy2(
        source, partial := target.with_name(f".partial-{os.getpid()}"), follow_symlinks=False
    )
    partial.replace(target)
    return os.remove(source) if way is os.replace else None
