"""`env.freeze_packages`: clones of a virtual or conda environment, made of hard links.

pip, uv and conda replace a file and never write into it, so a link keeps the old one. A clone is
named after the environment's state, and all runs that were launched in that state share it.
"""

import errno
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.paths import with_paths_moved
from snaplaunch.common.records import (
    abandoned_in,
    discard,
    hidden_twin,
    names_in,
    read_if_whole,
    write_record,
)
from snaplaunch.common.terminal import with_progress
from snaplaunch.common.wording import count, os_error, size, some
from snaplaunch.environments import probe
from snaplaunch.environments.listing import Listing, stamp, time_in
from snaplaunch.runs.spec import Clone, JobSpec
from snaplaunch.runs.variables import IMPORT_GUARD_PATH

STORE = ".snaplaunch-packages"
_RECORD = ".snaplaunch/files.json"  # the clone's own files
_SIGNS = ".snaplaunch/signs.json"  # stamps of the few paths that reveal any change
_USERS = ".snaplaunch/users"
_NOT_CLONED = {"envs", "pkgs", ".lock", ".snaplaunch"}  # conda keeps other environments there
_WRITTEN_IN_PLACE = re.compile(r"bin/[^/]+|pyvenv\.cfg|conda-meta/history|.*\.pth")
# A .pth line that finds the import guard if a script replaced PYTHONPATH, or `-I` or `-E` hides it.
_FIND_IMPORT_GUARD = (
    "import os, sys; "
    f"sys.path[:0] = sorted({{*os.environ.get({IMPORT_GUARD_PATH!r}, '').split(':')}}"
    " - {'', *sys.path}, reverse=True)\n"
)
# Files that may be loaded.
_INSTALLED = re.compile(r"(lib\w*/|bin/|pyvenv\.cfg)(?!.*\.(log|lock)$)")
_LONGEST_TEXT = 1 << 20
_LONGEST_SHEBANG = 127
_INSTALL_SECONDS = 600  # an install left unfinished for longer counts as abandoned
_LAUNCH_SECONDS = 600
_NO_LINK = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)


@dataclass(frozen=True)
class _Stamps:
    """The size and modification time of each file, as in `Listing`."""

    stamps: dict[str, str]


@functools.cache
def _listing_at_launch(prefix: Path) -> Listing:
    return Listing(prefix, _NOT_CLONED)


def _name_at_launch(prefix: Path) -> str:
    listing = _listing_at_launch(prefix)
    return f"{prefix.resolve().name.lstrip('.')}-{listing.digest(listing.inodes)}"


def _is_environment(prefix: Path) -> bool:
    return (prefix / "pyvenv.cfg").is_file() or (prefix / "conda-meta").is_dir()


def prefix_of(python: str) -> Path:
    prefix = Path(python).parent.parent
    if not os.path.isabs(python):
        raise Refusal(
            "env.freeze_packages must know the environment at the launch, before "
            "env.before_train_commands have run.",
            "Name its interpreter too: env.python_bin=/path/to/env/bin/python",
        )
    if not _is_environment(prefix):
        raise Refusal(
            f"env.freeze_packages needs a virtual or conda environment, and {python} is in none.",
            "Name the interpreter of one with env.python_bin=PATH.",
        )
    return prefix


@functools.cache
def obstacle(python: str, project: Path, experiments_dir: Path) -> str | None:
    """Return why the interpreter's environment cannot be cloned with hard links, or None."""
    prefix = Path(python).parent.parent
    if not os.path.isabs(python):
        return "env.before_train_commands choose the interpreter, and env.python_bin names none"
    if not _is_environment(prefix):
        return f"{python} is in no virtual or conda environment"
    if os.geteuid() not in (0, prefix.stat().st_uid):
        return f"{prefix} is another user's, whose files cannot be linked"
    if not any(_can_link(prefix, store) for store in _stores(prefix, project, experiments_dir)):
        return f"there is no place for links on the file system of {prefix}"
    return None


def _stores(prefix: Path, project: Path, experiments_dir: Path) -> list[Path]:
    stores = [prefix.resolve().parent / STORE, experiments_dir / STORE]
    # Runs outlive a project's environment.
    return stores[::-1] if prefix.resolve().is_relative_to(project) else stores


@functools.cache
def plan(python: str, project: Path, experiments_dir: Path) -> Clone:
    """Return the clone for the environment's current state. It may not exist yet."""
    prefix = prefix_of(python)
    real, stores = prefix.resolve(), _stores(prefix, project, experiments_dir)
    now = time.time()
    signs = (path for store in stores for path in store.glob(f"[!.]*/{_SIGNS}"))
    for path in sorted(signs, key=os.path.getmtime, reverse=True):
        if _shows_no_change(path, prefix):
            return Clone(str(prefix), str(path.parents[1]), now)
    name = _name_at_launch(prefix)
    made = [store for store in stores if (store / name / _RECORD).exists()]
    linkable = [store for store in stores if _can_link(real, store)]
    return Clone(str(prefix), str([*made, *linkable, experiments_dir / STORE][0] / name), now)


def _shows_no_change(signs: Path, prefix: Path) -> bool:
    """Whether the environment still matches the stamps in a clone's signs file.

    A few are enough: replacing a file changes its folder, and an edit in place reaches the clone
    too.
    """
    if not signs.parents[1].name.startswith(f"{prefix.resolve().name.lstrip('.')}-"):
        return False
    with suppress(OSError, ValueError):
        recorded = json.loads(signs.read_bytes())["stamps"]
        return _have_stamps(prefix, recorded)
    return False


def _have_stamps(top: Path, stamps: dict[str, str]) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError):
        return all(stamp(os.stat(f"{top}/{name}")) == was for name, was in stamps.items())
    return False


def _can_link(prefix: Path, store: Path) -> bool:
    existing = next(folder for folder in (store, *store.parents) if folder.exists())
    return existing.stat().st_dev == prefix.stat().st_dev and os.access(existing, os.W_OK)


def describe(clone: Clone) -> str:
    if exists(clone):
        return f"frozen already, in {clone.path}"
    listing = _listing_at_launch(Path(clone.prefix))
    how = "linked" if _can_link(Path(clone.prefix), Path(clone.path).parent) else "copied"
    return f"{count(len(listing.stamps), 'file')}, {size(listing.size)}, {how} into {clone.path}"


def distributions_in(prefix: Path) -> set[str]:
    records = prefix.glob("lib*/python*/site-packages/*-info")
    return {probe.canonical(path.name.partition("-")[0]) for path in records}


def exists(clone: Clone) -> bool:
    return Path(clone.path, _RECORD).exists()


def usable(spec: JobSpec) -> JobSpec:
    """Return the spec to run here: under `auto`, with the live environment if the clone is gone."""
    clone = spec.clone
    if clone is None or not clone.is_optional or exists(clone):
        return spec
    return replace(
        spec, python=with_paths_moved(spec.python, {clone.path: clone.prefix}), clone=None
    )


def _can_be_made(clone: Clone) -> bool:
    """Whether the environment is still in the clone's state."""
    return Path(clone.path).name == _name_at_launch(Path(clone.prefix))


@dataclass(frozen=True)
class Damage:
    """How a clone differs from what a run was launched with."""

    clone: Clone
    files: list[str]  # the changed and missing ones; empty if the whole clone is gone

    def __str__(self) -> str:
        if not self.files:
            return f"The run's frozen packages are gone from {self.clone.path}."
        return (
            f"The frozen packages in {self.clone.path} are not as they were launched: "
            f"{some(self.files)}."
        )

    @property
    def is_repairable(self) -> bool:
        """Whether `provide` can make the clone again, since the environment has not changed."""
        return _can_be_made(self.clone)

    def stops(self, spec: JobSpec) -> bool:
        """Whether the run cannot train on the clone as it is."""
        return not (self.files and spec.allow_changed_release)


def damage(clone: Clone, *, quick: bool = False) -> Damage | None:
    """Compare a clone's files with their record, and return None if it is fit for use.

    With `quick`, skip that if none of its folders has changed since the last quick check.
    """
    top = Path(clone.path)
    if quick and _has_unchanged_folders(top):
        return None
    if (record := read_if_whole(top / _RECORD, _Stamps)) is None:
        return Damage(clone, [])
    now = Listing(top, _NOT_CLONED).stamps
    files = [
        f"{name} ({'changed' if name in now else 'missing'})"
        for name, was in record.stamps.items()
        if now.get(name) != was
        and not time_in(was) < time_in(now.get(name, "")) < clone.time
        and _INSTALLED.match(name)
    ]
    if quick and not files:
        with suppress(OSError):
            os.utime(top / _SIGNS)
    return Damage(clone, files) if files else None


def _has_unchanged_folders(top: Path) -> bool:
    with suppress(OSError, ValueError):
        checked, signs = (top / _SIGNS).stat().st_mtime_ns, json.loads((top / _SIGNS).read_bytes())
        folders = (name for name in signs["stamps"] if name.endswith("/"))
        return all(os.stat(f"{top}/{name}").st_mtime_ns <= checked for name in folders)
    return False


def provide(clone: Clone, warn: Warn, *, anew: bool = False) -> None:
    """Make the clone unless it exists. With `anew`, replace a damaged one."""
    prefix, target = Path(clone.prefix), Path(clone.path)
    try:
        if anew or not exists(clone):
            _make(clone, warn)
        elif (target / _SIGNS).exists() and not _shows_no_change(target / _SIGNS, prefix):
            with suppress(OSError):  # such as after Python has added a folder for its cache
                if _listing_at_launch.cache_info().currsize and _can_be_made(clone):
                    _write_signs(_listing_at_launch(prefix), target)
        for folder in target.glob("lib/python*/site-packages"):
            with suppress(OSError), (folder / "_snaplaunch_seal.pth").open("x") as file:
                file.write(_FIND_IMPORT_GUARD)
    except FileNotFoundError as error:
        raise _changing(prefix) from error
    except OSError as error:
        raise Refusal(f"Cannot freeze the packages of {prefix}: {os_error(error)}") from error


def _make(clone: Clone, warn: Warn) -> None:
    prefix, target = Path(clone.prefix), Path(clone.path)
    listing, draft, damaged = _listing_at_launch(prefix), hidden_twin(target), hidden_twin(target)
    _check_no_install(prefix, listing)
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), (target.parent / ".gitignore").open("x") as file:
        file.write("*\n")
    for leftover in abandoned_in(target.parent):
        discard(leftover)
    try:
        cloner = _Cloner(clone, draft, listing, warn)
        stamps = cloner.build()
        if not _is_as_listed(prefix, listing):
            raise _changing(prefix)
        (draft / _USERS).mkdir(parents=True)
        (draft / _USERS).chmod(0o1777)  # any user of the clone may register here
        write_record(draft / _RECORD, _Stamps(stamps))
        if not cloner.is_copying:
            _write_signs(listing, draft)
        if target.exists() and damage(clone):
            target.rename(damaged)
        try:
            draft.rename(target)
        except OSError:
            if not exists(clone):  # otherwise another launch has made it meanwhile
                raise
    finally:
        discard(draft)
        discard(damaged)


def _is_as_listed(prefix: Path, listing: Listing) -> bool:
    if _have_stamps(prefix, listing.folders):
        return True
    return Listing(prefix, _NOT_CLONED).stamps == listing.stamps  # perhaps only a cache is new


def _write_signs(listing: Listing, clone: Path) -> None:
    copied = filter(_WRITTEN_IN_PLACE.fullmatch, listing.stamps.keys() - set(listing.symlinks))
    signs = listing.folders | {name: listing.stamps[name] for name in copied}
    write_record(clone / _SIGNS, _Stamps(signs), durable=False)


def _changing(prefix: Path, sign: str = "") -> Refusal:
    return Refusal(
        f"Something is changing the packages of {prefix}{sign}, so they were not frozen.",
        "Launch again when the install has ended.",
    )


def _check_no_install(prefix: Path, listing: Listing) -> None:
    """Refuse during an install. pip renames the old version to ~NAME, and writes RECORD last."""
    for folder in listing.folders:
        is_unfinished = folder.endswith(".dist-info/") and f"{folder}RECORD" not in listing.stamps
        is_sign = is_unfinished or "-packages/~" in folder
        if is_sign and (prefix / folder).stat().st_ctime > time.time() - _INSTALL_SECONDS:
            raise _changing(prefix, f" (see {folder})")


@dataclass
class _Cloner:
    clone: Clone
    draft: Path
    listing: Listing
    warn: Warn
    is_copying: bool = False

    def build(self) -> dict[str, str]:
        """Fill the draft, and return the stamps of its files."""
        listing, prefix, stamps = self.listing, self.clone.prefix, dict(self.listing.stamps)
        for folder in (*listing.folders, *listing.caches):
            mode = os.stat(f"{prefix}/{folder}").st_mode
            os.mkdir(f"{self.draft}/{folder}", mode & 0o777 | 0o700)
        for name in listing.symlinks:
            target = self._target_of(name)
            os.symlink(target, f"{self.draft}/{name}")
            stamps[name] = f"0 {target}"
        files = listing.stamps.keys() - set(listing.symlinks)
        for name in list(filter(_WRITTEN_IN_PLACE.fullmatch, files)):
            if rewritten := self._rewrite(name):
                stamps[name] = rewritten
                files.remove(name)
        caches = [
            cache + name for cache in listing.caches for name in names_in(Path(prefix, cache))
        ]
        ordered = [*(name for name in listing.stamps if name in files), *caches]
        for name in with_progress(ordered, "Freezing packages"):
            try:
                os.link(f"{prefix}/{name}", f"{self.draft}/{name}")
            except OSError as error:
                if name in files:  # Python makes a missing cache again
                    stamps[name] = self._copy(name, error)
        return stamps

    def _target_of(self, name: str) -> str:
        """Return a symlink's target in the clone: relative if inside it, else absolute."""
        link = Path(self.clone.prefix, name)
        target = os.path.normpath(link.parent / link.readlink())
        is_inside = Path(target).is_relative_to(self.clone.prefix)
        return os.path.relpath(target, link.parent) if is_inside else target

    def _rewrite(self, name: str) -> str | None:
        """Copy a text file, with the environment's path replaced, and return its stamp.

        It is not linked, since a tool may write into it. Return None for a large or binary file.
        """
        source, target = Path(self.clone.prefix, name), self.draft / name
        if source.stat().st_size > _LONGEST_TEXT or b"\0" in (content := source.read_bytes()):
            return None
        target.write_bytes(os.fsencode(moved_script(os.fsdecode(content), self.clone)))
        shutil.copymode(source, target)
        return stamp(target.stat())

    def _copy(self, name: str, error: OSError) -> str:
        if error.errno not in _NO_LINK or self.clone.is_optional:
            raise error
        if not self.is_copying:
            self.is_copying = True
            self.warn(
                f"the packages cannot be linked ({error.strerror}), so they are copied. That takes "
                f"up to {size(self.listing.size)} in {count(len(self.listing.stamps), 'file')}, "
                "once for this state of the environment."
            )
        return stamp(os.stat(shutil.copy2(f"{self.clone.prefix}/{name}", self.draft / name)))


def moved_script(text: str, clone: Clone) -> str:
    """Rewrite a script of the environment to use the clone."""
    python = re.escape(clone.prefix) + r"(/bin/python[\d.]*)"
    quote = "['\"]?"
    start = re.match(rf"#!(?:/bin/sh\n'''exec' {quote}{python}.*\n' '''|{python})\n", text)
    if not start:
        return with_paths_moved(text, {clone.prefix: clone.path})
    moved = clone.path + (start[1] or start[2])
    if len(moved) < _LONGEST_SHEBANG and not re.search(r"\s", moved):
        return f"#!{moved}\n{text[start.end() :]}"
    # The kernel cannot run that shebang, but sh can. Python reads the sh lines as a string.
    return f"#!/bin/sh\n'''exec' {shlex.quote(moved)} \"$0\" \"$@\"\n' '''\n{text[start.end() :]}"


def note_user(clone: Clone, run: Path) -> None:
    """Record in the clone that a run relies on it, so that `gc` in any other folder knows."""
    with suppress(OSError):
        link = Path(clone.path, _USERS, hashlib.sha256(os.fsencode(run)).hexdigest()[:16])
        partial = hidden_twin(link)
        partial.symlink_to(run)
        partial.replace(link)


def users(clone: Path) -> list[Path]:
    return [(clone / _USERS / name).readlink() for name in names_in(clone / _USERS)]


def is_in_demand(clone: Path) -> bool:
    """Whether a launch may be about to use the clone, or the folder is not one of our clones."""
    try:
        return (clone / _USERS).stat().st_mtime > time.time() - _LAUNCH_SECONDS
    except OSError:
        return True
