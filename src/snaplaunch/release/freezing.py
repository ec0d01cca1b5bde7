"""Copy a release into a folder."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.release.manifest import Imports, Release
from snaplaunch.release.packages import Packages
from snaplaunch.release.repository import Repository
from snaplaunch.release.selection import Selection
from snaplaunch.runs.folder import META, Run, is_reserved
from snaplaunch.runs.storage import write_record

PACKAGE = Path(__file__).resolve().parent.parent
ADDED = f"{META}/editable"


def shipped(name: str) -> Path:
    """`configs` or `infra`: inside the package once it is installed, beside it in a checkout."""
    places = (PACKAGE / name, PACKAGE.parent / name, PACKAGE.parent.parent / name)
    return next(place for place in places if place.is_dir())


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
    sources = _own_files()
    for prefix, tree in trees.items():
        sources |= {prefix + name: f"{tree.root}/{name}" for name in tree.files}
    symlinks = {
        prefix + name: target
        for prefix, tree in trees.items()
        for name, target in tree.symlinks.items()
    }

    for parent in {os.path.dirname(name) for name in (*sources, *symlinks)}:
        (folder.path / parent).mkdir(parents=True, exist_ok=True)
    hashes = {name: _copy(source, f"{folder.path}/{name}") for name, source in sources.items()}
    for name, target in symlinks.items():
        (folder.path / name).symlink_to(target)

    release = Release(
        str(project.root), contents.commit, project.uncommitted, _imports(trees), symlinks, hashes
    )
    write_record(folder.release_file, release, durable=False)
    if contents.packages:
        write_record(folder.packages_file, contents.packages, durable=False)
    if project.uncommitted:
        folder.diff_file.write_bytes(Repository(project.root).diff())


def share(sweep: Run, trial: Run) -> None:
    """Give a trial its sweep's release, through links that survive a move of the sweep."""
    for name in os.listdir(sweep.path):
        if not is_reserved(name) and not name.startswith(".partial-"):
            (trial.path / name).symlink_to(f"../../{name}")
    for shared in (trial.code, trial.release_file):
        shared.symlink_to(f"../../../{META}/{shared.name}")


def _own_files() -> dict[str, str]:
    """snaplaunch itself, so that an upgrade cannot change a queued job."""
    files: dict[str, str] = {}
    for prefix, top in {
        "": PACKAGE,
        "configs": shipped("configs"),
        "infra": shipped("infra"),
    }.items():
        for folder, children, names in os.walk(top):
            children[:] = [child for child in children if child != "__pycache__"]
            inside = os.path.normpath(
                f"{META}/code/snaplaunch/{prefix}/{os.path.relpath(folder, top)}"
            )
            files |= {f"{inside}/{name}": f"{folder}/{name}" for name in names}
    return files


def _copy(source: str, target: str) -> str:
    """Copy a file read-only, and hash the very bytes that were written."""
    digest = hashlib.sha256()
    with open(source, "rb", buffering=0) as reader:
        mode = os.fstat(reader.fileno()).st_mode & 0o555 | 0o400
        with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as writer:
            while block := reader.read(1 << 16):
                digest.update(block)
                writer.write(block)
    return digest.hexdigest()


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
