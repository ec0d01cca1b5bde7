"""A run's config in the form in which commands show and compare it."""

from contextlib import suppress

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_if_whole
from snaplaunch.common.wording import show
from snaplaunch.config import flags
from snaplaunch.config.compose import Config, Recipe
from snaplaunch.config.files import read_frozen
from snaplaunch.config.masking import Mask
from snaplaunch.config.overrides import APP
from snaplaunch.config.tree import Tree, flatten, lookup
from snaplaunch.runs.folder import Run
from snaplaunch.runs.state import Status

NAMING = ("experiment_name", "exp_suffix", "experiments_dir", "project_release_dir")
"""Keys that differ between any two runs, and add nothing to the runs' names."""

NOT_OF_THE_RESULT = (
    *("slurm", "executor", "job_sequence_length", "sbatch_args", "srun_args", "use_qos"),
    *("signal_lead_seconds", "logger", "tracker", "config_file", "env.freeze_packages"),
    "env.notify_command",
)
"""Keys that say how a run was scheduled and watched, and do not make it another experiment."""


def shown_config(status: Status) -> Tree:
    """Return a run's config, with a Hydra application's config or a script's flags."""
    run = status.run
    config = read_frozen(run.config)
    if config.get("hydra_app") and run.app_config.exists():
        config = with_app_config(config, read_frozen(run.app_config))
        for key, value in status.identity.swept.items():  # group choices are not in the config
            if key.startswith(APP) and key not in flatten(config):
                config[key] = value
    elif config.get("script"):
        config = with_flags(config)
    return config


def formulas_of(run: Run) -> Tree:
    """Return a run's values as they were written, by dotted key, with its script's flags."""
    raw = recipe.raw if (recipe := read_if_whole(run.launch_file, Recipe)) else {}
    return flatten(with_flags(raw) if raw.get("script") else raw)


def with_flags(config: Tree) -> Tree:
    """Add a script's flags, by their dotted keys. The project's own keys come first."""
    with suppress(Refusal):
        own = flatten(config)
        found = flags.settings_in(flags.words_of(config.get("script_args", [])))
        return config | {key: value for key, value in found.items() if key not in own}
    return config


def with_app_config(config: Tree, app_config: Tree) -> Tree:
    return {key: value for key, value in config.items() if key != "script_args"} | {
        "app": app_config
    }


def taken_from_script(recipe: Recipe, config: Config) -> str:
    """Return a line with the keys that a script's header and launcher line have set, if any."""
    mask = Mask(["env.variables"])
    values = {key: mask.value(key, lookup(config.tree, key)) for key in recipe.from_script}
    taken = " ".join(f"{key}={show(value)}" for key, value in values.items())
    return taken and f"From {config.settings.script}: {taken}"
