"""An earlier run's config under new overrides.

A resume keeps the stored values, and may change only resources. A new run takes the config as
overrides, so that it can be composed again with other groups, other values and other files.
"""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import OmegaConf

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_record
from snaplaunch.common.wording import show
from snaplaunch.config import schema
from snaplaunch.config.compose import Composer, Composition, Config, Recipe, given_keys
from snaplaunch.config.files import read_frozen
from snaplaunch.config.flags import ARGS, merged_words, with_swept_values
from snaplaunch.config.monitor import MODE
from snaplaunch.config.overrides import (
    APP,
    ARGUMENTS,
    SEARCH_KEYS,
    Override,
    apply,
    editable,
    key_of,
    unresolved,
    value_of,
)
from snaplaunch.config.resolve import absolute, followers, literal, references, resolve
from snaplaunch.config.schema import defaults
from snaplaunch.config.tree import (
    ABSENT,
    Tree,
    assign,
    differences,
    flatten,
    is_target,
    lookup,
    merged,
    under,
)
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History

_LOCATORS = ("experiments_dir", "project_release_dir", "env.project_path")  # they find the run
_NOT_CHANGES = (*schema.LAUNCH_KEYS, *_LOCATORS, "config_file")
_NAMING = (*_LOCATORS, "experiment_name", "exp_suffix", "git_hash")
_PLACE = ("experiment_name", "experiments_dir", "project_release_dir")
_OF_THE_CODE = ("git_hash", "env.project_path")
_NOT_INHERITED = (*schema.LAUNCH_KEYS, *_PLACE, "config_file")


class NeedsFork(Refusal):
    """A change that a resume may not make, and a fork may."""


@dataclass(frozen=True)
class StoredConfig:
    recipe: Recipe  # of the launch
    tree: Tree  # resolved, with the changes of any resumes
    pinned: list[str]  # the keys that resumes have set

    @classmethod
    def of(cls, run: Run, history: History) -> "StoredConfig":
        recipe, tree = read_record(run.launch_file, Recipe), read_frozen(run.config, whole=True)
        pinned = [key for submission in history.submissions for key in submission.keys]
        return cls(recipe, merged(defaults(), tree), pinned)

    @property
    def groups(self) -> Tree:
        """The option that the launch chose for each group."""
        choices: Tree = self.recipe.hydra["runtime"]["choices"]
        return choices

    def resumed(self, changes: Sequence[Override], composer: Composer) -> Config:
        """Return the config with these changes. Refuse any that a resume may not make."""
        before, recipe = self.tree, self.recipe
        config = editable(OmegaConf.create(literal(before)))
        apply(config, changes, all_ours=True)
        raw, typed = unresolved(config), {change.key for change in changes}
        recomputed = _recompute_dependents(raw, before, recipe, {*typed, *self.pinned})
        # Recomputed keys must see the paths as they were written, as they did at launch.
        kept = {
            key: lookup(before, key) for key in schema.PATHS if not under(key, typed | recomputed)
        }
        for key, path in kept.items() if recomputed else ():
            written = lookup(recipe.raw, key)
            if isinstance(written, str) and str(absolute(written, Path(recipe.cwd))) == path:
                assign(raw, key, written)
        if changes:
            composer.context.run_hooks()
        given = [*recipe.given, *differences(defaults(), before), *self.pinned]
        tree = resolve(OmegaConf.create(raw), recipe.hydra, composer.context, kept)
        after = Config.checked(tree, given_keys(given, changes))

        refused = [
            f"  {key}: {show(old)} -> {show(new)}"
            for key, (old, new) in differences(before, after.tree).items()
            if not under(key, (*schema.RESUMABLE, *schema.LAUNCH_KEYS, *recomputed))
        ]
        if refused:
            raise NeedsFork(
                "A resumed run keeps its config, and these overrides would change it:", *refused
            )
        return after

    def as_overrides(
        self,
        composer: Composer,
        for_hydra: Sequence[Override],
        left_out: Sequence[str],
        on_top: Sequence[Override],
    ) -> list[Override]:
        """Return the overrides with which `composer` gives this config, but for `left_out`.

        They are those of the launch and its resumes, and one with the stored value for each key
        that would come out differently now. `for_hydra` and `on_top` apply too, and are not
        among them.
        """
        left_out = [*_NOT_INHERITED, *left_out]
        found: dict[str, Override] = {}

        def add(override: Override) -> None:
            if not override.is_for_hydra and not under(override.key, left_out):
                earlier = found.pop(override.key, None)
                prefix = override.prefix or (earlier.prefix if earlier else "")
                found[override.key] = replace(override, prefix=prefix)

        for override in (*self.recipe.from_file, *self.recipe.overrides):
            add(override)
        for key in (key for key in self.pinned if key not in self.groups):
            add(_setting(key, literal(lookup(self.tree, key))))
        place = [Override(key, literal(self.tree[key])) for key in _PLACE]
        drifted: list[str] = []
        while True:
            if "script_args" in drifted:  # its stored value has the words after `--`
                for_hydra = [override for override in for_hydra if override.key != ARGUMENTS]
                for key in [key for key in found if key.startswith(ARGS) and not found[key].prefix]:
                    del found[key]
            composition = composer.compose(for_hydra, [*found.values(), *place, *on_top])
            if not (more := _drift(composition, self.tree, [*left_out, *_OF_THE_CODE, *drifted])):
                break
            drifted += more
            for key in more:
                add(_setting(key, literal(lookup(self.tree, key))))
        if "script_args" in drifted:
            return [override for key, override in found.items() if not key.startswith(APP)]
        return list(found.values())


def not_retyped(old: Sequence[Override], typed: Sequence[Override]) -> list[Override]:
    """Return the old overrides that the typed ones do not replace.

    One that adds or removes its key must stay, unless the new one does that too.
    """

    def is_replaced(override: Override) -> bool:
        return any(
            not override.prefix or new.prefix.startswith("+") or new == override
            for new in typed
            if new.key == override.key
        )

    return [override for override in old if not is_replaced(override)]


def merged_app_words(old: Sequence[str], new: Sequence[str], added: Collection[str]) -> list[str]:
    """Replace a Hydra application's old overrides with new ones, key by key.

    A key that an old one added with +, or that is in `added`, is changed or removed like any other.
    """
    pluses = dict.fromkeys(added, "+")
    pluses |= {key_of(word): word.partition(key_of(word))[0] for word in old if word[:1] == "+"}
    retyped = set(map(key_of, new))
    kept = [
        word
        for word in old
        if key_of(word) not in retyped or not ("=" in word or (word[0] == "~" and word in new))
    ]
    words = [word for word in (*kept, *new) if not (word[0] == "~" and key_of(word) in pluses)]
    return [word if word[0] == "+" else pluses.get(key_of(word), "") + word for word in words]


def _setting(key: str, value: object) -> Override:
    """Return the override that gives a key this value, or removes it for ABSENT."""
    return Override(key, None, "~") if value is ABSENT else Override(key, value, "++")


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
            yield _setting(key, value)

    for override in typed:
        if override in chosen or override.is_for_hydra:
            continue
        # An override repeated from the launch is no change, even if `${now:}` has moved on.
        is_repeat = any(map(override.same_as, original))
        is_resource = under(override.key, schema.RESUMABLE) and "${" not in str(override)
        if not is_repeat or is_resource or override in typed_site_keys:
            yield override


def _check_arguments(words: list[str], recipe: Recipe) -> None:
    """Refuse arguments that differ from the launch's. Some of those may be repeated."""
    before = value_of(ARGUMENTS, recipe.overrides) or []
    own = with_swept_values(before, {override.key: override.value for override in recipe.overrides})

    def repeats(old: list[str]) -> bool:
        is_app = bool(recipe.raw.get("hydra_app"))
        return set(words) <= set(old) and (is_app or merged_words(old, words) == old)

    if not (repeats(before) or repeats(own)):
        raise NeedsFork(
            f"A resumed run keeps its arguments. After -- it had: {shlex.join(own) or 'none'}"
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


def _drift(composition: Composition, config: Tree, ignored: Sequence[str]) -> list[str]:
    """Return the keys that resolve differently now, as through `oc.env`.

    Leave out those that differ only because they refer to another such key.
    """
    formulas = flatten(composition.recipe.raw)
    if formulas.get(MODE) is None:  # it was not set, so the launch decides it again
        ignored = [*ignored, MODE]
    try:
        keys = list(differences(composition.config().tree, config))
    except Refusal:
        keys = [
            key for key in _computed(composition.recipe.raw, config) if _fails(composition, key)
        ]
        if not any(not under(key, ignored) for key in keys):
            raise
    keys = [key for key in keys if not under(key, ignored)]
    # A timestamp in a name should be new for each run, but a seed from the clock must be kept.
    keys += [
        key
        for key, formula in formulas.items()
        if key.endswith("seed") and "${now:" in str(formula) and not under(key, ignored)
    ]
    first = [key for key in keys if not references(formulas.get(key), set(keys) - {key})]
    return first or keys


def _computed(raw: Tree, config: Tree) -> list[str]:
    return [
        key for key in flatten(config) if "${" in str(node := lookup(raw, key)) or is_target(node)
    ]


def _fails(composition: Composition, key: str) -> bool:
    try:
        composition.values(key)
    except Refusal:
        return True
    return False
