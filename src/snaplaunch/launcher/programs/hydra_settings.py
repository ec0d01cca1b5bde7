"""Translate or refuse the settings of Hydra's launchers and sweepers, which never run here."""

import shlex
from collections.abc import Sequence

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import show
from snaplaunch.config.compose import Composition
from snaplaunch.config.overrides import Override, as_word, parse, value_of
from snaplaunch.config.tree import flatten
from snaplaunch.launcher import Warn
from snaplaunch.launcher.programs import submitit_keys


def follow_hydra_settings(
    composition: Composition, swept: Sequence[str], multirun: bool, warn: Warn
) -> tuple[list[Override], list[str]]:
    """Return the overrides and sweep lines of `hydra.sweeper.params` that were not typed."""
    recipe, trials = composition.recipe, composition.launch().sweep.trials
    _check_launcher(composition, warn)
    params = flatten(recipe.hydra["sweeper"].get("params") or {})
    if not (multirun or trials):
        if params:
            warn("without -m, hydra.sweeper does nothing.")
        return [], []
    sweeper = recipe.hydra["runtime"]["choices"].get("hydra/sweeper")
    if sweeper != "basic" and not trials:
        number = recipe.hydra["sweeper"].get("n_trials", 20)
        raise Refusal(
            f"hydra/sweeper={sweeper} cannot run here.",
            f"For a random search of the same space, add: sweep.trials={number}",
        )
    typed = [*recipe.overrides, *(Override.of(line.partition("=")[0], None) for line in swept)]
    keys = {override.key for override in typed}
    lines = [f"{k}={show(v)}" for k, v in params.items() if Override.of(k, v).key not in keys]
    return parse(lines)


def _check_launcher(composition: Composition, warn: Warn) -> None:
    hydra = composition.recipe.hydra
    name, given = hydra["runtime"]["choices"].get("hydra/launcher"), hydra["launcher"]
    if name == "basic":
        return
    chosen = {key: value for key, value in given.items() if "${" not in str(value)}
    ours = [as_word(key, value) for key, value in submitit_keys.translated(chosen).items()]
    is_local = name in ("submitit_local", "joblib")
    stays_here = is_local or value_of("slurm", composition.recipe.overrides) is False
    if not stays_here and not composition.values("slurm")["slurm"]:
        raise Refusal(
            f"hydra/launcher={name} does nothing here, so this would train on this machine.",
            f"To stay here, add slurm=false. To submit, add: {shlex.join(['slurm=true', *ours])}",
        )
    keys = f" Its settings are these keys of ours: {shlex.join(ours)}" if ours else ""
    warn(f"hydra/launcher={name} and hydra.launcher.* do nothing here.{keys}")
