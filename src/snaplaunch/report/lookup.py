"""Find the runs that a command or a notebook names."""

import glob
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import some
from snaplaunch.config.masking import masked
from snaplaunch.release.repository import checkout_root
from snaplaunch.runs import catalog, variables
from snaplaunch.runs.folder import Run
from snaplaunch.runs.state import Status, status_of
from snaplaunch.slurm.observer import Observer


class Lookup:
    def __init__(self, words: Sequence[str], experiments_dir: str | None) -> None:
        """`words` name runs, or are overrides that say where the runs are."""
        self._typed_dir = experiments_dir
        self.observer = Observer()
        self._overrides = [w for w in words if re.match(r"\+*[\w.]+=", w) and not os.path.exists(w)]
        # A run's name may hold `=` too, so search each folder that one of these words selects.
        folders = {self._folder([word], strict=False) for word in self._overrides}
        self._overrides = [
            word for word in self._overrides if not any(catalog.knows(word, f) for f in folders)
        ]
        self.references = [word for word in words if word not in self._overrides]

    @cached_property
    def experiments_dir(self) -> Path:
        return self._folder(self._overrides, strict=True)

    def _folder(self, lines: list[str], *, strict: bool) -> Path:
        if self._typed_dir:
            return Path(self._typed_dir).expanduser().absolute()
        cwd = Path.cwd()
        has_configs = any((folder / "configs").is_dir() for folder in (cwd, *cwd.parents))
        profile = os.environ.get(variables.PROFILE) if strict else None
        if not lines and not has_configs:  # spare the time that Hydra takes
            return (checkout_root(cwd) or cwd) / "experiments"
        from snaplaunch.config.overrides import parse
        from snaplaunch.launcher.request import Project

        try:
            overrides = parse(lines)[0]
            return Project.here(overrides).experiments_dir(overrides, strict=bool(lines or profile))
        except Refusal:
            if strict:
                raise
            return self._folder([], strict=False) if lines else Project.here().root / "experiments"

    def entries(self) -> list[Run]:
        """The named runs and sweeps, or all of them. A folder of runs stands for its runs."""
        if not self.references:
            return catalog.entries(self.experiments_dir)
        return list(
            dict.fromkeys(run for reference in self.references for run in self._find(reference))
        )

    def _find(self, reference: str) -> list[Run]:
        path = Path(reference).expanduser().resolve()
        if reference and Run(path).may_exist():
            return [Run(path)]
        inside = catalog.entries(path) if reference else []
        if not inside and glob.escape(reference) != reference:
            inside = catalog.matching(reference, self.experiments_dir)
            if not inside and catalog.matching(f"*/{reference}", self.experiments_dir):
                raise Refusal(f"Only trials match {reference}. Name them as '*/{reference}'.")
        return inside or [catalog.find(reference, self.experiments_dir)]

    def statuses(self) -> list[Status]:
        runs = dict.fromkeys(run for entry in self.entries() for run in catalog.runs_in(entry))
        return [masked(status_of(run, self.observer)) for run in runs]

    def some_statuses(self) -> list[Status]:
        if not (statuses := self.statuses()):
            raise Refusal(self.no_runs())
        return statuses

    def no_runs(self) -> str:
        """Say that the folder has no runs, and which profiles have some."""
        from snaplaunch.launcher.request import Project

        profiles = []
        with suppress(Refusal):
            profiles = Project.here().composer.groups([]).options("env")
        folders = {
            name: Lookup([], None)._folder([f"env={name}"], strict=False) for name in profiles
        }
        others = [
            f"env={name}"
            for name, folder in folders.items()
            if folder != self.experiments_dir and catalog.entries(folder)
        ]
        hint = f" There are some under {some(others)}. Add that, or set {variables.PROFILE}."
        return f"There are no runs in {self.experiments_dir}.{hint if others else ''}"

    def named(self, verb: str) -> list[Run]:
        if not self.references:
            raise Refusal(f"Name the run to {verb}. `snaplaunch status` lists them.")
        return self.entries()

    def single_runs(self, verb: str, most: int) -> list[Status]:
        self.named(verb)
        runs = [run for reference in self.references for run in self._find(reference)]
        if len(runs) > most:
            raise Refusal(f"Name at most {most} to {verb}, not {len(runs)}.")
        for run in runs:
            catalog.configured_in(run)
            if trials := run.trial_runs():
                example = f"{run.path.name}/{trials[0].path.name}"
                raise Refusal(
                    f"{run.path.name} is a sweep. Name one of its trials, such as {example}."
                )
        return [status_of(run, self.observer) for run in runs]
