"""The project that a command is typed in: its root, its configs and its runs."""

import functools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.config.compose import Composer
from snaplaunch.config.groups import Groups
from snaplaunch.config.overrides import Override, value_of
from snaplaunch.config.resolve import Context, absolute
from snaplaunch.release.freeze import import_roots, shipped
from snaplaunch.release.repository import Repository, checkout_root


@functools.cache
def commit_of(folder: Path) -> str | None:
    repository = Repository.around(folder) if folder.is_dir() else None
    return repository.commit() if repository else None


@dataclass(frozen=True)
class Project:
    cwd: Path
    root: Path

    @classmethod
    def here(cls, overrides: Sequence[Override] = ()) -> "Project":
        try:
            cwd = Path(os.getcwd())
        except FileNotFoundError as error:
            raise Refusal("The current folder no longer exists.") from error
        typed = _plain_path("env.project_path", overrides, cwd)
        return cls(cwd, typed.resolve() if typed else checkout_root(cwd) or cwd)

    @functools.cached_property
    def configs(self) -> Path | None:
        """The nearest configs/ on the way up to the root."""
        way_up = [each for each in (self.cwd, *self.cwd.parents) if each.is_relative_to(self.root)]
        places = (folder / "configs" for folder in way_up or [self.root])
        return next((place for place in places if place.is_dir()), None)

    @functools.cached_property
    def composer(self) -> Composer:
        context = Context(self.cwd, self.root, commit_of, time.time(), import_roots(self.root))
        return Composer(Groups(shipped("configs"), self.configs), context)

    def experiments_dir(self, overrides: Sequence[Override], *, strict: bool = False) -> Path:
        """Where the runs are. Broken configs must not hide them, so they give the default.

        With `strict` they are refused instead, since the overrides may be what is wrong.
        """
        if typed := _plain_path("experiments_dir", overrides, self.cwd):
            return typed
        try:
            recipe = self.composer.recipe(overrides)
            return Path(self.composer.values(recipe, "experiments_dir")["experiments_dir"])
        except Refusal:
            if strict:
                raise
            return self.root / "experiments"


def _plain_path(key: str, overrides: Sequence[Override], cwd: Path) -> Path | None:
    value = value_of(key, overrides)
    return absolute(value, cwd) if isinstance(value, str) and "${" not in value else None
