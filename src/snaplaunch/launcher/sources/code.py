"""Where a run's files and configs come from: the checkout, or a release that exists."""

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Warn
from snaplaunch.common.records import Unreadable, read_if_whole
from snaplaunch.config.compose import Composer, Config, Recipe
from snaplaunch.config.files import read_frozen
from snaplaunch.config.resolve import HOOKS, Context, absolute
from snaplaunch.config.schema import Settings
from snaplaunch.environments.packages import Interpreter
from snaplaunch.launcher.sources.contents import contents_of
from snaplaunch.launcher.sources.interpreters import (
    interpreter_of,
    kept_interpreter,
    packages_of,
    probed,
)
from snaplaunch.release.freeze import ADDED, Contents, import_roots
from snaplaunch.release.manifest import read_release
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.old_formats import TODAY, FrozenCode
from snaplaunch.runs.spec import JobSpec


@dataclass(frozen=True)
class CodeSource(ABC):
    """The files that a run is launched from.

    Paths are typed relative to `cwd`, but the ranks start at the top of `project`'s release.
    """

    cwd: Path
    project: Path
    top: Path  # where the files are now: the checkout or the release
    added: Sequence[Path]  # the folders of the release's other packages
    composer: Composer
    code: FrozenCode  # the snaplaunch that a new run gets

    @abstractmethod
    def holds(self, name: str) -> bool:
        """Whether the release has this path, which is relative to the project."""

    @property
    @abstractmethod
    def links(self) -> Mapping[str, str]:
        """The release's symlinks, with their targets."""

    @abstractmethod
    def replaces_folder(self, name: str, typed: str, frozen: str) -> bool:
        """Whether to rewrite the argument `typed`, which names a live folder, as `frozen`."""

    @abstractmethod
    def interpreter(self, settings: Settings, warn: Warn) -> Interpreter: ...

    def link_target(self, name: str) -> str | None:
        """Return where a path leads if it leaves the release through a link."""
        for link, target in self.links.items():
            if os.path.isabs(target) and Path(name).is_relative_to(link):
                return str(Path(target, os.path.relpath(name, link)))
        return None

    def _has_all_of(self, name: str) -> bool:
        """Whether a live folder is wholly in the release, and has more than dot files."""
        has_content = False
        for folder, folders, files in os.walk(self.project / name):
            folders[:] = [child for child in folders if child not in ("__pycache__", ".git")]
            held = [
                os.path.relpath(f"{folder}/{child}", self.project) for child in (*folders, *files)
            ]
            if not all(map(self.holds, held)):
                return False
            folders[:] = [
                child for child, path in zip(folders, held, strict=False) if path not in self.links
            ]
            has_content |= any(not file.startswith(".") for file in files)
        return has_content

    def on_disk(self, typed: str) -> Path:
        """Return where to read a typed path: below `top` if it is released, else as typed."""
        name = self.in_project(typed)
        return self.top / name if name and self.holds(name) else absolute(typed, self.cwd)

    def in_project(self, typed: str) -> str | None:
        path = absolute(typed, self.cwd)
        for candidate in (path, path.parent.resolve() / path.name):
            if candidate.is_relative_to(self.project):
                return str(candidate.relative_to(self.project))
        return None


@dataclass(frozen=True)
class Checkout(CodeSource):
    """The live checkout. `contents` is the part of it that will be frozen."""

    contents: Contents

    @classmethod
    def of(cls, settings: Settings, composer: Composer) -> "Checkout":
        cwd = composer.context.cwd
        contents = contents_of(settings, packages_of(interpreter_of(settings, cwd)))
        root, added = contents.project.root, [tree.root for tree in contents.added.values()]
        return cls(cwd, root, root, added, composer, TODAY, contents)

    def holds(self, name: str) -> bool:
        return self.contents.project.holds(name)

    @property
    def links(self) -> Mapping[str, str]:
        return self.contents.project.symlinks

    def replaces_folder(self, name: str, typed: str, frozen: str) -> bool:
        return self._has_all_of(name)

    def interpreter(self, settings: Settings, warn: Warn) -> Interpreter:
        return interpreter_of(settings, self.cwd)


@dataclass(frozen=True)
class Released:
    files: set[str]
    links: set[str]

    def holds(self, name: str) -> bool:
        if name in self.files or name == "." or any(map(Path(name).is_relative_to, self.links)):
            return True
        return any(path.startswith(f"{name}/") for path in (*self.files, *self.links))


@dataclass(frozen=True)
class FrozenRelease(CodeSource):
    """The files and configs of a run or sweep as they were launched. The checkout may be gone."""

    run: Run
    released: Released | None = None  # set if a new run gets only these, not the run's outputs

    @classmethod
    def of(cls, run: Run, recipe: Recipe) -> "FrozenRelease":
        root, release = run.release_root(), read_release(run)
        cwd, project, top = Path(recipe.cwd), Path(release.project), root.path
        ours = root.own_code / "snaplaunch" / "configs"
        theirs = top / recipe.configs if recipe.configs else None
        hooks, roots = theirs and theirs / HOOKS, import_roots(top)
        context = Context(cwd, project, lambda _: release.commit, recipe.time, top, roots, hooks)
        added = list(top.glob(f"{ADDED}/*"))
        return cls(cwd, project, top, added, Composer(ours, theirs, context), root.frozen_code, run)

    def holds(self, name: str) -> bool:
        return os.path.exists(self.top / name) and (not self.released or self.released.holds(name))

    @functools.cached_property
    def links(self) -> Mapping[str, str]:
        return read_release(self.run).symlinks

    def replaces_folder(self, name: str, typed: str, frozen: str) -> bool:
        """Decide as the launch did, whatever has become of the live folder since."""
        specs = (read_if_whole(run.spec_file, JobSpec) for run in catalog.runs_in(self.run))
        earlier = next((spec.arguments for spec in specs if spec), [])
        return typed not in earlier and (frozen in earlier or self._has_all_of(name))

    def interpreter(self, settings: Settings, warn: Warn) -> Interpreter:
        """Return the run's interpreter and frozen packages, unless the settings choose another."""
        spec = _spec_with_interpreter(self.run, _choice_of_interpreter(settings))
        if spec is None:
            return interpreter_of(settings, self.cwd)
        return probed(kept_interpreter(spec, settings, self.cwd, warn), settings.env)


def _choice_of_interpreter(settings: Settings) -> str:
    env = settings.env
    follows_setup = os.sep not in (env.python_bin or "") and bool(env.before_train_commands)
    return repr([env.python_bin, env.container, follows_setup])


@functools.cache
def _spec_with_interpreter(entry: Run, choice: str) -> JobSpec | None:
    for run in catalog.runs_in(entry):
        with suppress(Unreadable):
            if _choice_of_interpreter(Config(read_frozen(run.config)).settings) == choice:
                return run.spec()
    return None
