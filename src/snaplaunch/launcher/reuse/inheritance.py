"""`code_from`: the overrides that give an earlier run's config again, from its frozen configs.

They lie below whatever is typed now, so a key that was computed from a typed one follows it.
"""

import os
import shlex
import time
from collections.abc import Iterator, Sequence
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
"""These go with the program, so another program does not inherit them."""

SHARED = ("slurm", *(f"env.{key}" for key in RELEASE_KEYS))
"""On these, the trials of a sweep must agree."""

_PLACE = ("experiment_name", "experiments_dir", "project_release_dir")
_NOT_INHERITED = (*schema.LAUNCH_KEYS, *_PLACE, "config_file")
# A config file may set these too.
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
    warnings: list[str]

    @classmethod
    def of(
        cls, entry: Run, typed: Sequence[Override], words: Sequence[str], cwd: Path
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
            each
            for each in recipe.overrides
            if each.key in (*SEARCH_KEYS, "hydra.job.name")
            or (each.key == ARGUMENTS and keeps_words)
        ]
        retyped = [*typed, *(Override(APP + key_of(word), None, "+") for word in words)]
        each_runs = {
            run.path.name: [
                each
                for each in _overrides_of(run, then.composer, for_hydra, program, keeps_words)
                if not any(_replaces(new, each) for new in retyped)
            ]
            for run in runs
        }
        first, *others = each_runs.values()
        in_all = set(map(str, first)).intersection(*(map(str, each) for each in others))
        common = [each for each in first if str(each) in in_all or under(each.key, SHARED)]
        trials = {
            name: [x for x in own if str(x) not in in_all and not under(x.key, SHARED)]
            for name, own in each_runs.items()
        }
        if any(each.key == "script_args" and each.prefix == "++" for each in first):
            for_hydra = [each for each in for_hydra if each.key != ARGUMENTS]  # it has them
        now = FrozenRelease.of(entry, replace(recipe, time=time.time()))
        now = replace(now, released=_released(entry, config))
        added = {key_of(x) for x in value_of(ARGUMENTS, for_hydra) or [] if x.startswith("+")}
        added |= {
            x.key.removeprefix(APP)
            for x in recipe.overrides
            if x.prefix == "+" and x.key.startswith(APP)
        }
        trials = trials if runs != [entry] else {}
        warnings = list(_old_variables(recipe, first, typed))
        return cls(now, for_hydra, common, trials, config, cwd, added, warnings)

    def compose(self, overrides: Sequence[Override]) -> Composition:
        composer, typed = self.source.composer, _anchored(overrides, self.typed_in, self.source)
        program = _other_program(typed, self.config)
        old, new = (value_of(ARGUMENTS, each) for each in (self.for_hydra, typed))
        if old and new:  # each override of a Hydra application stands for itself
            retyped = set(map(key_of, new)) if self.config.get("hydra_app") else set()
            kept = [word for word in old if "=" not in word or key_of(word) not in retyped]
            typed.append(Override(ARGUMENTS, [*kept, *new]))
        if new and self.config.get("hydra_app"):
            typed.append(Override(ARGUMENTS, self._on_added_keys(value_of(ARGUMENTS, typed))))
        below = [*(Override(*each, "++") for each in _ONE_PLAIN_LAUNCH.items()), *self.common]
        below += self._place(typed, PurePath(str(program[-1].value)).stem if program else "rerun")
        if value_of("slurm", typed) is False:
            below.append(Override("job_sequence_length", 1))
        below += [*program, *composer.read_config_file(value_of("config_file", typed))]
        return composer.compose([*self.for_hydra, *typed], below)

    def _on_added_keys(self, words: list[str]) -> list[str]:
        """A key that the old run added with + is changed or removed like any other."""
        words = [word for word in words if not (word[0] == "~" and key_of(word) in self.added)]
        return [f"+{x}" if key_of(x) in self.added and x[0] != "+" else x for x in words]

    def _place(self, typed: Sequence[Override], label: str) -> list[Override]:
        """Beside the old run, and named after it."""
        place = []
        if value_of("exp_suffix", typed) is None:
            place.append(
                Override("experiment_name", literal(f"{self.config['experiment_name']}_{label}"))
            )
        home = self.source.top.parent
        home = home if os.access(home, os.W_OK) else self.typed_in / "experiments"
        return [*place, Override("experiments_dir", literal(str(home)))]


def _old_variables(
    recipe: Recipe, inherited: Sequence[Override], typed: Sequence[Override]
) -> Iterator[str]:
    """Warn of each key that keeps its value, although the variable that it read has changed."""
    for each in inherited:
        formula = lookup(recipe.raw, each.key)
        names = [
            x for x, needed in variables_read(formula).items() if x in os.environ or not needed
        ]
        if names and each.value != formula and not under(each.key, [x.key for x in typed]):
            yield (
                f"{each.key} keeps its old value, though {some([f'${x}' for x in names])} now "
                f"gives another. For today's, add: {shlex.quote(as_word(each.key, formula))}"
            )


def _released(entry: Run, config: Tree) -> Released:
    """What a copy of the release will hold, unlike all that the run has written beside it."""
    release = read_release(entry)
    links = release.symlinks | dict.fromkeys(
        map(os.path.normpath, config["env"]["symlinks_to_create"]), ""
    )
    return Released(set(release.users_hashes), set(links))


def _replaces(new: Override, old: Override) -> bool:
    """Whether a typed override makes an inherited one void, as a group does what was in it."""
    if new.key == old.key:  # one that adds the key must stay, unless the new one does that too
        return bool(new.prefix.startswith("+") or not old.prefix)
    return old.prefix == "++" and under(old.key, [new.key]) and not isinstance(new.value, dict)


def _anchored(typed: Sequence[Override], cwd: Path, source: FrozenRelease) -> list[Override]:
    """The config reads paths from where the old run was launched, so today's become absolute."""

    def anchored(each: Override) -> Override:
        if not isinstance(each.value, str) or "$" in each.value or cwd == source.cwd:
            return each
        path = absolute(each.value, cwd)
        is_path = (
            each.key in (*schema.PATHS, "config_file")
            or (each.key in ("init_from", "env.python_bin") and path.exists())
            or (each.key in ("script", "hydra_app") and source.on_disk(str(path)) != path)
        )
        return replace(each, value=literal(str(path))) if is_path else each

    return list(map(anchored, typed))


def _other_program(typed: Sequence[Override], config: Tree) -> list[Override]:
    """If another program is typed, the overrides that put it in the old one's place."""
    chosen = [x for x in typed if x.key in ("script", "hydra_app") and x.value != config.get(x.key)]
    resets = [Override(key, lookup(schema.defaults(), key), "++") for key in PROGRAM_KEYS]
    return [*resets, *chosen] if chosen else []


def _keeps_words(typed: Sequence[Override], program: list[Override], config: Tree) -> bool:
    """Whether the old arguments apply. Two Hydra applications mostly share their groups."""
    if any(each.key == "script_args" for each in typed):
        return False
    return not program or bool(config.get("hydra_app") and value_of("hydra_app", program))


def _overrides_of(
    run: Run,
    composer: Composer,
    for_hydra: list[Override],
    program: list[Override],
    keeps_words: bool,
) -> list[Override]:
    """Those of its launch and its resumes, and one for each value that would differ today."""
    recipe, config = read_record(run.launch_file, Recipe), read_frozen(run.config, whole=True)
    config = merged(schema.defaults(), config)
    left_out = [*_NOT_INHERITED, *(PROGRAM_KEYS if program else ())]
    left_out += [] if keeps_words else ["script_args", APP.rstrip(".")]
    found: dict[str, Override] = {}

    def add(each: Override) -> None:
        if not each.is_for_hydra and not under(each.key, left_out):
            earlier = found.pop(each.key, None)
            found[each.key] = replace(
                each, prefix=each.prefix or (earlier.prefix if earlier else "")
            )

    def pin(key: str) -> None:
        value = lookup(config, key)
        add(Override(key, None, "~") if value is ABSENT else Override(key, literal(value), "++"))

    for each in (*recipe.from_file, *recipe.overrides):
        add(each)
    for key in (key for each in run.history().submissions for key in each.keys):
        if key not in recipe.hydra["runtime"]["choices"]:
            pin(key)
    place = [Override(key, literal(config[key])) for key in _PLACE]
    pinned: set[str] = set()
    while True:
        has_words = [x for x in for_hydra if x.key != ARGUMENTS or "script_args" not in pinned]
        composition = composer.compose(has_words, [*found.values(), *place, *program])
        if not (news := _drift(composition, config, (*left_out, *pinned))):
            break
        pinned.update(news)
        for key in news:
            pin(key)
    if "script_args" in pinned:
        found = {key: each for key, each in found.items() if not key.startswith(APP)}
    if run.init_copy and run.identity().after:  # the same name may stand for each trial's own
        add(Override("init_from", literal(str(run.init_copy.resolve())), "++"))
    return list(found.values())


def _drift(composition: Composition, config: Tree, ignored: Sequence[str]) -> list[str]:
    """The keys that come out otherwise today, as by `oc.env`, and not only because others do."""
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
    # A time in a name is meant to be each run's own, but a seed from the clock must stay.
    keys += [
        key
        for key, formula in formulas.items()
        if key.endswith("seed") and "${now:" in str(formula) and not under(key, ignored)
    ]
    first = [key for key in keys if not references(formulas.get(key), set(keys) - {key})]
    return first or keys


def _computed(raw: Tree, config: Tree) -> list[str]:
    return [key for key in flatten(config) if "${" in str(x := lookup(raw, key)) or is_target(x)]


def _fails(composition: Composition, key: str) -> bool:
    try:
        composition.values(key)
    except Refusal:
        return True
    return False
