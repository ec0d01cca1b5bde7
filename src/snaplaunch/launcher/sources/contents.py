"""Choose the files and links of a release from the `env.*` keys."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn, did_you_mean
from snaplaunch.common.records import names_in
from snaplaunch.common.wording import some
from snaplaunch.config.schema import Settings
from snaplaunch.environments import probe
from snaplaunch.environments.packages import Packages, editable_warning
from snaplaunch.launcher.sources.gitignore import own_entries
from snaplaunch.release.freeze import Contents
from snaplaunch.release.mirrored import Mirrored
from snaplaunch.release.repository import commit_of
from snaplaunch.release.selection import Rules, select
from snaplaunch.runs.folder import Run, is_reserved

RELEASE_KEYS = (
    "project_path",
    "objects_to_copy",
    "packages_to_copy",
    "symlinks_to_create",
)
"""The `env.*` keys that the trials of a sweep must agree on, since they share one release."""


def contents_of(settings: Settings, packages: Packages | None) -> Contents:
    env = settings.env
    root = Path(env.project_path).resolve()
    if not root.is_dir():
        raise Refusal(f"env.project_path is {root}, which is not a folder.")
    linked = [linkable(root, name) for name in env.symlinks_to_create]
    only = env.objects_to_copy and [
        _inside(root, "objects_to_copy", name) for name in env.objects_to_copy
    ]
    outputs = [env.symlink_output, env.torch_extensions_dir]
    excluded = [path for path in outputs if path and Path(path).resolve() != root]
    excluded += [*own_entries(Path(settings.experiments_dir)), *_our_output_files()]
    limits = (env.max_release_mb, env.max_release_files)

    sent = Mirrored.for_launch(root)
    given = (list(sent.files), sent.uncommitted) if sent else None
    project = select(root, Rules(only, linked, excluded, *limits, given=given))
    added = {
        folder.name: select(folder, Rules(None, [], excluded, *limits), top_level=False)
        for folder in (_package_folder(name, root, packages) for name in env.packages_to_copy)
    }
    return Contents(project, commit_of(root), added, packages, sent)


def warn_about(contents: Contents, warn: Warn) -> None:
    for name in contents.project.displaced:
        warn(f"{name} is left out of the release, because a run folder needs that name for itself.")
    if keys := contents.project.key_files:
        warn(
            f"Left out of the release, as untracked files that may hold keys: {some(keys)}. If the "
            f"run needs one, have git track it, or link it: 'env.symlinks_to_create=[{keys[0]}]'."
        )
    if keys := contents.mirrored.key_files if contents.mirrored else []:
        warn(f"Not sent, as untracked files that may hold keys: {some(keys)}.")
    frozen = [str(tree.root) for tree in contents.trees.values()]
    if contents.packages and (live := contents.packages.unfrozen(frozen)):
        warn(editable_warning(live))


def _our_output_files() -> list[str]:
    """Return the files that this command's output goes to, as with `> nohup.out` or `| tee`."""

    def opened(pattern: str) -> Iterator[tuple[str, str]]:
        for link in glob.glob(f"/proc/{pattern}"):
            with suppress(OSError):
                yield link.split("/")[2], os.readlink(link)

    ours = [target for _, target in opened("self/fd/[12]")]
    pipes = {target for target in ours if target.startswith("pipe:")}
    readers = [pid for pid, target in opened("[0-9]*/fd/0") if target in pipes] if pipes else []
    theirs = [target for pid in readers for _, target in opened(f"{pid}/fd/*")]
    return [path for path in (*ours, *theirs) if os.path.isfile(path)]


def linkable(root: Path, typed: str) -> str:
    """Check an entry of `env.symlinks_to_create`, and return it relative to the project."""
    name = _inside(root, "symlinks_to_create", typed)
    if name == "." or is_reserved(name.split("/")[0]):
        raise Refusal(f"env.symlinks_to_create has {name}, a name that a run needs for itself.")
    return name


def link_changes(run: Run, root: Path, old: list[str], new: list[str]) -> dict[str, str | None]:
    """Map each symlink that `new` adds to its target, and each that it drops to None."""
    before, after = (
        {os.path.relpath(root / os.path.expanduser(name), root) for name in names}
        for names in (old, new)
    )
    changes: dict[str, str | None] = dict.fromkeys(before - after)
    for name in (linkable(root, path) for path in after - before):
        place = run.path / name
        if not place.is_symlink() and (place.is_file() or names_in(place)):
            raise Refusal(
                f"Cannot link {name}, because the run has its own {place}.",
                "Link only the files or folders that the run lacks.",
            )
        changes[name] = str(root / name)
    return changes


def _inside(root: Path, key: str, name: str) -> str:
    relative = os.path.relpath(root / os.path.expanduser(name), root)
    if relative.split("/")[0] == "..":
        raise Refusal(f"env.{key} has {name}, which is outside the project {root}.")
    if not os.path.lexists(root / relative):
        suggestion = did_you_mean(relative, os.listdir(root))
        raise Refusal(f"env.{key} has {name}, which is not in {root}.", suggestion)
    return relative


def _package_folder(name: str, root: Path, packages: Packages | None) -> Path:
    editable = packages.editable if packages else {}
    folder = Path(editable.get(probe.canonical(name)) or root / os.path.expanduser(name))
    if not folder.is_dir():
        raise Refusal(
            f"env.packages_to_copy has {name}, which is neither an editable package nor a folder.",
            did_you_mean(name, editable) or "Give the path of its checkout.",
        )
    return folder.resolve()
