"""Bring the mirror of a checkout up to date: `send` runs here, and `receive` there.

Files travel as they are on disk, so that no setting of git can change their bytes. git's objects
travel too, so that the mirror is at the same commit. A file there is replaced or deleted only if
it holds what was once sent, or what git has.
"""

import functools
import json
import os
import shutil
import signal
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole, write_record
from snaplaunch.common.wording import some
from snaplaunch.release.manifest import file_hash
from snaplaunch.release.mirrored import LINK, Mirrored
from snaplaunch.release.repository import Repository
from snaplaunch.release.selection import Rules, select
from snaplaunch.remote.channel import Channel

_SETTLED_NS = 2e9  # a younger file could change again and keep its time


@dataclass(frozen=True)
class _Needs:
    files: list[str]
    has_commit: bool
    commits: list[str]  # some that it has
    is_first: bool


@dataclass(frozen=True)
class _Parcel:
    """What the files that follow do not say."""

    modes: list[int]
    shallow: list[str]  # the commits whose parents the checkout lacks


@dataclass(frozen=True)
class _Hashes:
    known: dict[str, str] = field(default_factory=dict)  # by a file's inode, size and times


def send(top: Path, channel: Channel) -> Mirrored:
    here = Repository(top)
    if (commit := here.commit()) is None:
        raise Refusal("A remote mirrors a commit and the edits since, so commit once first.")
    way_out = "No key raises that limit for --on. Add them to .gitignore, and keep them there."
    chosen = select(top, Rules(way_out=way_out, takes_ignored=False), top_level=False)

    def leaves(name: str) -> bool:  # such a link is sent as the file that it leads to
        target = os.readlink(top / name)
        inside = os.path.normpath(os.path.join(os.path.dirname(name), target))
        return name in chosen.files and inside not in chosen.files

    files = _entries(top, [*chosen.files, *chosen.symlinks])
    for name in [name for name in files if files[name].startswith(LINK) and leaves(name)]:
        files[name] = _entry((top / name).resolve())
    channel.send(sent := Mirrored(commit, files, chosen.uncommitted, chosen.key_files))

    needs = channel.receive(_Needs)
    found = here.git("cat-file", "--batch-check=%(objectname)", given=_lines(needs.commits))
    shared = [line for line in found.decode().splitlines() if line in needs.commits]
    if needs.is_first and needs.commits and not shared:
        raise Refusal(
            "The folder there is a git checkout that has no commit in common with this one.",
            "Choose another folder or, if it is this project's, run `git fetch` here first.",
        )
    plain = [top / name for name in needs.files if not files[name].startswith(LINK)]
    shallow = _shallow_file(here)
    boundary = shallow.read_text().split() if shallow.exists() else []
    channel.send(_Parcel([stat.S_IMODE(path.stat().st_mode) for path in plain], boundary))
    for path in plain:
        with path.open("rb") as file:
            channel.send_file(file)
    if not needs.has_commit:
        _send_objects(here, commit, shared, channel)
    return sent


def _send_objects(here: Repository, commit: str, shared: list[str], channel: Channel) -> None:
    with tempfile.TemporaryDirectory(dir=here.own_folder()) as folder:
        wanted = _lines([commit, *(f"^{known}" for known in shared)])
        here.git("pack-objects", "--revs", "-q", f"{folder}/new", given=wanted)
        for pack in Path(folder).glob("*.pack"):
            with pack.open("rb") as file:
                channel.send_file(file)


def receive(top: Path, channel: Channel) -> None:
    mirror = _Mirror(top, channel.receive(Mirrored))
    needs = mirror.needs()
    channel.send(needs)
    parcel = channel.receive(_Parcel)
    with tempfile.TemporaryDirectory(dir=mirror.own) as folder:
        staged, modes = {}, iter(parcel.modes)
        for number, name in enumerate(needs.files):
            path = staged[name] = Path(folder, str(number))
            if (entry := mirror.wanted.files[name]).startswith(LINK):
                path.symlink_to(entry.removeprefix(LINK))
                continue
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, next(modes) | 0o600), "wb") as file:
                file.writelines(channel.receive_file())
            if _entry(path) != entry:
                raise Refusal(f"{name} changed while it was sent. Try again.")
        if not needs.has_commit:
            with (pack := Path(folder, "pack")).open("wb") as file:
                file.writelines(channel.receive_file())
            mirror.add_objects(pack, parcel.shallow)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # all has come, so a cut must not stop this
        mirror.update(staged)


class _Mirror:
    def __init__(self, top: Path, wanted: Mirrored) -> None:
        self.top, self.wanted, self._git = top, wanted, Repository(top)
        if not (top / ".git").exists():
            kind = ["--object-format=sha256"] if len(wanted.commit) == 64 else []
            self._git.git("init", "--quiet", *kind)
        self.own = self._git.own_folder()
        self._log = self.own / "sent.jsonl"  # every version of every file that was sent
        self._sent: set[tuple[str, str]] = set()
        for line in self._log.read_bytes().splitlines() if self._log.exists() else ():
            with suppress(ValueError):  # a line that a full disk has cut short
                self._sent.update(json.loads(line).items())
        self._head, self._stale = self._git.commit(), set[str]()

    @functools.cached_property
    def _in_git(self) -> set[str]:
        """The files that are as they were committed. git does not look at all tracked files."""
        listed = self._git.git("ls-files", "-v", "-z").split(b"\0")
        watched = {os.fsdecode(line[2:]) for line in listed if line.startswith(b"H ")}
        return watched - set(self._git.edited())

    def needs(self) -> _Needs:
        wanted, names = self.wanted, {*self.wanted.files, *(name for name, _ in self._sent)}
        is_known = self._sent and self._head == wanted.commit
        found = _entries(self.top, names if is_known else names | self._in_git)
        # A name below one of our links leads to another name's file.
        links = tuple(f"{name}/" for name, entry in found.items() if entry.startswith(LINK))
        found = {name: entry for name, entry in found.items() if not name.startswith(links)}
        differing = [name for name, entry in found.items() if entry != wanted.files.get(name)]
        theirs = {
            name
            for name in differing
            if (name, found[name]) not in self._sent and name not in self._in_git
        }
        self._stale = {name for name in differing if name not in wanted.files} - theirs
        files = [name for name, entry in wanted.files.items() if found.get(name) != entry]
        in_the_way = {other for name in files for other in self._in_the_way(name)} - self._stale
        if clashes := sorted(theirs & wanted.files.keys() | in_the_way):
            raise Refusal(
                f"These were made or edited in {self.top} on the cluster: {some(clashes)}.",
                "Nothing was changed. Copy them to your checkout, or move them away there.",
            )
        newest = ("--sort=-committerdate", "--count=200", "--format=%(objectname)")
        commits = [*filter(None, [self._head]), *self._git.lines("for-each-ref", *newest)]
        return _Needs(files, self._has(wanted.commit), commits, is_first=not self._sent)

    def _in_the_way(self, name: str) -> Iterator[str]:
        """Yield what keeps a file from its place: a file for its folder, or a folder's content."""
        for folder in map(str, Path(name).parents):
            is_no_folder = os.path.lexists(self.top / folder) and not (self.top / folder).is_dir()
            if is_no_folder or folder in self._stale:
                yield folder
                return
        if (self.top / name).is_dir() and not (self.top / name).is_symlink():
            for path in (self.top / name).rglob("*"):
                if (path.is_symlink() or not path.is_dir()) and path.parent.name != "__pycache__":
                    yield str(path.relative_to(self.top))

    def _has(self, commit: str) -> bool:
        return commit == self._head or b"missing" not in self._git.git(
            "cat-file", "--batch-check", given=_lines([commit])
        )

    def add_objects(self, pack: Path, shallow: list[str]) -> None:
        if new := [commit for commit in shallow if not self._has(commit)]:
            with _shallow_file(self._git).open("ab") as file:
                file.write(_lines(new))
        with pack.open("rb") as file:
            command = ["git", "index-pack", "--stdin"]
            if subprocess.call(command, cwd=self.top, stdin=file, stdout=subprocess.DEVNULL):
                raise Refusal(f"git could not store the commits in {self.top}.")

    def update(self, staged: dict[str, Path]) -> None:
        wanted = self.wanted
        if new := dict(wanted.files.items() - self._sent):
            with self._log.open("a") as log:
                log.write(f"\n{json.dumps(new)}")
        if self._head != wanted.commit:
            # Runs borrow these objects, and a commit that was made there must stay too.
            for commit in filter(None, [self._head, wanted.commit]):
                self._git.git("update-ref", f"refs/snaplaunch/{commit}", commit)
            self._git.git("update-ref", "--no-deref", "HEAD", wanted.commit)
        for name in [name for name in staged if os.path.basename(name) == ".gitignore"]:
            self._place(staged.pop(name), name)
        self._remove_stale()
        for name, path in staged.items():
            self._place(path, name)
        before = read_if_whole(Mirrored.file_in(self.top), Mirrored)  # of the last whole update
        if {self._head, before and before.commit} != {wanted.commit}:
            self._git.git("reset", "--quiet", "--mixed")
        write_record(Mirrored.file_in(self.top), wanted, durable=False)

    def _place(self, staged: Path, name: str) -> None:
        for other in self._stale.intersection(self._in_the_way(name)):
            (self.top / other).unlink()
            self._stale.remove(other)
        target = self.top / name
        if target.is_dir() and not target.is_symlink() and not any(self._in_the_way(name)):
            shutil.rmtree(target)  # it holds only Python's caches
        target.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(target)

    def _remove_stale(self) -> None:
        """Delete what the checkout no longer has, unless git now ignores it."""
        top = self.top.resolve()  # what lies behind a link of theirs is not the mirror's
        own = {name for name in self._stale if (top / name).parent.resolve() == (top / name).parent}
        for name in own - set(self._git.ignored(own)):
            self._stale.remove(name)
            (self.top / name).unlink(missing_ok=True)
            with suppress(OSError):
                os.removedirs((self.top / name).parent)


def _entries(top: Path, names: Iterable[str]) -> dict[str, str]:
    """Describe the files and links among `names`. Only those that have changed are read."""
    cache = Repository(top).own_folder() / "hashes.json"
    before = (read_if_whole(cache, _Hashes) or _Hashes()).known
    after, entries = dict[str, str](), dict[str, str]()
    settled = time.time_ns() - _SETTLED_NS
    for name in sorted(names):
        with suppress(FileNotFoundError, NotADirectoryError):
            info = os.lstat(f"{top}/{name}")
            if stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
                key = f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"
                entries[name] = before.get(key) or _entry(top / name)
                after |= {key: entries[name]} if info.st_ctime_ns < settled else {}
    if after != before:
        write_record(cache, _Hashes(after), durable=False)
    return entries


def _entry(path: Path) -> str:
    if path.is_symlink():
        return LINK + os.readlink(path)
    return f"{'program' if path.stat().st_mode & 0o100 else 'file'} {file_hash(path)}"


def _shallow_file(repository: Repository) -> Path:
    return repository.own_folder(shared=True).with_name("shallow")


def _lines(words: Iterable[str]) -> bytes:
    return "".join(f"{word}\n" for word in words).encode()
