"""Apply a resume's overrides to a frozen config, or refuse them."""

from collections.abc import Iterator, Sequence

from snaplaunch.config import overrides as overriding
from snaplaunch.config import schema
from snaplaunch.config.composing import Composer, Config, Recipe
from snaplaunch.config.overrides import Override
from snaplaunch.config.resolving import literal, references, resolve
from snaplaunch.config.tree import ABSENT, Tree, assign, differences, flatten, lookup, merged, under
from snaplaunch.config.validation import defaults
from snaplaunch.runs.refusal import Refusal
from snaplaunch.runs.wording import show

_LOCATORS = ("experiments_dir", "project_release_dir", "env.project_path")  # they find the run


def resumed_config(
    frozen: Tree, recipe: Recipe, typed: Sequence[Override], pinned: set[str], composer: Composer
) -> Config:
    """The frozen config under the typed overrides. `pinned` are keys that earlier resumes set."""
    before = merged(defaults(), frozen)
    raw = literal(before)
    changes = list(_changes(typed, recipe, composer))
    overriding.apply(raw, changes)
    recomputed = _recompute_dependents(raw, before, recipe, {each.key for each in changes} | pinned)
    after = Config.checked(resolve(raw, recipe.hydra, composer.context))

    refused = [
        f"  {key}: {show(old)} -> {show(new)}"
        for key, (old, new) in differences(before, after.tree).items()
        if not under(key, (*schema.RESUMABLE, *schema.LAUNCH_KEYS, *recomputed))
    ]
    if refused:
        raise Refusal(
            "A resumed run keeps its config, and these overrides would change it:",
            *refused,
            "Launch a new run under another exp_suffix, with init_from=RUN to keep the progress.",
        )
    return after


def _changes(typed: Sequence[Override], recipe: Recipe, composer: Composer) -> Iterator[Override]:
    """The typed overrides that could differ from the launch, with groups and files spelt out."""
    groups, choices = composer.groups, recipe.hydra["runtime"]["choices"]
    original = [*recipe.from_file, *recipe.overrides]
    name = overriding.value_of("config_file", typed)
    if name is not None and name != overriding.value_of("config_file", recipe.overrides):
        typed = [*composer.read_config_file(name), *typed]

    chosen = [each for each in typed if each.key in choices or groups.is_choice(each)]
    chosen = [each for each in chosen if not isinstance(each.value, dict)]
    if any(choices.get(each.key, ABSENT) != each.value for each in chosen):
        keys = {each.key for each in chosen}
        others = [each for each in recipe.overrides if each.key not in keys]
        old = composer.recipe(recipe.overrides, recipe.from_file).raw
        new = composer.recipe([*others, *chosen], recipe.from_file).raw
        for key, (_, value) in differences(old, new).items():
            yield Override(key, None, "~") if value is ABSENT else Override(key, value, "++")

    for override in typed:
        if override in chosen or under(
            override.key, (*schema.LAUNCH_KEYS, *_LOCATORS, "config_file")
        ):
            continue
        # A repeat of the launch's own words cannot differ, whatever `${now:}` says by now.
        is_repeat = any(map(override.same_as, original))
        if not is_repeat or (under(override.key, schema.RESUMABLE) and "${" not in str(override)):
            yield override


def _recompute_dependents(raw: Tree, before: Tree, recipe: Recipe, typed: set[str]) -> set[str]:
    """Let resources follow the resources they were computed from, as memory follows GPUs."""
    changed = set(differences(literal(before), raw))
    followers = (*schema.RESUMABLE, "script_args")
    formulas = flatten(recipe.raw, whole=lambda node: "_target_" in node)
    candidates = {key for key in formulas if under(key, followers) and not under(key, typed)}
    while more := {key for key in candidates - changed if references(formulas[key], changed)}:
        changed |= more
        for key in more:
            assign(raw, key, lookup(recipe.raw, key))
    if "slurm" in changed and raw["slurm"] is False and "job_sequence_length" not in typed:
        raw["job_sequence_length"] = 1
    return changed & candidates
