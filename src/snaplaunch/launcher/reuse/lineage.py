"""Record where a new run's code comes from (`code_from`), and what it follows (`after_run`)."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole, read_record
from snaplaunch.config.compose import Recipe
from snaplaunch.config.flags import ARGS
from snaplaunch.config.overrides import APP, Override
from snaplaunch.config.resolve import absolute
from snaplaunch.config.schema import Settings
from snaplaunch.config.tree import Tree, under
from snaplaunch.launcher.reuse.inheritance import PROGRAM_KEYS
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.follow_ups import parent_of
from snaplaunch.runs.history import Identity, Parent
from snaplaunch.runs.spec import JobSpec
from snaplaunch.runs.state import status_of
from snaplaunch.slurm.observer import Observer


@dataclass(frozen=True)
class Lineage:
    code_from: Run | None = None
    after: Run | None = None  # a run, or a sweep whose trials each get a follow-up
    masked: list[str] = field(default_factory=list)  # inherited keys that came from the environment
    secrets: list[str] = field(default_factory=list)
    forked: Run | None = None

    @classmethod
    def of(cls, code_from: Run | None, after: Run | None, forked: Run | None = None) -> "Lineage":
        for sweep in filter(None, [code_from, after, forked]):
            _check_all_drawn(sweep)
        runs = catalog.configured_in(old) if (old := code_from or forked) else []
        masked = {key for run in runs for key in run.identity().masked}
        spec = read_if_whole(runs[0].spec_file, JobSpec) if runs else None
        return cls(code_from, after, sorted(masked), spec.secrets if spec else [], forked)

    @classmethod
    def of_sweep(cls, sweep: Run) -> "Lineage":
        """Return a sweep's lineage, for trials that are added later."""
        identity = sweep.identity()
        if identity.after and not parent_of(sweep):
            raise Refusal(f"New trials would follow {identity.after.path}, which is gone.")
        code_from = Run(Path(identity.code_from)) if identity.code_from else None
        forked = Run(Path(identity.forked)) if identity.forked else None
        return cls(code_from, parent_of(sweep), identity.masked, forked=forked)

    def recorded(self, identity: Identity, folder: Path, trial: str | None = None) -> Identity:
        """Add this lineage to an identity. If the source is a sweep, `trial` picks its trial."""
        earlier = [
            entry and _member(entry, trial) for entry in (self.code_from, self.after, self.forked)
        ]
        code_from, after, forked = earlier
        if folder.resolve() in (run.release_root().path for run in earlier if run):
            raise Refusal(
                f"The new run would take the folder of {folder.name}, from which it comes.",
                "Give it another exp_suffix or experiment_name.",
            )
        parent = None
        if after:
            relative = os.path.relpath(after.path, folder.resolve())
            parent = Parent(str(after.path), relative, after.identity().created)
        return replace(
            identity,
            masked=sorted({*identity.masked, *self.masked}),
            code_from=str(code_from.path) if code_from else None,
            after=parent,
            forked=str(forked.path) if forked else None,
        )

    def later_origin(self, settings: Settings, cwd: Path) -> str | None:
        """If `init_from` is the `after_run` parent or a path in it, return it relative to that."""
        if self.after is None or settings.init_from is None:
            return None
        with suppress(Refusal):
            if catalog.find(settings.init_from, Path(settings.experiments_dir)) == self.after:
                return "."
        path = absolute(settings.init_from, cwd)
        for place in (parent for parent in path.parents if parent.resolve() == self.after.path):
            if not self.after.trial_runs() and not path.is_relative_to(Run(place).meta):
                return str(path.relative_to(place))
        return None


def _check_all_drawn(sweep: Run) -> None:
    observer = Observer()
    known = ((run, read_if_whole(run.identity_file, Identity)) for run in sweep.trial_runs())
    if any(own and own.awaits_draw and status_of(run, observer).is_live for run, own in known):
        raise Refusal(
            f"Some trials of {sweep.path.name} are still to be drawn, and would be left out.",
            "Launch this when that sweep has ended, or name one trial.",
        )


def _member(entry: Run, trial: str | None) -> Run:
    member = Run(entry.trials / (trial or ""))
    return member if trial and member.exists() else entry


def swept_in(sweep: Run, raw: Tree) -> dict[str, list[Override]]:
    """Return each trial's swept overrides, without those that do not apply to the config `raw`."""
    found = {}
    for trial in catalog.configured_in(sweep):
        recipe, keys = read_record(trial.launch_file, Recipe), trial.identity().swept
        is_same = all(raw.get(key) == recipe.raw.get(key) for key in ("script", "hydra_app"))
        left_out = [] if is_same else list(PROGRAM_KEYS)
        left_out += [] if is_same or ARGS.rstrip(".") in raw else [ARGS.rstrip(".")]
        left_out += [] if raw.get("hydra_app") else [APP.rstrip(".")]
        found[trial.path.name] = [
            override
            for override in recipe.overrides
            if override.key in keys and not under(override.key, left_out)
        ]
    return found
