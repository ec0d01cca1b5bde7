"""Copy a release into a folder."""

import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import encode_record
from snaplaunch.common.version import __version__
from snaplaunch.common.wording import count, size, some
from snaplaunch.environments.packages import Packages
from snaplaunch.release.manifest import Imports, Release, copy, make_folders
from snaplaunch.release.mirrored import Mirrored
from snaplaunch.release.own_code import freeze_own_code
from snaplaunch.release.repository import Repository
from snaplaunch.release.selection import Selection
from snaplaunch.runs.folder import META, Run

ADDED = f"{META}/editable"


@dataclass(frozen=True)
class Contents:
    """Everything that goes into a release."""

    project: Selection
    commit: str | None
    added: dict[str, Selection]  # other editable packages, by name
    packages: Packages | None  # None until the job has found its interpreter
    mirrored: Mirrored | None = None  # what `--on` has sent

    @property
    def trees(self) -> dict[str, Selection]:
        """The project and the added packages, by their path prefix in the release."""
        return {"": self.project} | {f"{ADDED}/{name}/": tree for name, tree in self.added.items()}

    @property
    def to_confirm(self) -> list[str]:
        """The edits that the user may not mean to freeze."""
        return self.project.uncommitted

    @property
    def description(self) -> str:
        trees = self.trees.values()
        files, total = sum(len(tree.files) for tree in trees), sum(tree.size for tree in trees)
        state = _state(self.commit, self.project.uncommitted)
        return f"{count(files, 'file')}, {size(total)}, from {self.project.root}{state}"

    def write(self, folder: Run) -> None:
        freeze(self, folder)


@dataclass(frozen=True)
class ReleaseCopy:
    """A copy of an earlier run's or sweep's release, for a new run that must not depend on it."""

    root: Run
    release: Release  # with the symlinks that the copy is to have
    packages: Packages | None
    may_differ: bool  # whether the files may differ from their hashes
    to_confirm: list[str] = field(default_factory=list)

    @property
    def description(self) -> str:
        files = count(len(self.release.users_hashes), "file")
        return (
            f"{files}, from {self.root.path}{_state(self.release.commit, self.release.uncommitted)}"
        )

    def write(self, folder: Run) -> None:
        root, release = self.root, self.release
        keeps_own_code = root.frozen_code.is_reusable
        wanted = release.hashes if keeps_own_code else release.users_hashes
        names = [name for name in wanted if (root.path / name).is_file()]
        make_folders(folder.path, [*names, *release.symlinks], lambda name: _if_there(root, name))
        hashes = {name: copy(root.path / name, folder.path / name) for name in names}
        changed = [name for name in wanted if hashes.get(name) != wanted[name]]
        if changed and not self.may_differ:
            raise Refusal(
                f"The release of {root.path.name} is not as it was launched: {some(changed)}.",
                "Restore the files, or take them as they are with allow_changed_release=true.",
            )
        for name, target in release.symlinks.items():
            (folder.path / name).symlink_to(target)
        hashes |= {} if keeps_own_code else freeze_own_code(folder)
        uncommitted = list(dict.fromkeys([*release.uncommitted, *changed]))
        release = replace(release, hashes=hashes, uncommitted=uncommitted)
        release = release if keeps_own_code else replace(release, version=__version__)
        folder.release_file.write_text(encode_record(release))
        if self.packages:
            folder.packages_file.write_text(encode_record(self.packages))
        if root.git.is_dir():
            shutil.copytree(root.git, folder.git, symlinks=True)
        if os.access(root.diff_file, os.R_OK):
            copy(root.diff_file, folder.diff_file)


def _if_there(root: Run, name: str) -> str | None:
    return str(root.path / name) if (root.path / name).is_dir() else None


def _state(commit: str | None, uncommitted: list[str]) -> str:
    at = f" at commit {commit[:7]}" if commit else ""
    return f"{at} with uncommitted changes" if uncommitted else at


def freeze(contents: Contents, folder: Run) -> None:
    project, trees = contents.project, contents.trees
    sources: dict[str, str] = {}
    for prefix, tree in trees.items():
        sources |= {prefix + name: f"{tree.root}/{name}" for name in tree.files}
    symlinks = {
        prefix + name: target
        for prefix, tree in trees.items()
        for name, target in tree.symlinks.items()
    }

    folders = {prefix.rstrip("/"): str(tree.root) for prefix, tree in trees.items()}
    own = freeze_own_code(folder)
    make_folders(folder.path, [*sources, *symlinks], lambda name: _source_of(name, folders))
    hashes = {name: copy(source, f"{folder.path}/{name}") for name, source in sources.items()}
    for name, target in symlinks.items():
        (folder.path / name).symlink_to(target)
    if contents.mirrored:
        contents.mirrored.check(project.root, contents.commit, hashes)

    imports = _imports(trees)
    release = Release(
        str(project.root),
        contents.commit,
        project.uncommitted,
        imports,
        symlinks,
        own | hashes,
        version=__version__,
    )
    folder.release_file.write_text(encode_record(release))
    if contents.packages:
        folder.packages_file.write_text(encode_record(contents.packages))
    repository = Repository(project.root)
    if contents.commit:
        repository.write_stub(folder.git, contents.commit, has_all_files=project.is_whole)
    if project.uncommitted:
        folder.diff_file.touch(0o600)  # some of the edited files may be private
        folder.diff_file.write_bytes(repository.diff())


def _source_of(name: str, folders: dict[str, str]) -> str | None:
    """Return the live folder that a release's folder was copied from, or None for one of ours."""
    prefix = "/".join(name.split("/")[:3]) if name.split("/")[0] == META else ""
    return f"{folders[prefix]}/{name.removeprefix(prefix)}" if prefix in folders else None


def import_roots(root: Path) -> list[Path]:
    """Return the folders that hold a project's top-level modules."""
    source = root / "src"
    return [source, root] if source.is_dir() and not (source / "__init__.py").exists() else [root]


def _imports(trees: dict[str, Selection]) -> Imports:
    first: list[str] = []
    last: list[str] = []
    for prefix, tree in trees.items():
        roots = [os.path.relpath(path, tree.root) for path in import_roots(tree.root)]
        # An installable project must win over an installed copy of itself. Any other must not
        # hide the libraries that it sees when it is run by hand.
        markers = ("pyproject.toml", "setup.py", "setup.cfg")
        installable = any((tree.root / marker).exists() for marker in markers)
        (first if installable else last).extend(prefix + root for root in roots)
    project = trees[""]
    linked = [target for target in project.symlinks.values() if os.path.isabs(target)]
    frozen = {str(tree.root): prefix or "." for prefix, tree in trees.items()}
    return Imports(frozen, first, last, linked)
