"""`code_from`: plan the copy of the old release, and warn of what will differ."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole
from snaplaunch.common.wording import some
from snaplaunch.config.overrides import Override
from snaplaunch.config.schema import RESUMABLE, Settings
from snaplaunch.config.tree import under
from snaplaunch.environments import packages
from snaplaunch.launcher import Warn
from snaplaunch.launcher.contents import RELEASE_KEYS, link_changes
from snaplaunch.launcher.interpreters import packages_of
from snaplaunch.launcher.reuse.lineage import Lineage
from snaplaunch.launcher.source import FrozenRelease
from snaplaunch.release.freeze import ReleaseCopy
from snaplaunch.release.manifest import read_release
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import JobSpec

_OF_THE_LOOP = ("training", "model", "dataset")


def copy_of_release(source: FrozenRelease, old: Settings, new: Settings, warn: Warn) -> ReleaseCopy:
    root, release = source.run.release_root(), read_release(source.run)
    for key in RELEASE_KEYS:
        if key != "symlinks_to_create" and getattr(old.env, key) != getattr(new.env, key):
            raise Refusal(f"code_from takes the release as it is, so env.{key} cannot change.")
    has = list(release.symlinks)
    changes = link_changes(root, source.project, has, [*has, *new.env.symlinks_to_create])
    links = {name: target for name, target in changes.items() if target}
    imports = replace(release.imports, linked=[*release.imports.linked, *links.values()])
    release = replace(release, symlinks=release.symlinks | links, imports=imports)
    now = packages_of(source.interpreter(new, warn))
    before = read_if_whole(root.packages_file, packages.Packages)
    if before and now and (changed := packages.differences(before, now)):
        warn(f"the packages are not those that {root.path.name} had: {some(changed)}.")
    warn_of_broken_links(root, release.symlinks, warn)
    if not (code := root.frozen_code).is_reusable:
        warn(
            f"{root.path.name} is of snaplaunch {code.version}, "
            "so its code gets today's snaplaunch."
        )
    return ReleaseCopy(root, release, now, new.allow_changed_release)


def warn_of_broken_links(root: Run, links: Iterable[str], warn: Warn) -> None:
    paths = {name: root.path / name for name in links}
    if broken := [name for name, path in paths.items() if path.is_symlink() and not path.exists()]:
        warn(f"what the release links to is gone: {some(broken)}.")


def warn_about_rerun(
    lineage: Lineage, typed: Sequence[Override], planned: JobSpec, warn: Warn
) -> None:
    """Warn about a script's rerun: a dropped `after_run`, or keys that change no argument."""
    old = catalog.runs_in(lineage.code_from)[0] if lineage.code_from else None
    spec = old and read_if_whole(old.spec_file, JobSpec)
    if not old or not spec or planned.built_in or planned.arguments[:1] != spec.arguments[:1]:
        return
    if (parent := old.identity().after) and not lineage.after:
        warn(f"{old.path.name} followed another run. For that again, add after_run={parent.path}.")
    keys = [
        override.key
        for override in typed
        if under(override.key, _OF_THE_LOOP) and not under(override.key, RESUMABLE)
    ]
    if keys and planned.arguments == spec.arguments:
        warn(
            f"the script's arguments stay the same, so {some(keys)} reaches it only if it reads "
            "the run's config, as a Session does. Give its own arguments after --."
        )
