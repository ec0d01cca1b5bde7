"""Plan a run that does not exist yet."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from snaplaunch.config.compose import Config, Recipe
from snaplaunch.config.masking import stored_variables
from snaplaunch.config.resolve import masked_keys
from snaplaunch.config.tree import Tree
from snaplaunch.config.validation import likely_typos
from snaplaunch.launcher import checks
from snaplaunch.launcher.init_from import find_origin, seed_warnings
from snaplaunch.launcher.interpreter import Interpreter
from snaplaunch.launcher.modules import check_targets
from snaplaunch.launcher.plan import NewRun, PlannedRun
from snaplaunch.launcher.scripts import Places, entry_of
from snaplaunch.launcher.specs import Specs
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History, Identity

_SET_FOR_EACH_RANK = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


@dataclass(frozen=True)
class RunPlanner:
    """Plans the new runs of one release, and collects the warnings about them."""

    places: Places
    specs: Specs
    warnings: list[str] = field(default_factory=list)

    def plan(self, recipe: Recipe, config: Config, swept: Tree | None = None) -> PlannedRun:
        settings = config.settings
        run = Run(Path(settings.project_release_dir))
        checks.check(config, resuming=False)
        interpreter = Interpreter.of(settings, self.places.cwd)
        interpreter.check_needs(settings)
        self.warnings.extend(check_targets(config, self.places, interpreter))
        program = entry_of(settings, self.places, interpreter)
        masked = masked_keys(recipe.raw)
        variables = stored_variables(config.tree, masked)
        spec = self.specs.job(settings, interpreter.command, program.arguments, variables.values())
        self.warnings.extend([*program.warnings, *likely_typos(config.tree)])

        if ours := sorted(settings.env.variables.keys() & _SET_FOR_EACH_RANK):
            self.warnings.append(
                f"env.variables cannot change {', '.join(ours)}, which snaplaunch sets."
            )
        frozen = self.places.frozen
        origin = find_origin(settings, self.places.cwd, Run(frozen) if frozen else None)
        self.warnings.extend(seed_warnings(settings, origin))
        identity = Identity(
            name=run.path.name,
            experiment_name=settings.experiment_name,
            created=time.time(),
            swept=swept or {},
            masked=masked,
            init_from=str(origin) if origin else None,
        )
        output = None
        if storage := settings.env.symlink_output:
            stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
            output = Path(storage, f"{run.path.name}-{stamp}")
        history = History().submitted(
            on_slurm=settings.slurm, max_steps=spec.max_steps, overrides=[], folder=run.path
        )
        new = NewRun(identity, recipe, output, origin)
        return PlannedRun(run, config, spec, history, new, variables=variables)
