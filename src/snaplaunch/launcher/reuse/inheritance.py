"""Compose a new run's config on the base of an earlier run's, or of each trial's of a sweep.

Overrides that are typed now take precedence, and keys that are computed from them follow. The
config files may be the run's frozen ones, or any others.
"""

import itertools
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from snaplaunch.common.errors import Warn
from snaplaunch.common.wording import some
from snaplaunch.config import schema
from snaplaunch.config.compose import Composer, Composition, Recipe
from snaplaunch.config.flags import ARGS, merged_words, settings_in
from snaplaunch.config.overrides import (
    APP,
    ARGUMENTS,
    SEARCH_KEYS,
    Override,
    as_word,
    key_of,
    value_of,
)
from snaplaunch.config.resolve import Context, absolute, literal, variables_read
from snaplaunch.config.stored import StoredConfig, merged_app_words, not_retyped
from snaplaunch.config.tree import (
    Tree,
    lookup,
    under,
)
from snaplaunch.launcher.sources.contents import RELEASE_KEYS
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run

PROGRAM_KEYS = (
    *(key for key in schema.KEYS if key.startswith("script")),
    *("hydra_app", "init_from", "init_weights_only"),
)
"""Keys that belong to one program, and are not inherited if another is launched."""

SHARED = ("slurm", *(f"env.{key}" for key in RELEASE_KEYS))
"""Keys on which the trials of a sweep must agree."""

# Reset explicitly, since a config file may set these too.
_ONE_PLAIN_LAUNCH: Tree = {"resume": None, "overwrite": False, "wait_for": [], "after_run": None}
_ONE_PLAIN_LAUNCH |= {"series": None, "sweep.trials": None, "sweep.only": None, "sweep.zip": []}
_ONE_PLAIN_LAUNCH |= {"sweep.sampler": "random"}


@dataclass(frozen=True)
class Inheritance:
    composer: Composer
    home: Path  # the folder in which the old run lies
    for_hydra: list[Override]  # where the configs are, and the words after `--`
    common: list[Override]
    trials: dict[str, list[Override]]  # for a sweep, what each trial adds, by its name
    stored: StoredConfig  # the run's, or the first trial's
    typed_in: Path  # the folder of this command. The composer has that of the old launch
    is_fork: bool = False

    @classmethod
    def of(
        cls,
        entry: Run,
        composer: Composer,
        typed: Sequence[Override],
        words: Sequence[str],
        cwd: Path,
        warn: Warn,
        start_of: Callable[[Run], list[Override]] | None = None,
    ) -> "Inheritance":
        """Find what a run or sweep hands on. `typed` holds the new overrides and swept keys.

        For a fork, `start_of` says what each run's successor starts from.
        """
        typed = _anchored(typed, cwd, composer.context)
        configs = {run: StoredConfig.of(run, run.history()) for run in catalog.configured_in(entry)}
        stored = next(iter(configs.values()))
        program = [] if start_of else _other_program(typed, stored.tree)
        left_out = list(PROGRAM_KEYS) if program else []
        if not _keeps_words(typed, program, stored.tree):
            left_out += ["script_args", APP.rstrip("."), ARGUMENTS]
            left_out += [] if ARGS.rstrip(".") in stored.tree else [ARGS.rstrip(".")]
        for_hydra = [
            override
            for override in stored.recipe.overrides
            if override.key in (*SEARCH_KEYS, "hydra.job.name", ARGUMENTS)
            and override.key not in left_out
        ]
        then = replace(composer, context=replace(composer.context, time=stored.recipe.time))
        retyped = [*typed, *(Override(APP + key_of(word), None, "+") for word in words)]
        retyped += [Override(key, None) for key in settings_in(words)]
        by_run = {}
        for run, config in configs.items():
            overrides = config.as_overrides(then, for_hydra, left_out, program)
            own = start_of(run) if start_of else []
            if not own and run.init_copy and (start_of or run.identity().after) and not program:
                own = [Override("init_from", literal(str(run.init_copy.resolve())), "++")]
            by_run[run.path.name] = _inherited([*not_retyped(overrides, own), *own], retyped)

        first = next(iter(by_run.values()))
        if any(override.key == "script_args" and override.prefix == "++" for override in first):
            # Its stored value has the words after `--`.
            for_hydra = [override for override in for_hydra if override.key != ARGUMENTS]
        _warn_of_old_variables(stored.recipe, first, typed, warn)
        if start_of:
            _warn_of_edited_files(stored, first, typed, warn)
        common, trials = _split_by_trial(by_run)
        home = entry.release_root().path.parent
        home = home if os.access(home, os.W_OK) else cwd / "experiments"
        trials = {} if entry in configs else trials
        return cls(composer, home, for_hydra, common, trials, stored, cwd, bool(start_of))

    def compose(self, overrides: Sequence[Override]) -> Composition:
        typed = _anchored(overrides, self.typed_in, self.composer.context)
        program = [] if self.is_fork else _other_program(typed, self.stored.tree)
        if new := value_of(ARGUMENTS, typed):
            typed.append(Override(ARGUMENTS, self._words(new)))
        below = [*(Override(*item, "++") for item in _ONE_PLAIN_LAUNCH.items()), *self.common]
        below += self._place(typed, PurePath(str(program[-1].value)).stem if program else "rerun")
        if value_of("slurm", typed) is False:
            below.append(Override("job_sequence_length", 1))
        below += [*program, *self.composer.read_config_file(value_of("config_file", typed))]
        return self.composer.compose([*self.for_hydra, *typed], below)

    def _words(self, new: list[str]) -> list[str]:
        """Return the old words after `--` with the new ones."""
        old = value_of(ARGUMENTS, self.for_hydra) or []
        if not self.stored.tree["hydra_app"]:
            return merged_words(old, new)
        swept_with_plus = [
            override.key.removeprefix(APP)
            for override in self.stored.recipe.overrides
            if override.prefix == "+" and override.key.startswith(APP)
        ]
        return merged_app_words(old, new, swept_with_plus)

    def _place(self, typed: Sequence[Override], label: str) -> list[Override]:
        """Return overrides that put the new run beside the old one, and name it after that."""
        place = [Override("experiments_dir", literal(str(self.home)))]
        if value_of("exp_suffix", typed) is None:
            name = self.stored.tree["experiment_name"]
            name = self._name_for_a_fork(name) if self.is_fork else f"{name}_{label}"
            place.append(Override("experiment_name", literal(name)))
        return place

    def _name_for_a_fork(self, old: str) -> str:
        taken = {entry.path.name.rpartition("-")[0] for entry in catalog.entries(self.home)}
        stem = re.sub(r"_fork\d*$", "", old)
        names = (f"{stem}_fork{number if number > 1 else ''}" for number in itertools.count(1))
        return next(name for name in names if name not in taken)


def _anchored(typed: Sequence[Override], cwd: Path, old: Context) -> list[Override]:
    """Make typed paths absolute, since the config resolves them from the old launch's folder."""

    def anchored(override: Override) -> Override:
        if not isinstance(override.value, str) or "$" in override.value or cwd == old.cwd:
            return override
        path = absolute(override.value, cwd)
        is_released = path.is_relative_to(old.project) and os.path.exists(
            old.top / path.relative_to(old.project)
        )
        is_path = (
            override.key in (*schema.PATHS, "config_file")
            or (override.key in ("init_from", "env.python_bin") and path.exists())
            or (override.key in ("script", "hydra_app") and is_released)
        )
        return replace(override, value=literal(str(path))) if is_path else override

    return list(map(anchored, typed))


def _warn_of_edited_files(
    stored: StoredConfig, inherited: Sequence[Override], typed: Sequence[Override], warn: Warn
) -> None:
    """Name the keys for which today's config files or header have another value."""
    chosen = [item.key for item in (*stored.recipe.from_file, *stored.recipe.overrides, *typed)]
    edited = [
        override.key
        for override in inherited
        if not under(override.key, [*chosen, *stored.pinned, "init_from", "init_weights_only"])
        and "${" not in str(lookup(stored.recipe.raw, override.key))
    ]
    if edited:
        warn(
            f"the fork keeps the run's {some(edited)}, though today's files differ. "
            "To change one, give it as key=value."
        )


def _split_by_trial(
    by_run: dict[str, list[Override]],
) -> tuple[list[Override], dict[str, list[Override]]]:
    """Return the overrides that all the runs share, and the others of each run."""
    first, *others = by_run.values()
    in_all = set(map(str, first)).intersection(*(map(str, overrides) for overrides in others))

    def is_common(override: Override) -> bool:
        return str(override) in in_all or under(override.key, SHARED)

    own = {
        name: [override for override in overrides if not is_common(override)]
        for name, overrides in by_run.items()
    }
    return list(filter(is_common, first)), own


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


def _inherited(overrides: list[Override], typed: Sequence[Override]) -> list[Override]:
    """Drop the overrides that are typed anew, and the stored values inside a retyped group."""
    groups = [override.key for override in typed if not isinstance(override.value, dict)]
    return [
        override
        for override in not_retyped(overrides, typed)
        if override.prefix != "++" or not under(override.key.rpartition(".")[0], groups)
    ]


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
