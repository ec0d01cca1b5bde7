"""`code_from`: launch on an earlier run's release and config, and warn of what will differ."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.records import read_if_whole, read_record
from snaplaunch.common.wording import some
from snaplaunch.config.compose import Config, Recipe
from snaplaunch.config.files import read_frozen
from snaplaunch.config.overrides import Override
from snaplaunch.config.schema import RESUMABLE, Settings
from snaplaunch.config.tree import Tree, under
from snaplaunch.environments import packages
from snaplaunch.launcher.reuse.inheritance import Inheritance
from snaplaunch.launcher.reuse.lineage import Lineage
from snaplaunch.launcher.sources.code import FrozenRelease, Released
from snaplaunch.launcher.sources.contents import RELEASE_KEYS, link_changes
from snaplaunch.launcher.sources.interpreters import packages_of
from snaplaunch.release.freeze import ReleaseCopy
from snaplaunch.release.manifest import read_release
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import JobSpec

_OF_THE_LOOP = ("training", "model", "dataset")


@dataclass(frozen=True)
class CodeFrom:
    source: FrozenRelease
    inheritance: Inheritance

    @classmethod
    def of(
        cls, entry: Run, typed: Sequence[Override], words: Sequence[str], cwd: Path, warn: Warn
    ) -> "CodeFrom":
        first = catalog.first_configured(entry)
        recipe = replace(read_record(first.launch_file, Recipe), time=time.time())
        source = FrozenRelease.of(entry, recipe)
        released = _released(entry, read_frozen(first.config, whole=True))
        source = replace(source, code=source.code.in_a_copy, released=released)
        return cls(source, Inheritance.of(entry, source.composer, typed, words, cwd, warn))

    def release(self, new: Settings, warn: Warn) -> ReleaseCopy:
        """Plan the copy of the old release, for a run with these settings."""
        source, old = self.source, Config(self.inheritance.stored.tree).settings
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


def _released(entry: Run, config: Tree) -> Released:
    """Return the files and links that a copy of the release will hold, without the run's output."""
    release = read_release(entry)
    links = release.symlinks | dict.fromkeys(
        map(os.path.normpath, config["env"]["symlinks_to_create"]), ""
    )
    return Released(set(release.users_hashes), set(links))


def warn_of_broken_links(root: Run, links: Iterable[str], warn: Warn) -> None:
    paths = {name: root.path / name for name in links}
    if broken := [name for name, path in paths.items() if path.is_symlink() and not path.exists()]:
        warn(f"what the release links to is gone: {some(broken)}.")


def warn_about_rerun(
    lineage: Lineage, typed: Sequence[Override], planned: JobSpec, warn: Warn
) -> None:
    """Warn about a script's rerun: a dropped `after_run`, or keys that change no argument."""
    old = catalog.first_configured(lineage.code_from) if lineage.code_from else None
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
