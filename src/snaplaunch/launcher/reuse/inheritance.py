"""`code_from`: find the overrides that rebuild an earlier run's config from its frozen configs.

Overrides that are typed now take precedence, and keys that are computed from them follow.
"""

import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import read_record
from snaplaunch.common.wording import some
from snaplaunch.config import schema
from snaplaunch.config.compose import Composer, Composition, Recipe
from snaplaunch.config.files import read_frozen
from snaplaunch.config.overrides import (
    APP,
    ARGUMENTS,
    SEARCH_KEYS,
    Override,
    as_word,
    key_of,
    value_of,
)
from snaplaunch.config.resolve import absolute, literal, references, variables_read
from snaplaunch.config.tree import (
    ABSENT,
    Tree,
    differences,
    flatten,
    is_target,
    lookup,
    merged,
    under,
)
from snaplaunch.launcher import Warn
from snaplaunch.launcher.contents import RELEASE_KEYS
from snaplaunch.launcher.monitor import MODE
from snaplaunch.launcher.source import FrozenRelease, Released
from snaplaunch.release.manifest import read_release
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run

PROGRAM_KEYS = (
    *(key for key in schema.KEYS if key.startswith("script")),
    *("hydra_app", "init_from", "init_weights_only"),
)
"""Keys that belong to one program, and are not inherited if another is launched."""

SHARED = ("slurm", *(f"env.{key}" for key in RELEASE_KEYS))
"""Keys on which the trials of a sweep must agree."""

_PLACE = ("experiment_name", "experiments_dir", "project_release_dir")
_NOT_INHERITED = (*schema.LAUNCH_KEYS, *_PLACE, "config_file")
# Reset explicitly, since a config file may set these too.
_ONE_PLAIN_LAUNCH: Tree = {"resume": None, "overwrite": False, "wait_for": [], "after_run": None}
_ONE_PLAIN_LAUNCH |= {"series": None, "sweep.trials": None, "sweep.only": None, "sweep.zip": []}


@dataclass(frozen=True)
class Inheritance:
    source: FrozenRelease
    for_hydra: list[Override]  # where the configs are, and the words after `--`
    common: list[Override]
    trials: dict[str, list[Override]]  # for a sweep, what each trial adds, by its name
    config: Tree  # the run's, or the first trial's
    typed_in: Path
    added: set[str]  # the keys of a Hydra application that had a +

    @classmethod
    def of(
        cls, entry: Run, typed: Sequence[Override], words: Sequence[str], cwd: Path, warn: Warn
    ) -> "Inheritance":
        runs = catalog.runs_in(entry)
        recipe, config = (
            read_record(runs[0].launch_file, Recipe),
            read_frozen(runs[0].config, whole=True),
        )
        then = FrozenRelease.of(entry, recipe)
        program = _other_program(_anchored(typed, cwd, then), config)
        keeps_words = _keeps_words(typed, program, config)
        for_hydra = [
            override
            for override in recipe.overrides
            if override.key in (*SEARCH_KEYS, "hydra.job.name")
            or (override.key == ARGUMENTS and keeps_words)
        ]
        retyped = [*typed, *(Override(APP + key_of(word), None, "+") for word in words)]
        by_run = {
            run.path.name: [
                override
                for override in _overrides_of(run, then.composer, for_hydra, program, keeps_words)
                if not any(_replaces(new, override) for new in retyped)
            ]
            for run in runs
        }
        first, *others = by_run.values()
        in_all = set(map(str, first)).intersection(*(map(str, overrides) for overrides in others))
        common = [
            override for override in first if str(override) in in_all or under(override.key, SHARED)
        ]
        trials = {
            name: [
                override
                for override in own
                if str(override) not in in_all and not under(override.key, SHARED)
            ]
            for name, own in by_run.items()
        }
        if any(override.key == "script_args" and override.prefix == "++" for override in first):
            # Script_args has them.
            for_hydra = [override for override in for_hydra if override.key != ARGUMENTS]
        now = FrozenRelease.of(entry, replace(recipe, time=time.time()))
        now = replace(now, code=now.code.in_a_copy, released=_released(entry, config))
        added = {
            key_of(word) for word in value_of(ARGUMENTS, for_hydra) or [] if word.startswith("+")
        }
        added |= {
            override.key.removeprefix(APP)
            for override in recipe.overrides
            if override.prefix == "+" and override.key.startswith(APP)
        }
        trials = trials if runs != [entry] else {}
        _warn_of_old_variables(recipe, first, typed, warn)
        return cls(now, for_hydra, common, trials, config, cwd, added)

    def compose(self, overrides: Sequence[Override]) -> Composition:
        composer, typed = self.source.composer, _anchored(overrides, self.typed_in, self.source)
        program = _other_program(typed, self.config)
        old, new = (value_of(ARGUMENTS, group) for group in (self.for_hydra, typed))
        if old and new:  # a Hydra application's overrides are replaced key by key
            retyped = set(map(key_of, new)) if self.config.get("hydra_app") else set()
            kept = [word for word in old if "=" not in word or key_of(word) not in retyped]
            typed.append(Override(ARGUMENTS, [*kept, *new]))
        if new and self.config.get("hydra_app"):
            typed.append(Override(ARGUMENTS, self._on_added_keys(value_of(ARGUMENTS, typed))))
        below = [*(Override(*item, "++") for item in _ONE_PLAIN_LAUNCH.items()), *self.common]
        below += self._place(typed, PurePath(str(program[-1].value)).stem if program else "rerun")
        if value_of("slurm", typed) is False:
            below.append(Override("job_sequence_length", 1))
        below += [*program, *composer.read_config_file(value_of("config_file", typed))]
        return composer.compose([*self.for_hydra, *typed], below)

    def _on_added_keys(self, words: list[str]) -> list[str]:
        """Let a key that the old run added with + be changed or removed like any other."""
        words = [word for word in words if not (word[0] == "~" and key_of(word) in self.added)]
        return [
            f"+{word}" if key_of(word) in self.added and word[0] != "+" else word for word in words
        ]

    def _place(self, typed: Sequence[Override], label: str) -> list[Override]:
        """Return overrides that put the new run beside the old one, and name it after that."""
        place = []
        if value_of("exp_suffix", typed) is None:
            place.append(
                Override("experiment_name", literal(f"{self.config['experiment_name']}_{label}"))
            )
        home = self.source.top.parent
        home = home if os.access(home, os.W_OK) else self.typed_in / "experiments"
        return [*place, Override("experiments_dir", literal(str(home)))]


def _warn_of_old_variables(
    recipe: Recipe, inherited: Sequence[Override], typed: Sequence[Override], warn: Warn
) -> None:
    """Warn of each key that keeps its value, although the variable that it read has changed."""
    for override in inherited:
        formula = lookup(recipe.raw, override.key)
        names = [
            name
            for name, needed in variables_read(formula).items()
            if name in os.environ or not needed
        ]
        if (
            names
            and override.value != formula
            and not under(override.key, [given.key for given in typed])
        ):
            warn(
                f"{override.key} keeps its old value, "
                f"though {some([f'${name}' for name in names])} now "
                f"gives another. For today's, add: {shlex.quote(as_word(override.key, formula))}"
            )


def _released(entry: Run, config: Tree) -> Released:
    """Return the files and links that a copy of the release will hold, without the run's output."""
    release = read_release(entry)
    links = release.symlinks | dict.fromkeys(
        map(os.path.normpath, config["env"]["symlinks_to_create"]), ""
    )
    return Released(set(release.users_hashes), set(links))


def _replaces(new: Override, old: Override) -> bool:
    """Whether a typed override cancels an inherited one, as a group does the keys inside it."""
    if new.key == old.key:  # one that adds the key must stay, unless the new one does that too
        return bool(new.prefix.startswith("+") or not old.prefix)
    return old.prefix == "++" and under(old.key, [new.key]) and not isinstance(new.value, dict)


def _anchored(typed: Sequence[Override], cwd: Path, source: FrozenRelease) -> list[Override]:
    """Make typed paths absolute, since the config resolves them from the old launch's folder."""

    def anchored(override: Override) -> Override:
        if not isinstance(override.value, str) or "$" in override.value or cwd == source.cwd:
            return override
        path = absolute(override.value, cwd)
        is_path = (
            override.key in (*schema.PATHS, "config_file")
            or (override.key in ("init_from", "env.python_bin") and path.exists())
            or (override.key in ("script", "hydra_app") and source.on_disk(str(path)) != path)
        )
        return replace(override, value=literal(str(path))) if is_path else override

    return list(map(anchored, typed))


def _other_program(typed: Sequence[Override], config: Tree) -> list[Override]:
    """Return the overrides that replace the old program with a newly typed one, if there is one."""
    chosen = [
        override
        for override in typed
        if override.key in ("script", "hydra_app") and override.value != config.get(override.key)
    ]
    resets = [Override(key, lookup(schema.defaults(), key), "++") for key in PROGRAM_KEYS]
    return [*resets, *chosen] if chosen else []


def _keeps_words(typed: Sequence[Override], program: list[Override], config: Tree) -> bool:
    """Whether the old arguments apply. Two Hydra applications mostly share their groups."""
    if any(override.key == "script_args" for override in typed):
        return False
    return not program or bool(config.get("hydra_app") and value_of("hydra_app", program))


def _overrides_of(
    run: Run,
    composer: Composer,
    for_hydra: list[Override],
    program: list[Override],
    keeps_words: bool,
) -> list[Override]:
    """Return the overrides of a run's launch and resumes, and pin values that would differ now."""
    recipe, config = read_record(run.launch_file, Recipe), read_frozen(run.config, whole=True)
    config = merged(schema.defaults(), config)
    left_out = [*_NOT_INHERITED, *(PROGRAM_KEYS if program else ())]
    left_out += [] if keeps_words else ["script_args", APP.rstrip(".")]
    found: dict[str, Override] = {}

    def add(override: Override) -> None:
        if not override.is_for_hydra and not under(override.key, left_out):
            earlier = found.pop(override.key, None)
            found[override.key] = replace(
                override, prefix=override.prefix or (earlier.prefix if earlier else "")
            )

    def pin(key: str) -> None:
        value = lookup(config, key)
        add(Override(key, None, "~") if value is ABSENT else Override(key, literal(value), "++"))

    for override in (*recipe.from_file, *recipe.overrides):
        add(override)
    for key in (key for submission in run.history().submissions for key in submission.keys):
        if key not in recipe.hydra["runtime"]["choices"]:
            pin(key)
    place = [Override(key, literal(config[key])) for key in _PLACE]
    pinned: set[str] = set()
    while True:
        has_words = [
            override
            for override in for_hydra
            if override.key != ARGUMENTS or "script_args" not in pinned
        ]
        composition = composer.compose(has_words, [*found.values(), *place, *program])
        if not (drifted := _drift(composition, config, (*left_out, *pinned))):
            break
        pinned.update(drifted)
        for key in drifted:
            pin(key)
    if "script_args" in pinned:
        found = {key: override for key, override in found.items() if not key.startswith(APP)}
    # One name may mean a different checkpoint for each trial.
    if run.init_copy and run.identity().after:
        add(Override("init_from", literal(str(run.init_copy.resolve())), "++"))
    return list(found.values())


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
