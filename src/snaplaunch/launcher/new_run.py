"""Plan a run that does not exist yet."""

import os
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.config import monitor
from snaplaunch.config.compose import Composition, Config, Recipe
from snaplaunch.config.flags import ARGS, with_settings
from snaplaunch.config.masking import stored_variables
from snaplaunch.config.overrides import ARGUMENTS, value_of
from snaplaunch.config.resolve import masked_keys, warn_of_relative_paths
from snaplaunch.config.schema import warn_of_typos
from snaplaunch.config.shown import taken_from_script
from snaplaunch.config.tree import ABSENT, Tree, lookup
from snaplaunch.launcher.job_spec import JobPlanner
from snaplaunch.launcher.plan import NewRun, Plan, PlannedRun
from snaplaunch.launcher.programs.script import check_after_dir, check_no_checkpoint_yet
from snaplaunch.launcher.request import Request
from snaplaunch.launcher.reuse.code_from import warn_about_rerun
from snaplaunch.launcher.reuse.init_from import (
    check_it_is_loaded,
    check_later_origin,
    find_origin,
    inherited_origin,
)
from snaplaunch.launcher.reuse.lineage import Lineage
from snaplaunch.launcher.slurm_requests import SlurmRequests
from snaplaunch.launcher.sources import interpreters
from snaplaunch.launcher.sources.code import CodeSource
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History, Identity

_SET_FOR_EACH_RANK = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def plan_new_run(request: Request, composition: Composition, warn: Warn) -> Plan:
    config = monitor.decided_config(composition)
    root = Run(Path(config.settings.project_release_dir))
    check_folder(root.path, config.settings.experiment_name)
    source, release = request.source(config.settings, warn)
    requests = SlurmRequests(root.path, request.launch.print_only, warn)
    planned = RunPlanner(source, requests, request.lineage, warn).plan(composition.recipe, config)
    warn_about_rerun(request.lineage, request.overrides, planned.spec, warn)
    return Plan(root, request.launch, [planned], release)


@dataclass(frozen=True)
class RunPlanner:
    """Plans the new runs of one release."""

    source: CodeSource
    requests: SlurmRequests
    lineage: Lineage
    warn: Warn

    def plan(
        self,
        recipe: Recipe,
        config: Config,
        swept: Tree | None = None,
        experiment: str | None = None,
    ) -> PlannedRun:
        """Plan one run.

        For a trial, `swept` holds its values and `experiment` its name in a series.
        """
        settings, job, warn = config.settings, JobPlanner(config), self.warn
        run = Run(Path(settings.project_release_dir))
        job.check(resuming=False)
        _check_flags(recipe)
        code = self.source.code
        newer = {
            "env.notify_command": settings.env.notify_command,
            "env.container": settings.env.container,
            "script_metrics_file": settings.script_metrics_file,
            "script_rank_variables": not settings.script_rank_variables,
        }
        code.check_settings({key: True for key in newer if newer[key]}, self.source.top.name)
        interpreter = self.source.interpreter(settings, warn)
        job.check_interpreter(interpreter)
        start = job.entry_point.start(self.source, interpreter, warn)
        masked = masked_keys(recipe.raw)
        app = {"app": start.app_config} if start.app_config else {}
        variables = stored_variables(app | config.tree, masked)
        secrets = [*variables.values(), *self.lineage.secrets]
        try:
            spec = job.spec(interpreter, start, secrets, self.requests)
        except Refusal as refusal:
            raise Refusal(str(refusal), taken_from_script(recipe, config)) from refusal
        interpreters.warn_about(interpreter, warn)
        warn_of_typos(config.tree, warn)
        warn_of_relative_paths(recipe.raw, config.tree, warn)

        check_no_checkpoint_yet(spec.script, self.source)
        check_after_dir(spec, self.lineage.after is not None, self.source)
        if ours := sorted(settings.env.variables.keys() & _SET_FOR_EACH_RANK):
            warn(f"env.variables cannot change {', '.join(ours)}, which snaplaunch sets.")
        identity = Identity(
            run.path.name, settings.experiment_name, time.time(), swept=swept or {}, masked=masked
        )
        identity, origin = self.lineage.recorded(identity, run.path, experiment), None
        if identity.after and (later := self.lineage.later_origin(settings, self.source.cwd)):
            parent = replace(identity.after, init=later)
            check_later_origin(settings, parent)
            identity = replace(identity, after=parent, init_from=str(Path(parent.path, later)))
        elif settings.init_from is not None:
            origin = inherited_origin(identity, settings) or find_origin(settings, self.source)
            check_it_is_loaded(origin, settings)
            job.entry_point.check_origin(origin, warn)
            identity = replace(identity, init_from=str(origin))
        output = None
        if storage := settings.env.symlink_output:
            stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
            output = Path(storage, f"{run.path.name}-{stamp}")
        history = History().submitted(
            on_slurm=settings.slurm, max_steps=spec.max_steps, overrides=[], folder=run.path
        )
        new = NewRun(identity, recipe, output, origin, start.app_config, start.notes)
        config = replace(config, tree=code.readable(config.tree))
        return PlannedRun(run, config, spec, history, new, variables=variables, code=code)


def _check_flags(recipe: Recipe) -> None:
    """Refuse an `args.NAME` where there are no flags for it to set."""
    if not value_of(ARGUMENTS, recipe.overrides) and not recipe.raw.get("hydra_app"):
        keys = (item.key for item in (*recipe.from_file, *recipe.overrides) if not item.prefix)
        lost = (key for key in keys if key.startswith(ARGS) and lookup(recipe.raw, key) is ABSENT)
        with_settings([], dict.fromkeys(lost))


def check_folder(folder: Path, experiment_name: str) -> None:
    if re.search(r"^\.|^$|/|[\x00-\x1f]", experiment_name) or len(os.fsencode(folder.name)) > 200:
        raise Refusal(
            f"Cannot name a folder after {experiment_name!r}.",
            "Choose a short experiment_name or exp_suffix with no slash and no leading dot.",
        )
    existing = next(parent for parent in folder.parents if os.path.lexists(parent))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise Refusal(f"Cannot create {folder}: {existing} is not a folder that you may write to.")
    if os.pathsep in str(folder):
        raise Refusal(f"Python cannot import from {folder}, because of the {os.pathsep} in it.")
