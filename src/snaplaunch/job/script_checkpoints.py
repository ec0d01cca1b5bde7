"""A script's own checkpoints, which `script_checkpoint` matches.

A script may write over its only checkpoint, and be killed as it does. The import guard moves a
single file aside first, if it sees the write coming. For any other, the first node's agent keeps a
copy of the last whole one, and records their order. The runner puts back what a kill has torn.
"""

import glob
import os
import re
import shutil
import threading
import time
import zipfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote

from snaplaunch.checkpoints.weight_files import weights_damage
from snaplaunch.common import descendants
from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.records import (
    discard,
    hidden_twin,
    read_if_whole,
    sync,
    sync_tree,
    write_record,
)
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History, is_in_an_attempt
from snaplaunch.runs.lock import Lock
from snaplaunch.runs.output import Output, is_checkpoint
from snaplaunch.runs.spec import ScriptSpec

PLACEHOLDER = "{checkpoint}"
_QUIET_SECONDS = 60  # after which a live script has surely written all that it means to

Files = dict[str, list[int]]
"""The size and the time of each file, by its path in the checkpoint."""

_BUFFER = 8192  # a file below this size is written at once, or not at all


@dataclass(frozen=True)
class Saved:
    """One checkpoint as it was when it was seen to be whole."""

    name: str  # as the glob returns it
    files: Files
    written: list[str]  # those of the files that this save has changed

    @property
    def time(self) -> float:
        return max((changed for _, changed in self.files.values()), default=0) / 1e9

    @property
    def series(self) -> str:
        """The name without its numbers, which the checkpoints of one kind share."""
        return re.sub(r"\d+", "0", self.name)


@dataclass(frozen=True)
class Ledger:
    saves: list[Saved] = field(default_factory=list)  # the oldest first, and each name once
    copied: Saved | None = None
    copy: str = ""  # its name in the output's hidden folder
    doubted: Saved | None = None  # what a killed script left, if parts of it seem to be missing


class ScriptCheckpoints:
    def __init__(self, run: Run, script: ScriptSpec) -> None:
        self._run, self._script = run, script
        self._folder, self._copies = run.path / script.folder, Output(run.output).own / "kept"
        self._previous = Output(run.output).own / "previous"
        self._ledger = read_if_whole(run.script_checkpoints_file, Ledger) or Ledger()

    def found(self) -> list[Saved]:
        """Return the current matches, oldest first, and by their numbers if times are equal."""
        known, matches = {saved.name: saved for saved in self._ledger.saves}, []
        for name in glob.glob(self._script.checkpoint or "", root_dir=self._folder, recursive=True):
            with suppress(FileNotFoundError):  # a live script may have removed it
                if not is_checkpoint(self._folder / name):
                    files = _files_of(self._folder / name)
                    old = known[name].files if name in known else {}
                    matches.append(
                        Saved(name, files, [file for file in files if files[file] != old.get(file)])
                    )
        return sorted(matches, key=lambda saved: (saved.time, _natural(saved.name)))

    def rule_for_ranks(self) -> list[str]:
        """Return what the import guard needs to move a file aside before it is overwritten."""
        pattern = self._script.checkpoint
        return [os.path.realpath(self._folder), pattern, str(self._previous)] if pattern else []

    def newest_time(self) -> float:
        return max((saved.time for saved in self.found()), default=0)

    def recorded_time(self) -> float:
        """Return the time of the last checkpoint that was seen to be whole."""
        return max((saved.time for saved in self._ledger.saves), default=0)

    def superseded(self, history: History) -> list[Path]:
        """Return the numbered checkpoints in the run that a later one follows, but for the best."""
        found = [saved for saved in self._in_order(history) if not self._is_torn(saved, history)]
        last = {saved.series: self._folder / saved.name for saved in found}.values()
        paths = [self._folder / saved.name for saved in found]
        beside = (other for folder in {path.parent for path in paths} for other in folder.iterdir())
        linked = {other.resolve() for other in beside if other.is_symlink()}
        states = (file for path in last for file in path.glob("*.json") if path.is_dir())
        named = b"".join(file.read_bytes() for file in states)  # as transformers names its best
        inside = self._run.path.resolve(), self._run.output.resolve()
        return [
            path
            for path in paths
            if path not in last and any(map(path.resolve().is_relative_to, inside))
            if not ("best" in path.name.lower() or path.resolve() in linked or path.is_symlink())
            if os.fsencode(f'{path.name}"') not in named and not _is_scored(path.name)
        ]

    def watch(self, pause: float, lock: Lock, is_over: threading.Event) -> None:
        """Record a live script's checkpoints, each once it is unchanged between two polls."""
        before = at_first = self.found()
        since = dict.fromkeys((saved.name for saved in before), time.time())
        while not is_over.wait(pause) and lock.in_place():
            with suppress(OSError):  # the next poll tries again
                now = self.found()
                still = [saved for saved in now if _is_among(saved, before)]
                since |= {saved.name: time.time() for saved in now if saved not in still}
                for saved in (
                    saved for saved in still if saved.written and not _is_among(saved, at_first)
                ):
                    is_quiet = time.time() > since[saved.name] + _QUIET_SECONDS
                    if self._is_whole(saved, is_quiet) and not self._is_open(saved):
                        self._record(saved)
                before = now
                self._keep_copy()

    def take_stock(self, history: History, *, was_killed: bool) -> None:
        """Record what the attempt that has just ended wrote last."""
        news = [
            saved
            for saved in self.found()
            if saved.written and is_in_an_attempt(history, saved.time, live=True)
        ]
        for saved in news:
            if self._is_whole(saved, is_finished=not was_killed or saved != news[-1]):
                self._record(saved)
            else:
                self._write(replace(self._ledger, doubted=saved))
        if was_killed:
            self._undo_torn_save(history)

    def _undo_torn_save(self, history: History) -> None:
        """Put back what a rank moved aside for a save that did not end, with all its files."""
        previous = {
            unquote(path.name): path for path in self._previous.glob("*") if not _is_cut_short(path)
        }
        found = {
            os.path.relpath(self._folder / saved.name, self._folder): saved
            for saved in self.found()
        }
        newest = max((saved.time for saved in found.values()), default=0)

        def is_lost(name: str) -> bool:
            if name in found:
                return self._is_torn(found[name], history)
            return previous[name].stat().st_ctime >= newest  # it was moved, and nothing followed

        for lost in list(filter(is_lost, previous))[:1]:
            info = previous[lost].stat()
            half_way = (info.st_mtime + info.st_ctime) / 2  # from the save before to this one
            for name, path in previous.items():
                written = found[name].time if name in found else 0
                if is_lost(name) or path.stat().st_mtime < half_way < written:
                    self._set_aside(self._folder / name)
                    path.rename(self._folder / name)
        for saved in (
            saved for saved in self.found() if saved.written and not self._is_torn(saved, history)
        ):
            self._record(saved)

    def _is_whole(self, now: Saved, is_finished: bool) -> bool:
        if _is_cut_short(self._folder / now.name):
            return False
        alike = [saved for saved in self._ledger.saves if saved.series == now.series]
        same = next((saved for saved in alike if saved.name == now.name), None)
        if is_finished or not alike or (same and _is_extension(same.files, now.files)):
            return True
        before = same or alike[-1]
        is_in_part = same is not None and not {*same.written} <= {*now.written}
        return not is_in_part and not _lacks_parts(now.files, before.files)

    def _is_open(self, now: Saved) -> bool:
        path = (self._folder / now.name).resolve()
        return any(file.is_relative_to(path) for file in descendants.files_being_written())

    def _record(self, now: Saved) -> None:
        saves = []
        for saved in self._ledger.saves:
            if saved.name == now.name and _is_extension(saved.files, now.files):
                now = replace(now, written=[*saved.written, *now.written])
            elif saved.name != now.name and os.path.lexists(self._folder / saved.name):
                saves.append(saved)
        self._write(replace(self._ledger, saves=[*saves, now], doubted=None))

    def _write(self, ledger: Ledger) -> None:
        write_record(self._run.script_checkpoints_file, ledger)
        self._ledger = ledger

    def _keep_copy(self) -> None:
        """Copy the last one, unless the ranks move it aside or keep an earlier numbered one."""
        saves = self._ledger.saves
        if not saves or (last := saves[-1]) == self._ledger.copied:
            return
        is_moved_aside = (self._previous / quote(os.fsencode(last.name), safe="")).exists()
        if is_moved_aside or any(saved.series == last.series for saved in saves[:-1]):
            self._forget_copy()
        elif _files_of(source := self._folder / last.name) == last.files:
            draft = self._copies / f"{os.urandom(4).hex()}{source.suffix}"
            try:
                _copy(source, draft)
                if _files_of(source) == last.files:
                    self._write(replace(self._ledger, copied=last, copy=draft.name))
            finally:
                for other in (
                    path for path in self._copies.glob("*") if path.name != self._ledger.copy
                ):
                    discard(other)

    def clean_up(self) -> None:
        """Delete our spare copies, once the run has finished."""
        self._forget_copy()
        discard(self._previous)

    def _forget_copy(self) -> None:
        if self._ledger.copy:
            self._write(replace(self._ledger, copied=None, copy=""))
            discard(self._copies)

    def newest_intact(self, history: History, warn: Warn) -> Path | None:
        """Return the checkpoint to resume from, which may be our copy. This changes nothing."""
        ledger, found = self._ledger, self._in_order(history)
        copy = self._copies / ledger.copy if ledger.copied else None
        copy = copy if copy and copy.exists() and not _is_cut_short(copy) else None
        for saved in reversed(found):
            path = self._folder / saved.name
            if not self._is_torn(saved, history):
                return path
            warn(f"the script's checkpoint {path} was cut short, and is passed over.")
            if copy and ledger.copied == ledger.saves[-1] and saved.series == ledger.copied.series:
                return copy  # any other match is older
        if copy is None and found:
            raise Refusal(
                "Every checkpoint of the script was cut short as it was written, "
                f"such as {self._folder / found[-1].name}.",
                "Put a whole one in its place, or delete it to let the script start over.",
            )
        return copy

    def _is_torn(self, now: Saved, history: History) -> bool:
        doubted = self._ledger.doubted
        is_doubted = doubted is not None and _is_same(doubted, now, history)
        return is_doubted or _is_cut_short(self._folder / now.name)

    def _in_order(self, history: History) -> list[Saved]:
        """Return the matches in the order of their writing, even if a copy lost their times."""
        saves = self._ledger.saves

        def order(now: Saved) -> tuple[object, ...]:
            for index, saved in enumerate(saves):
                if _is_same(saved, now, history):
                    return 0, index
            is_timed = is_in_an_attempt(history, now.time)
            return (1, now.time, _natural(now.name)) if is_timed else (2, _natural(now.name))

        return sorted(self.found(), key=order)

    def check_own(self, history: History) -> None:
        """Refuse a match outside the run that the run did not write."""
        inside = self._run.path.resolve(), self._run.output.resolve()
        for now in self.found():
            path = self._folder / now.name
            is_known = _is_among(now, self._ledger.saves)
            is_inside = any(map(path.resolve().is_relative_to, inside))
            if not (is_inside or is_known or is_in_an_attempt(history, now.time)):
                raise Refusal(
                    f"script_checkpoint matches {path.resolve()}, which this run did not write.",
                    "Another run may save there too. Move that file away and resume, or launch "
                    "again with a path that is not linked, such as output/.",
                )

    def to_resume_from(self, history: History, warn: Warn) -> Path | None:
        """Put in place and return the newest whole checkpoint or, if none, that of `init_from`."""
        if self._script.checkpoint is None:
            return None
        self.check_own(history)
        newest, found = self.newest_intact(history, warn), self._in_order(history)
        for saved in reversed(found if newest else []):
            if not self._is_torn(saved, history):
                break
            self._set_aside(self._folder / saved.name)  # the script may look for the newest itself
        if (copied := self._ledger.copied) and newest == self._copies / self._ledger.copy:
            assert newest
            warn(f"{copied.name} is put back as it was when it was last whole.")
            self._set_aside(self._folder / copied.name)
            newest = self._put(newest, self._folder / copied.name)
            self._record(restored := replace(copied, files=_files_of(newest)))
            self._write(replace(self._ledger, copied=restored))
        with suppress(OSError):  # as for lack of room
            self._keep_copy()  # before the script can write over it
        return newest or self._given()

    def _set_aside(self, path: Path) -> None:
        if os.path.lexists(path):
            path.rename(path.with_name(f".cut-short-{time.time_ns()}-{path.name}"))

    def _given(self) -> Path | None:
        given = next(self._run.init.glob("weights*"), None)
        if not given or any(PLACEHOLDER in word for word in self._script.resume_arguments):
            return given and given.resolve()
        # The script looks in a place of its own, and may overwrite what it finds there.
        target = self._folder / str(self._script.checkpoint)
        if has_wildcard(target.name):
            target = target.with_name(os.path.basename(self._run.identity().init_from or ""))
        self._put(given, target)
        self._record(self.found()[-1])
        return target

    def _put(self, source: Path, target: Path) -> Path:
        _copy(source, partial := hidden_twin(target))
        return partial.rename(target)


def _is_scored(name: str) -> bool:
    """Whether a name holds a score, as those do that a script keeps for being its best."""
    return bool(re.search(r"\d\.\d", name))


def has_wildcard(pattern: str) -> bool:
    return glob.escape(pattern) != pattern


def _is_among(now: Saved, others: list[Saved]) -> bool:
    return any((saved.name, saved.files) == (now.name, now.files) for saved in others)


def _is_same(then: Saved, now: Saved, history: History) -> bool:
    """Whether a checkpoint is unchanged. A time outside all attempts means a mere copy."""
    sizes = [{name: size for name, (size, _) in saved.files.items()} for saved in (then, now)]
    is_copied = sizes[0] == sizes[1] and not is_in_an_attempt(history, now.time)
    return then.name == now.name and (then.files == now.files or is_copied)


def _natural(name: str) -> list[str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", name)]


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, copy_function=_copy_file)
        sync_tree(target)
    else:
        _copy_file(source, target)
        sync(target)


def _copy_file(source: Path | str, target: Path | str) -> None:
    """Copy a file with its times. The owner can overwrite the copy, and it gains no readers."""
    info = os.stat(source)
    Path(target).touch(info.st_mode & 0o777 | 0o600)
    shutil.copyfile(source, target)
    os.utime(target, ns=(info.st_atime_ns, info.st_mtime_ns))


def _files_of(path: Path) -> Files:
    inside = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    stats = {str(file.relative_to(path)): file.stat() for file in inside}
    return {name: [info.st_size, info.st_mtime_ns] for name, info in stats.items()}


def _is_cut_short(path: Path) -> bool:
    """Whether its format shows it to be truncated. torch.save's zip ends in an index."""
    if path.is_dir():
        files = [file for file in path.rglob("*") if file.is_file()]
        return not files or any(file.stat().st_size and _is_cut_short(file) for file in files)
    if path.suffix == ".safetensors":
        return weights_damage(path) is not None
    with path.open("rb") as file:
        start = file.read(4)
        if start[:3] in (b"\x80\x04\x95", b"\x80\x05\x95"):  # a pickle ends in a full stop
            file.seek(-1, os.SEEK_END)
            return file.read() != b"."
    return not start or (start == b"PK\x03\x04" and not zipfile.is_zipfile(path))


def _is_extension(before: Files, now: Files) -> bool:
    """Whether files were only added, as when a save that seemed to be over went on."""
    return all(now.get(name) == stamp for name, stamp in before.items())


def _lacks_parts(now: Files, before: Files) -> bool:
    """Whether a file of the save before is missing, empty or much smaller this time."""
    sizes, earlier = _sizes(now), _sizes(before)
    return any(
        sizes.get(name, -1) < (0.9 * size if size > _BUFFER else min(size, 1))
        for name, size in earlier.items()
    )


def _sizes(files: Files) -> dict[str, int]:
    """Return the file sizes, summed over the names that differ only in their numbers."""
    sizes: dict[str, int] = {}
    for name, (size, _) in files.items():
        key = re.sub(r"\d+", "0", name)
        sizes[key] = sizes.get(key, 0) + size
    return sizes
