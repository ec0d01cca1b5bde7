"""Copy a release into a folder."""

import os
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.records import encode_record
from snaplaunch.release.manifest import Imports, Release, copy, make_folders
from snaplaunch.release.own_code import freeze_own_code
from snaplaunch.release.packages import Packages
from snaplaunch.release.selection import Repository, Selection
from snaplaunch.runs.folder import META, Run

ADDED = f"{META}/editable"


@dataclass(frozen=True)
class Contents:
    """Everything that goes into a release."""

    project: Selection
    commit: str | None
    added: dict[str, Selection]  # other editable packages, by name
    packages: Packages | None  # None until the job has found its interpreter


def freeze(contents: Contents, folder: Run) -> None:
    project = contents.project
    trees = {"": project} | {f"{ADDED}/{name}/": tree for name, tree in contents.added.items()}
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

    imports = _imports(trees)
    release = Release(
        str(project.root),
        contents.commit,
        project.uncommitted,
        imports,
        symlinks,
        own | hashes,
        prepares=True,
    )
    folder.release_file.write_text(encode_record(release))
    if contents.packages:
        folder.packages_file.write_text(encode_record(contents.packages))
    repository = Repository(project.root)
    if contents.commit:
        repository.write_stand_in(folder.git, contents.commit, has_all_files=project.is_whole)
    if project.uncommitted:
        folder.diff_file.touch(0o600)  # some of the edited files may be private
        folder.diff_file.write_bytes(repository.diff())


def _source_of(name: str, folders: dict[str, str]) -> str | None:
    """The live folder that a folder of the release comes from. Ours come from none."""
    prefix = "/".join(name.split("/")[:3]) if name.split("/")[0] == META else ""
    return f"{folders[prefix]}/{name.removeprefix(prefix)}" if prefix in folders else None


def import_roots(root: Path) -> list[Path]:
    """Where a project keeps its top-level modules."""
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
