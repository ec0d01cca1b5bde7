"""Name a launch after its flags, if the usual name is taken by a run with other ones."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from snaplaunch.common.records import read_if_whole
from snaplaunch.config.compose import Composition, Recipe
from snaplaunch.config.flags import settings_in
from snaplaunch.config.overrides import ARGUMENTS, value_of
from snaplaunch.config.schema import Launch
from snaplaunch.config.sweeps import trial_name
from snaplaunch.launcher.plan import SweepRecipe
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run

_LONGEST_LABEL = 40


def suffix_for_other_flags(
    composition: Composition, swept: Sequence[str], launch: Launch, is_sweep: bool
) -> str | None:
    """Return an `exp_suffix`, or None to keep the usual one. The same flags find it again."""
    recipe = composition.recipe
    is_usual = str(recipe.raw.get("experiment_name")).endswith("${exp_suffix}")
    if not (is_usual and (recipe.raw.get("script") or recipe.raw.get("hydra_app"))):
        return None
    words, axes = _flags_of(recipe, swept)
    digest = hashlib.sha256(repr((words, axes)).encode(errors="replace")).hexdigest()[:6]
    names = composition.values("experiment_name", "project_release_dir")
    usual = Run(Path(names["project_release_dir"]))
    stem = names["experiment_name"].removesuffix(recipe.raw["exp_suffix"])
    for entry in catalog.entries(usual.path.parent):
        if found := re.fullmatch(rf"{re.escape(stem)}(.*_{digest})(-\w+)?", entry.path.name):
            return found[1]
    if launch.overwrite or launch.resume:
        return None
    sweep = read_if_whole(usual.launch_file, SweepRecipe) if is_sweep else None
    other = sweep.base if sweep else read_if_whole(usual.launch_file, Recipe)
    if other is None or (before := _flags_of(other, sweep.axes if sweep else [])) == (words, axes):
        return None
    old, new = (settings_in(first) | settings_in(lines) for first, lines in (before, (words, axes)))
    changed = {key: value for key, value in new.items() if old.get(key) != value}
    changed = changed or {f"no_{key.rpartition('.')[2]}": "" for key in old.keys() - new.keys()}
    label = trial_name(changed).rpartition("-")[0][:_LONGEST_LABEL].rstrip("._-")
    return f"{'sweep_' if is_sweep else ''}{label}_{digest}"


def _flags_of(recipe: Recipe, swept: Sequence[str]) -> tuple[list[str], list[str]]:
    axes = [line.removeprefix("-- ") for line in swept if line.startswith("--")]
    return value_of(ARGUMENTS, recipe.overrides) or [], axes
