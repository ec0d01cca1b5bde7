"""Keep the files that a script writes as it trains in step with the run's checkpoints.

A resume undoes what a dead attempt wrote after the checkpoint. And until it is back in its loop,
it sees the files that training has changed as the first attempt did, and its writes to them go to a
scratch folder. So it finds no checkpoint of the script's own, and cannot write over a log.
"""

import atexit
import builtins
import functools
import io
import os
import re
import shutil
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from typing import IO, Any

from snaplaunch import client
from snaplaunch.adapters.loops.journal import (
    EXTENDED,
    FOLDER,
    REPLACED,
    Journal,
    Parking,
    Way,
    first_after,
)
from snaplaunch.checkpoints.manifest import has_saved_a_loop
from snaplaunch.ranks.patching import Call
from snaplaunch.runs import variables
from snaplaunch.runs.output import Output

_OF_LIBRARIES = re.compile(r"/(\.snaplaunch[^/]*|wandb|__pycache__)(/|$)")
_OF_THE_MACHINE = re.compile(r"^/(dev/(?!shm/)|proc/|sys/)|/\.(cache|triton)/|/torchinductor_")


class Files:
    def __init__(self, run: Path, step: int) -> None:
        output, attempt = Output(run / "output"), int(os.environ[variables.SUPERVISED])
        self._run, self._output = os.path.realpath(run), os.path.realpath(output.path)
        self.journal = Journal(output.written, self._run, variables.own_rank(), attempt)
        self._scratch = f"{output.written}/scratch/{attempt}"
        self.thread: int | None = threading.get_ident()  # whose calls are watched
        self._is_first = variables.own_rank() == "0"
        self._threads: list[int | None] = []
        self.since: int | None = None  # the step of the last checkpoint, once a loop has begun
        self.is_repeating = self.is_in_set_up = False
        self._hidden: dict[str, str | None] = {}  # each with a copy of what it was, if anything
        self._unmade: set[str] = set()  # folders around those, until set-up has made them again
        self._of_set_up: set[str] = set()
        self._emptied: set[str] = set()  # by this script, so no other run adds to them
        self._open: weakref.WeakKeyDictionary[IO[Any], tuple[str, bool]] = (
            weakref.WeakKeyDictionary()
        )
        self._renamed: Mapping[str, str] = {}
        self._expected: list[str] = []
        self._of_last_training: list[str] = []
        self._has_skipped = False  # a training that had ended, here or in an earlier program
        self._parking = Parking(output.written / "parked")
        if self._is_first:
            self._parking.swap_out(self._diverted if step else lambda _: self._diverted("/dropped"))
        self._stale = set(self.journal.undo(newest := output.newest_step(), at_stop=False))
        if newest > step and has_saved_a_loop(output):
            client.metric_step = lambda step: None
            self.hide_after(step)
            made = (self.journal.path_of(c) for c in self.journal.own() if c.since < 0)
            self._unmade = set(filter(self._holds_hidden, made))

    def __enter__(self) -> None:
        """Wrap our own work, which sees the files as they are."""
        self._threads.append(self.thread)
        self.thread = None

    def __exit__(self, *error: object) -> None:
        self.thread = self._threads.pop()

    def begin_training(self, step: int) -> None:
        if not self.is_repeating and self.since is None:
            self.note_checkpoint(step, is_start=True)

    def hide_after(self, step: int) -> None:
        journal, self._hidden = self.journal, {}
        self.is_repeating = self.is_in_set_up = True
        self._has_skipped = step > 0
        for change in first_after(step, journal.of_all_ranks()):
            path, before = journal.path_of(change), None
            if change.kind in (REPLACED, EXTENDED) and not change.is_of_set_up:
                before = str(journal.copy_of(change)) if change.kind == REPLACED else path
            self._hidden[path] = before

    def leave_to_the_shell(self) -> None:
        """Call this as a program exits. The shell's next commands may copy or move its files."""
        with self:
            if self._has_skipped and self.is_repeating and self._is_first:
                self._parking.swap_in({name: self.to_read(name) for name in self._hidden})
            for path in self._of_last_training if not self.is_repeating else ():
                if os.path.isfile(path):
                    self._note(path, REPLACED, os.link)

    def expect(self, names: Iterable[str], renamed: Mapping[str, str]) -> None:
        """Note the files that a checkpoint had, and the old words for the new ones in paths."""
        self._expected, self._renamed = [os.path.join(self._run, name) for name in names], renamed

    def take_over(self, targets: Mapping[str, str], forked: Path, step: int, start: int) -> None:
        """Copy the files that a forked run had at this step, as the script may load or rotate them.

        They count as written by this run's training, which began at step `start`.
        """
        theirs = Journal(Output(forked / "output").written, str(forked), variables.own_rank(), -1)
        later = theirs.own()
        self.journal.begin(start)
        self.since = start
        for name, target in targets.items():
            changes = [change for change in later if change.path == name and change.since >= step]
            kept = (theirs.copy_of(change) for change in changes if change.kind == REPLACED)
            source, path = next(kept, forked / name), self.name(target)
            if path and target != name and source.is_file():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._note(path, EXTENDED)
                opened = [file for file, (own, _) in self._open_files() if own == path]
                self._open.update(dict.fromkeys(opened, (path, True)))  # to go on at its end
                shutil.copyfile(source, path)
                if changes and changes[0].kind == EXTENDED:
                    os.truncate(path, min(changes[0].size, os.path.getsize(path)))

    def go_on_from(self, step: int, start: int) -> None:
        """Show the files as they are, and have those that are open write to the real ones."""
        for path in filterfalse(os.path.lexists, self._expected):  # as on another node's disk
            self._stale.add(path)
            with suppress(OSError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
        self._emptied.update(list(map(self._as_named_before, self._emptied)))
        for file, (own, is_diverted) in self._open_files():
            if (path := self._as_named_before(own)) != own or is_diverted:
                real = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
                os.dup2(real, file.fileno(), inheritable=False)
                os.close(real)
                self._open[file] = path, False
        shutil.rmtree(os.path.dirname(self._scratch), ignore_errors=True)
        self._hidden, self._unmade, self.is_repeating = {}, set(), False
        self.journal.begin(start)
        self.note_checkpoint(step)

    def _as_named_before(self, path: str) -> str:
        olds = (path.replace(new, old) for new, old in self._renamed.items())
        return next((old for old in olds if old in self._expected), path)

    def note_checkpoint(self, step: int, *, is_start: bool = False) -> None:
        """With `is_start`, code that each resume repeats will follow, and see these files."""
        self.journal.prune(self.since or 0)  # the checkpoint before this one is on the disk
        if is_start:
            self._of_last_training = self.journal.paths()
            self.journal.begin(step)
        self.since = step
        for _, (path, _) in self._open_files():
            self._note(path, EXTENDED)

    def roll_back(self, step: int, *, at_stop: bool) -> None:
        self._stale.update(self.journal.undo(step, at_stop=at_stop))

    def _open_files(self) -> Iterator[tuple[IO[Any], tuple[str, bool]]]:
        for file, about in list(self._open.items()):
            with suppress(ValueError):  # it is closed
                file.flush()
                yield file, about

    def name(self, path: Any, *, follows: bool = True) -> str | None:
        """Return a path as the journal has it, or None for one that is no concern of ours."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        folder, last = os.path.split(whole := os.path.abspath(os.fsdecode(path)))
        real = os.path.realpath(whole) if follows else os.path.join(os.path.realpath(folder), last)
        if f"{real}/".startswith(f"{self._output}/"):  # which may be a link
            real = f"{self._run}/output{real.removeprefix(self._output)}"
        inside = real.removeprefix(self._run)
        is_other = _OF_LIBRARIES.search(inside) if inside != real else _OF_THE_MACHINE.search(real)
        return None if is_other else real

    def _holds_hidden(self, folder: str | None) -> bool:
        return any(path.startswith(f"{folder}/") for path in self._hidden)

    def _diverted(self, name: str) -> str:
        os.makedirs(os.path.dirname(self._scratch + name), exist_ok=True)
        return self._scratch + name

    def to_read(self, path: Any) -> Any:
        if not (self._hidden or self._stale) or (name := self.name(path, follows=False)) is None:
            return path
        if name in self._stale:
            self._stale.remove(name)
            client.send(caveat=f"{name} is read, and is not as it was at the checkpoint.")
        if name not in self._hidden:
            return self._scratch + "/none" if name in self._unmade else path
        if os.path.lexists(self._scratch + name):
            return self._scratch + name
        return (self._hidden[name] or self._scratch + name) if self.is_in_set_up else path

    def to_write(self, path: Any, kind: str, way: Way = None, *, follows: bool = True) -> Any:
        if (name := self.name(path, follows=follows)) is None:
            return path
        if name in self._hidden:
            return self._diverted(name)
        self._note(name, kind, way if os.access(name, os.W_OK) else None)
        return path

    def _note(self, name: str, kind: str, way: Way = None) -> None:
        exists = os.path.lexists(name)
        if exists and (kind == FOLDER or not (os.path.isfile(name) or os.path.islink(name))):
            return
        if self.since is None or self.is_repeating:
            self._of_set_up.update([] if exists else [name])
            if kind == FOLDER:
                self.journal.note(-1, name, kind)
        else:
            self._stale.difference_update([name] if way else [])
            is_own = name.startswith(f"{self._run}/") or name in self._emptied
            facts = {
                "is_of_set_up": name in self._of_set_up,
                "is_shared": kind == EXTENDED and not is_own,
            }
            self.journal.note(self.since, name, kind, way, **facts)

    # The wrappers follow. Each gets the original function, and its arguments.

    def open(self, original: Call, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if not {*mode} & {*"wax+"}:
            return original(self.to_read(file), mode, *args, **options)
        path = self.to_write(
            file, EXTENDED if "a" in mode else REPLACED, os.replace if "w" in mode else None
        )
        opened = original(path, mode, *args, **options)
        if name := self.name(file):
            self._open[opened] = name, path is not file
            self._emptied.update([name] if "w" in mode else [])
        return opened

    def save(self, original: Call, *args: Any, **options: Any) -> Any:
        """Wrap a function whose second argument is a file that it writes."""
        if len(args) > 1:
            args = args[0], self.to_write(args[1], REPLACED, os.replace), *args[2:]
        elif "f" in options:
            options["f"] = self.to_write(options["f"], REPLACED, os.replace)
        return original(*args, **options)

    def look(self, original: Call, path: Any, *args: Any, **options: Any) -> Any:
        return original(path if options.get("dir_fd") else self.to_read(path), *args, **options)

    def listing(self, original: Call, path: Any = ".") -> Any:
        """Wrap `listdir` and `scandir`."""
        found = original(path)
        if not (self.is_repeating and self.is_in_set_up and self._holds_hidden(self.name(path))):
            return found

        def exists(entry: Any) -> bool:
            whole = entry if isinstance(entry, os.DirEntry) else os.path.join(path, entry)
            return os.path.lexists(self.to_read(whole))

        seen = [entry for entry in found if exists(entry)]
        return seen if type(found) is list else _Entries(seen)

    def mkdir(self, original: Call, path: Any, *args: Any, **options: Any) -> None:
        if (name := self.name(path)) in self._unmade:
            self._unmade.remove(name)
            os.makedirs(name, exist_ok=True)
        elif name in self._hidden:
            os.makedirs(self._diverted(name), exist_ok=True)
        else:
            original(self.to_write(path, FOLDER), *args, **options)

    def remove(self, original: Call, path: Any, *args: Any, **options: Any) -> None:
        """Wrap `remove`, `rmdir` and `rmtree`."""
        name = None if options.get("dir_fd") else self.name(path, follows=False)
        if name and (name in self._hidden or self._holds_hidden(name)):
            self._unmade.update([name] if os.path.isdir(name) else [])
            with suppress(OSError):
                original(self._scratch + name)
            return
        for file in _files_in(name):
            self._note(file, REPLACED, os.link)
        original(path, *args, **options)

    def rename(self, original: Call, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        source, target = (self.name(path, follows=False) for path in (src, dst))
        if source in self._hidden or target in self._hidden:
            with suppress(OSError):  # the first time, the source may have been another file
                original(*(self.to_write(path, REPLACED, follows=False) for path in (src, dst)))
            return
        if target and source and os.path.isdir(source):
            self._note(target, FOLDER)
        for file in _files_in(source or os.path.abspath(os.fsdecode(src))):
            if source:
                self._note(file, REPLACED, os.link)
            if target:
                self._note(
                    target + (file.removeprefix(source) if source else ""), REPLACED, os.link
                )
        original(src, dst, *args, **options)

    def link(self, original: Call, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        if self.name(dst, follows=False) not in self._hidden:
            original(src, self.to_write(dst, REPLACED, follows=False), *args, **options)


class _Entries(Iterator["os.DirEntry[Any]"]):
    """What `scandir` gives."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *error: Any) -> None:
        """There is nothing to close."""

    __exit__ = close


def _files_in(name: str | None) -> list[str]:
    if name is None or os.path.islink(name) or not os.path.isdir(name):
        return [name] if name and os.path.lexists(name) else []
    return [os.path.join(folder, file) for folder, _, names in os.walk(name) for file in names]


class _Watched:
    """Takes a function's place. Like a built-in one, it does not bind as a class's attribute."""

    def __init__(self, original: Call, wrapper: Call) -> None:
        functools.update_wrapper(self, original)  # with such as `rmtree.avoids_symlink_attacks`
        self._original, self._wrapper = original, wrapper

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not (_files and _files.thread == threading.get_ident()):
            return self._original(*args, **options)
        with _files:
            return self._wrapper(_files, self._original, *args, **options)

    def __eq__(self, other: object) -> bool:  # for `os.supports_dir_fd` and the like
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return str(self._original.__name__)


_files: Files | None = None


def install() -> None:
    """Watch this process's files, unless it is only a child of the rank's."""
    global _files  # noqa: PLW0603 (so are the functions that it wraps)
    status_block = client.StatusBlock.inherited()
    if status_block.descriptor < 0:
        return
    _files = Files(Path(os.environ[variables.RUN_DIR]), status_block.read().step)
    os.register_at_fork(after_in_child=functools.partial(setattr, _files, "thread", None))
    builtins.open = io.open = _Watched(builtins.open, Files.open)
    shutil.rmtree = _Watched(shutil.rmtree, Files.remove)  # type: ignore[assignment]
    if variables.PROGRAMS in os.environ:  # a shell script has started it
        atexit.register(_files.leave_to_the_shell)
    wrappers: dict[str, Call] = {"mkdir": Files.mkdir}
    wrappers |= dict.fromkeys(("remove", "unlink", "rmdir"), Files.remove)
    wrappers |= dict.fromkeys(("rename", "replace"), Files.rename)
    wrappers |= dict.fromkeys(("link", "symlink"), Files.link)
    if _files.is_repeating:
        wrappers |= dict.fromkeys(("stat", "lstat", "access"), Files.look)
        wrappers |= dict.fromkeys(("listdir", "scandir"), Files.listing)
    for name, wrapper in wrappers.items():
        setattr(os, name, _Watched(getattr(os, name), wrapper))


def watch_writer(module: Any, name: str) -> None:
    setattr(module, name, _Watched(getattr(module, name), Files.save))


def of_this_rank() -> Files | None:
    return _files
