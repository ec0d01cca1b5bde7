"""Choose the files of a release, as git and the `env.*` keys say."""

import functools
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.common import wording
from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import PARTIAL
from snaplaunch.release.repository import Repository, checkout_root
from snaplaunch.runs.folder import META, is_reserved

_NEVER = {".git", "__pycache__"}
_MARKERS = ("pyvenv.cfg", "conda-meta", META)  # a folder with one of these is not source
_KEY_FILE = re.compile(
    r"(^|/)(\.env(rc|\.[^/]*)?|[^/]*\.(env|pem|key|p12|pfx|ppk|keytab)|id_(rsa|dsa|ecdsa|ed25519)\w*"
    r"|[._]netrc|\.(pypirc|npmrc|pgpass|s3cfg|git-credentials)|(credentials|kaggle)\.json"
    r"|\.(ssh|aws|gnupg)/.*)$"
)
_LOGS = (".log", ".out", ".err")  # an untracked one is no change to the code
_IMPORTABLE = (".py", ".so", ".pyd")


@dataclass(frozen=True)
class Rules:
    """What the `env.*` keys say about a release."""

    only: list[str] | None = None
    linked: list[str] = field(default_factory=list)
    # Our outputs, absolute; tracked files are kept.
    excluded: list[str] = field(default_factory=list)
    max_megabytes: float = 1000
    max_files: int = 100_000
    way_out: str = (  # of those limits
        "Add them to .gitignore or env.symlinks_to_create, or list code in env.objects_to_copy."
    )
    takes_ignored: bool = True  # the extensions and generated modules that packages need
    # The files and their uncommitted changes, if they are not for this checkout's git to list.
    given: tuple[list[str], list[str]] | None = None


@dataclass(frozen=True)
class Selection:
    root: Path
    files: dict[str, int]  # sizes, by path relative to the root
    symlinks: dict[str, str]
    uncommitted: list[str]
    displaced: list[str]  # top-level names that a run folder needs for itself
    key_files: list[str]  # left out, because they are untracked and named like keys
    is_whole: bool  # whether it covers a whole git checkout

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def holds(self, path: str) -> bool:
        """Whether `path` will exist in the release, as a file, a folder or behind a symlink."""
        return path in self.files or path in self._folders or _under(path, self.symlinks)

    @functools.cached_property
    def _folders(self) -> set[str]:
        parents = {os.path.dirname(name) for name in (*self.files, *self.symlinks)}
        return {
            ".",
            *(str(folder) for name in map(Path, parents) for folder in (name, *name.parents)),
        }


def select(root: Path, rules: Rules, *, top_level: bool = True) -> Selection:
    """Select the files to release from `root`. `top_level` is false for an added package."""
    tree = _Tree(root, rules)
    repository = Repository.around(root)
    if rules.given:
        names, changed = tree.as_given(*rules.given)
    else:
        names, changed = tree.by_git("") if repository else ([], [])
    if rules.only is not None:
        names = [name for entry in rules.only for name in tree.walk(entry, set(names))]
    elif not names:  # outside git, or in a folder that git ignores
        names = list(tree.walk("", set()))

    displaced = {top for name in names if top_level and is_reserved(top := name.split("/")[0])}
    files, folders = tree.measure(name for name in names if name.split("/")[0] not in displaced)
    symlinks = {name: _link_target(root, name, files) for name in folders}
    symlinks |= {name: str(root / name) for name in rules.linked}

    def matters(name: str) -> bool:  # a deleted file is a change too
        return rules.only is None or _under(name, rules.only) or "." in rules.only

    uncommitted = [
        name for name in changed if matters(name) and name.split("/")[0] not in displaced
    ]
    return Selection(
        root,
        files,
        symlinks,
        uncommitted=sorted(set(uncommitted)),
        displaced=sorted(displaced),
        key_files=sorted(name for name in tree.key_files - files.keys() if matters(name)),
        is_whole=rules.only is None and checkout_root(root) == root,
    )


class _Tree:
    def __init__(self, root: Path, rules: Rules) -> None:
        self.root, self.rules = root, rules
        excluded = (Path(path).resolve() for path in rules.excluded)
        self.outputs = {os.path.relpath(path, root) for path in excluded}
        self.key_files: set[str] = set()
        self.is_source = functools.cache(self._is_source)

    def _is_source(self, folder: str) -> bool:
        if not folder:
            return True
        parent, _, name = folder.rpartition("/")
        if name in _NEVER or folder in self.rules.linked or not self.is_source(parent):
            return False
        return not any(os.path.lexists(f"{self.root}/{folder}/{marker}") for marker in _MARKERS)

    def admits(self, name: str) -> bool:
        return name not in self.rules.linked and self.is_source(name.rpartition("/")[0])

    def is_output(self, name: str) -> bool:
        return _under(name, self.outputs) or f"/{PARTIAL}" in f"/{name}"

    def admits_untracked(self, name: str) -> bool:
        if self.is_output(name):
            return False
        if self.admits(name) and _KEY_FILE.search(name):
            self.key_files.add(name)
            return False
        return self.admits(name)

    def by_git(self, prefix: str) -> tuple[list[str], list[str]]:
        """Return the names to release by git's rules, and those with uncommitted changes."""
        repository = Repository(self.root / prefix)
        tracked = [prefix + name for name in repository.tracked()]
        untracked = (prefix + name for name in repository.untracked())
        # A name that ends in a slash is a repository, and may be a live run.
        new = [name.rstrip("/") for name in untracked if self.admits_untracked(name)]
        names = list(filter(self.admits, dict.fromkeys([*tracked, *new])))
        changed = []
        if repository.commit():
            edited = filter(self.admits, (prefix + name for name in repository.edited()))
            changed = [*edited, *(name for name in new if not name.endswith(_LOGS))]
        for name in [name for name in names if os.path.lexists(f"{self.root}/{name}/.git")]:
            if not (self.root / name).is_symlink():  # a submodule, or a repository inside this one
                names += self.by_git(f"{name}/")[0] if self.is_source(name) else []
        return [*names, *self._ignored_importables(names)], changed

    def as_given(self, given: list[str], changed: list[str]) -> tuple[list[str], list[str]]:
        """Return these names, with the importable files that were built here and git ignores."""
        names = list(filter(self.admits, given))
        names += Repository(self.root).ignored(self._ignored_importables(names))
        return names, list(filter(self.admits, changed))

    def _ignored_importables(self, names: Sequence[str]) -> Iterator[str]:
        """Yield the git-ignored extensions and generated modules inside the released packages."""
        known, key_files = set(names), set(self.key_files)
        packages = {os.path.dirname(name) for name in names if name.endswith("/__init__.py")}
        for package in packages if self.rules.takes_ignored else ():
            if os.path.dirname(package) not in packages:
                for name in self.walk(package, known):
                    if name not in known and name.endswith(_IMPORTABLE):
                        yield name
        self.key_files = key_files  # those that git ignores need no warning

    def walk(self, name: str, tracked: set[str]) -> Iterator[str]:
        name = "" if name == "." else name
        path = self.root / name
        if not os.path.lexists(path):
            return
        if name and (path.is_symlink() or not path.is_dir()):
            yield from [name] if self.admits(name) else []
            return
        pending = [name]
        while pending:
            folder = pending.pop()
            if not self.is_source(folder):
                continue
            if self.is_output(folder):  # it may be large, and only its tracked files are wanted
                yield from (
                    file for file in sorted(tracked) if _under(file, [folder]) and self.admits(file)
                )
                continue
            for entry in os.scandir(self.root / folder):
                child = f"{folder}/{entry.name}".lstrip("/")
                if entry.is_dir(follow_symlinks=False):
                    pending.append(child)
                elif entry.name in _NEVER or not self.admits(child):
                    continue
                elif child in tracked or self.admits_untracked(child):
                    yield child

    def measure(self, names: Iterable[str]) -> tuple[dict[str, int], list[str]]:
        """Return the sizes of the files, and the symlinks that do not lead to a file."""
        files, folders = {}, []
        for name in dict.fromkeys(names):
            path = f"{self.root}/{name}"
            try:
                info = os.stat(path)
            except OSError:
                info = None
            if info and stat.S_ISREG(info.st_mode):
                files[name] = info.st_size
                if len(files) > self.rules.max_files:
                    raise _too_large(files, self.rules)
            elif os.path.islink(path):
                folders.append(name)
        if sum(files.values()) > self.rules.max_megabytes * 1e6:
            raise _too_large(files, self.rules)
        return files, folders


def _under(name: str, folders: Iterable[str]) -> bool:
    return any(name == folder or name.startswith(f"{folder}/") for folder in folders)


def _link_target(root: Path, name: str, files: Iterable[str]) -> str:
    """Return a symlink's target in the release: relative for a released folder, else absolute."""
    target = os.path.realpath(root / name)
    inside = os.path.relpath(target, root)
    if inside == "." or any(file.startswith(f"{inside}/") for file in files):
        return os.path.relpath(target, (root / name).parent)
    return target


def _too_large(files: dict[str, int], rules: Rules) -> Refusal:
    too_many = len(files) > rules.max_files
    weights: Counter[str] = Counter()
    for name, size in files.items():
        parts = name.split("/")
        weights["/".join(parts[: 1 if too_many else 2])] += 1 if too_many else size
    if too_many:
        cause = f"The release has over {rules.max_files:,} files (env.max_release_files)."
    else:
        total = wording.size(sum(files.values()))
        cause = f"The release is {total}, over {rules.max_megabytes:g} MB (env.max_release_mb)."
    largest = (
        f"  {wording.count(weight, 'file') if too_many else wording.size(weight):>14}  {name}"
        for name, weight in weights.most_common(5)
    )
    return Refusal(
        f"{cause} Its largest paths:",
        *largest,
        rules.way_out,
    )
