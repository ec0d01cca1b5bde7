"""Apply a resume's overrides to a frozen config, or refuse them."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from omegaconf import OmegaConf

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import show
from snaplaunch.config import schema
from snaplaunch.config.compose import Composer, Config, Recipe, given_keys
from snaplaunch.config.overrides import (
    ARGUMENTS,
    SEARCH_KEYS,
    Override,
    apply,
    editable,
    unresolved,
    value_of,
)
from snaplaunch.config.resolve import absolute, followers, literal, resolve
from snaplaunch.config.schema import defaults
from snaplaunch.config.tree import ABSENT, Tree, assign, differences, flatten, lookup, merged, under

_LOCATORS = ("experiments_dir", "project_release_dir", "env.project_path")  # they find the run
_NOT_CHANGES = (*schema.LAUNCH_KEYS, *_LOCATORS, "config_file")
_NAMING = (*_LOCATORS, "experiment_name", "exp_suffix", "git_hash")


def resumed_config(
    frozen: Tree, recipe: Recipe, changes: Sequence[Override], pinned: set[str], composer: Composer
) -> Config:
    """Apply changes to a frozen config, or refuse. `pinned` are keys that earlier resumes set."""
    before = merged(defaults(), frozen)
    config = editable(OmegaConf.create(literal(before)))
    apply(config, changes, all_ours=True)
    raw, typed = unresolved(config), {change.key for change in changes}
    recomputed = _recompute_dependents(raw, before, recipe, typed | pinned)
    # Recomputed keys must see the paths as they were written, as they did at launch.
    kept = {key: lookup(before, key) for key in schema.PATHS if not under(key, typed | recomputed)}
    for key, path in kept.items() if recomputed else ():
        written = lookup(recipe.raw, key)
        if isinstance(written, str) and str(absolute(written, Path(recipe.cwd))) == path:
            assign(raw, key, written)
    if changes:
        composer.context.run_hooks()
    given = [*recipe.given, *differences(defaults(), before)]
    tree = resolve(OmegaConf.create(raw), recipe.hydra, composer.context, kept)
    after = Config.checked(tree, given_keys([*given, *pinned], changes))

    refused = [
        f"  {key}: {show(old)} -> {show(new)}"
        for key, (old, new) in differences(before, after.tree).items()
        if not under(key, (*schema.RESUMABLE, *schema.LAUNCH_KEYS, *recomputed))
    ]
    if refused:
        raise Refusal(
            "A resumed run keeps its config, and these overrides would change it:",
            *refused,
            "Launch a new run under another exp_suffix. init_from=RUN takes over its checkpoint, "
            "if it has one; a script's own must match script_checkpoint, or use init_from=FILE.",
        )
    return after


def typed_changes(
    typed: Sequence[Override], recipe: Recipe, composer: Composer
) -> Iterator[Override]:
    """Yield the typed overrides that may differ from the launch, with groups and files expanded."""
    groups, choices = composer.groups(recipe.overrides), recipe.hydra["runtime"]["choices"]
    original = [*recipe.from_file, *recipe.overrides]
    _check_arguments(value_of(ARGUMENTS, typed) or [], recipe)
    typed_site_keys = [override for override in typed if under(override.key, schema.SITE)]
    name = value_of("config_file", typed)
    if name is not None and name != value_of("config_file", recipe.overrides):
        typed = [*composer.read_config_file(name), *typed]

    typed = [override for override in typed if not under(override.key, _NOT_CHANGES)]
    chosen = [
        override
        for override in typed
        if override.key in (*choices, *SEARCH_KEYS) or groups.is_choice(override)
    ]
    chosen = [override for override in chosen if not isinstance(override.value, dict)]
    if any(choices.get(choice.key, ABSENT) != choice.value for choice in chosen):
        keys = {choice.key for choice in chosen}
        others = [override for override in recipe.overrides if override.key not in keys]
        old = composer.compose(recipe.overrides, recipe.from_file).recipe.raw
        new = composer.compose([*others, *chosen], recipe.from_file).recipe.raw
        for key, (_, value) in differences(old, new).items():
            yield Override(key, None, "~") if value is ABSENT else Override(key, value, "++")

    for override in typed:
        if override in chosen or override.is_for_hydra:
            continue
        # An override repeated from the launch is no change, even if `${now:}` has moved on.
        is_repeat = any(map(override.same_as, original))
        is_resource = under(override.key, schema.RESUMABLE) and "${" not in str(override)
        if not is_repeat or is_resource or override in typed_site_keys:
            yield override


def _check_arguments(words: list[str], recipe: Recipe) -> None:
    """Refuse arguments that differ from the launch's. A Hydra application may repeat a subset."""
    before = value_of(ARGUMENTS, recipe.overrides) or []
    if words and not (
        set(words) <= set(before) if recipe.raw.get("hydra_app") else words == before
    ):
        raise Refusal(
            f"A resumed run keeps its arguments. After -- it had: {shlex.join(before) or 'none'}",
            "Leave them out, or launch a new run under another exp_suffix.",
        )


def profile_changes(recipe: Recipe, profile: Override, composer: Composer) -> Iterator[Override]:
    """Yield the site's `env.*` keys as `env=NAME` sets them now, except unchanged formulas."""
    others = [override for override in recipe.overrides if override.key != profile.key]
    today = composer.compose([*others, profile], recipe.from_file).recipe.raw
    old, new = (
        flatten({"env": raw["env"]}, whole=lambda node: "_target_" in node)
        for raw in (recipe.raw, today)
    )
    for key in (name for name in {**old, **new} if under(name, schema.SITE)):
        if key not in new:
            yield Override(key, None, "~")
        elif new[key] != old.get(key) or not re.search(r"\$\{|_target_", str(new[key])):
            yield Override(key, new[key], "++")


def _recompute_dependents(raw: Tree, before: Tree, recipe: Recipe, typed: set[str]) -> set[str]:
    """Restore in `raw` the formulas that read a changed resource, and return their keys.

    For example, memory may be computed from the number of GPUs.
    """
    changed = set(differences(literal(before), raw))
    formulas = flatten(recipe.raw, whole=lambda node: "_target_" in node)
    free = {key for key in formulas if not under(key, (*typed, *_NAMING))}
    # Any key may name a file beside the data, so any key follows when the data moves.
    data = changed & {"dataset.path", "dataset.path_for_slurm_job"}
    following = followers(formulas, free, data)
    resources = {key for key in free if under(key, (*schema.RESUMABLE, "script_args"))}
    following |= followers(formulas, resources, changed | following)
    for key in following:
        assign(raw, key, lookup(recipe.raw, key))
    if "slurm" in changed and raw["slurm"] is False and "job_sequence_length" not in typed:
        raw["job_sequence_length"] = 1
    return following
