"""Compose one experiment: defaults, then groups, then `config_file`, then the command line."""

import copy
import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath

from omegaconf import DictConfig, OmegaConf

from snaplaunch.common.errors import Refusal
from snaplaunch.common.wording import show
from snaplaunch.config.files import read_mapping, read_text
from snaplaunch.config.flags import ARGS, with_settings
from snaplaunch.config.groups import Groups
from snaplaunch.config.job_files import SHELL_ENDINGS, JobFile
from snaplaunch.config.overrides import (
    APP,
    ARGUMENTS,
    SEARCH_KEYS,
    Override,
    apply,
    as_word,
    editable,
    from_mapping,
    unresolved,
    value_of,
)
from snaplaunch.config.resolve import (
    Context,
    absolute,
    literal,
    register_resolvers,
    resolve,
    resolve_keys,
)
from snaplaunch.config.schema import (
    KEYS,
    LAUNCH_KEYS,
    OPEN,
    Launch,
    Settings,
    check_names,
    typed,
    validated,
)
from snaplaunch.config.tree import Tree, assign, flatten, lookup, map_text, under
from snaplaunch.runs import variables

_STEER_COMPOSING = (APP, "script", "hydra", "config_file", "model.name", "dataset.name")
_DEFAULTS = {"model": "gpt", "dataset": "pydoc"}


@dataclass(frozen=True)
class Recipe:
    """The inputs of a config. A run stores them, so that a resume can tell what has changed."""

    overrides: list[Override]
    from_file: list[Override]
    raw: Tree  # composed, but not resolved
    hydra: Tree
    cwd: str
    time: float
    configs: str | None = None  # the project's configs/ folder, relative to the project
    given: list[str] = field(default_factory=list)  # our keys that a file or an override set
    from_script: list[str] = field(default_factory=list)  # and those that come from the script


@dataclass(frozen=True)
class Config:
    tree: Tree  # what experiment_config.yaml holds
    given: Collection[str] = ()  # our keys that were set explicitly

    @classmethod
    def checked(cls, resolved: Tree, given: Collection[str] = ()) -> "Config":
        if isinstance(arguments := resolved.get("script_args"), float | bool):  # `${training.lr}`
            resolved = {**resolved, "script_args": [arguments]}
        return cls({k: v for k, v in validated(resolved).items() if k not in LAUNCH_KEYS}, given)

    @cached_property
    def settings(self) -> Settings:
        return typed(self.tree)


@dataclass(frozen=True)
class Composition:
    """A config that is composed and not yet resolved."""

    recipe: Recipe
    node: DictConfig
    context: Context

    def config(self) -> Config:
        check_names(self.recipe.raw)
        tree = resolve(self.node, self.recipe.hydra, self.context, raw=self.recipe.raw)
        return Config.checked(tree, self.recipe.given)

    def varied(self, overrides: Sequence[Override]) -> "Composition | None":
        """Return the composition for overrides that differ only in plain values, else None.

        The result reuses this one's node, so this one must not be used again. Copying the config
        would be most of the work for each trial of a sweep.
        """
        before = self.recipe.overrides
        if [(item.key, item.prefix) for item in before] != [
            (item.key, item.prefix) for item in overrides
        ]:
            return None
        pairs = [
            (old, new) for old, new in zip(before, overrides, strict=True) if repr(old) != repr(new)
        ]
        if not all(self._is_plain(old) and self._is_plain(new) for old, new in pairs):
            return None
        raw = map_text(self.recipe.raw, str)
        OmegaConf.clear_cache(self.node)  # resolvers cache by their arguments as written
        for _, new in pairs:
            apply(self.node, [replace(new, prefix="")])
            value = OmegaConf.select(self.node, new.key)  # as converted by a structured config
            if type(value) not in (int, float, bool, str):
                return None
            assign(raw, new.key, value)
        return Composition(
            replace(self.recipe, overrides=list(overrides), raw=raw), self.node, self.context
        )

    def _is_plain(self, override: Override) -> bool:
        """Whether an override sets one scalar that no other sets and that composing ignores."""
        key, value, recipe = override.key, override.value, self.recipe
        related = [
            other
            for other in recipe.overrides
            if under(other.key, [key]) or under(key, [other.key])
        ]
        return (
            all(type(item) in (int, float, bool, str) for item in (value, lookup(recipe.raw, key)))
            and not re.search(r"\$|\\|\?\?\?", str(value))
            and related[-1].key == key
            and [other.key for other in related].count(key) == 1
            and not key.startswith(_STEER_COMPOSING)
            and key not in recipe.hydra["runtime"]["choices"]
        )

    def values(self, *keys: str) -> Tree:
        return resolve_keys(self.node, keys, self.recipe.hydra, self.context)

    def launch(self) -> Launch:
        values = {key: self.recipe.raw[key] for key in LAUNCH_KEYS if key in self.recipe.raw}
        if "${" in str(values) or "_target_" in str(values):
            values = self.values(*values)
        return typed(validated(values))


@dataclass(frozen=True)
class Composer:
    ours: Path  # the folder of configs that snaplaunch ships
    theirs: Path | None
    context: Context
    profile: str | None = None  # for a launch that chooses no `env`
    _groups: dict[str, Groups] = field(default_factory=dict, init=False, compare=False)
    _job_files: dict[Path, JobFile] = field(default_factory=dict, init=False, compare=False)

    def groups(self, overrides: Sequence[Override]) -> Groups:
        flags = {
            override.key: override.value for override in overrides if override.key in SEARCH_KEYS
        }
        if repr(flags) not in self._groups:
            self._groups[repr(flags)] = Groups(self.ours, self.theirs, self.context, flags)
        return self._groups[repr(flags)]

    def job_file(self, script: object) -> JobFile | None:
        """Read the project's file that `script` names, if there is one."""
        context = self.context
        for folder in (context.cwd, context.project) if isinstance(script, str) else ():
            path = absolute(str(script), folder)
            path = path if path.is_relative_to(context.project) else path.resolve()
            if path.is_relative_to(context.project):
                path = context.top / path.relative_to(context.project)
            if path not in self._job_files and os.path.isfile(path):
                self._job_files[path] = JobFile.read(path, context.top)
            if path in self._job_files:
                return self._job_files[path]
        return None

    def read_config_file(self, name: object) -> list[Override]:
        if name is None:
            return []
        path = absolute(str(name), self.context.cwd)
        if path.suffix.lower() not in (".json", ".yaml", ".yml"):
            raise Refusal(f"config_file must end in .json or .yaml, which {path} does not.")
        if not (mapping := read_mapping(path)) and not re.search(r"(?m)^[^#]*\{", read_text(path)):
            raise Refusal(
                f"config_file {path} is empty.", "If it is meant to set nothing, write {} in it."
            )
        return from_mapping(mapping)

    def compose(
        self, overrides: Sequence[Override], from_file: list[Override] | None = None
    ) -> Composition:
        """Compose a config. `from_file`, if given, replaces the contents of `config_file`."""
        if from_file is None:
            from_file = self.read_config_file(value_of("config_file", overrides))
        groups, everything = self.groups(overrides), [*from_file, *overrides]
        if self.profile and not any(override.key == "env" for override in everything):
            if self.profile not in groups.options("env"):
                raise Refusal(
                    f"{variables.PROFILE} is {self.profile}, and there is no such profile here.",
                    f"Unset it, or choose among: {', '.join(groups.options('env'))}.",
                )
            return self.compose([Override("env", self.profile), *overrides], from_file or None)
        choices = [
            override
            for override in everything
            if not override.key.startswith(APP) and groups.is_choice(override)
        ]
        node, hydra, given = groups.compose(choices)
        is_open = value_of("config_file", overrides) is None and not from_file
        in_files = unresolved(node)
        if is_open and (name := in_files.get("config_file")):  # a YAML file names one
            return self.compose([*overrides, Override("config_file", name)])
        env_set = from_mapping({"env": {"variables": hydra["job"]["env_set"]}})
        hydra = self._settings(hydra, groups, everything)
        is_app = value_of("hydra_app", everything) or in_files.get("hydra_app")
        for_app = [override for override in everything if is_app and override.key.startswith(APP)]
        flags = [] if is_app else _flag_settings(everything, in_files)
        elsewhere = [*choices, *for_app, *flags]

        def overridden(base: DictConfig) -> DictConfig:
            config = copy.deepcopy(base)
            register_resolvers(hydra, self.context)
            apply(config, (variable for variable in env_set if variable.key != "env.variables"))
            for name, layer in ((value_of("config_file", overrides), from_file), (None, overrides)):
                try:
                    apply(
                        config,
                        (
                            override
                            for override in layer
                            if override not in elsewhere and not override.is_for_hydra
                        ),
                    )
                except Refusal as refusal:
                    raise Refusal(f"In {name}:" if name else "", str(refusal)) from refusal
            return config

        node = overridden(node)
        raw, keys = unresolved(node), given_keys(given, everything)
        job_file = self.job_file(raw.get("script"))
        if names := _names_for_script(raw, hydra["runtime"]["choices"], job_file):
            unused = [
                Override(group, None)
                for group in names
                if not groups.file(f"{group}/{_DEFAULTS[group]}")
                and not any(
                    under(override.key, [group])
                    for override in everything
                    if override not in choices
                )
            ]
            node = overridden(groups.compose([*choices, *unused]).node)
            apply(node, [Override(f"{group}.name", name, "++") for group, name in names.items()])
        words = [
            as_word(override.prefix + override.key.removeprefix(APP), override.value)
            for override in for_app
        ]
        if typed_words := value_of(ARGUMENTS, overrides) or []:  # a launch adds them last
            typed_words = with_settings(typed_words, {flag.key: flag.value for flag in flags})
        _add_arguments(node, [*typed_words, *words])
        from_script = job_file.settings(_chosen(raw, keys, everything)) if job_file else {}
        apply(node, [Override(key, value, "++") for key, value in from_script.items()])

        context, theirs = self.context, self.theirs
        inside = theirs and theirs != self.ours and theirs.is_relative_to(context.top)
        configs = str(theirs.relative_to(context.top)) if theirs and inside else None
        raw, cwd = unresolved(node), str(context.cwd)
        recipe = Recipe(
            list(overrides), from_file, raw, hydra, cwd, context.time, configs, keys, [*from_script]
        )
        return Composition(recipe, node, context)

    def _settings(self, composed: Tree, groups: Groups, overrides: Sequence[Override]) -> Tree:
        """Return Hydra's settings that say what runs where, or that `${hydra:...}` may read."""
        settings = {
            "runtime": {"cwd": str(self.context.cwd), "choices": composed["runtime"]["choices"]},
            "job": {"name": composed["job"]["name"], "config_name": groups.primary},
            **{key: copy.deepcopy(composed[key]) for key in ("mode", "launcher", "sweeper")},
        }
        for override in overrides:
            if override.key.startswith("hydra.") and override.key not in (*SEARCH_KEYS, ARGUMENTS):
                assign(settings, override.key.removeprefix("hydra."), override.value)
        return settings


def given_keys(before: Iterable[str], overrides: Iterable[Override]) -> list[str]:
    """Return our keys that are set, once `overrides` apply to a config that sets `before`."""
    keys = set(before)
    for override in overrides:
        if override.prefix == "~":
            keys = {key for key in keys if not under(key, [override.key])}
        else:
            keys |= flatten({override.key: override.value}).keys()
    return sorted(keys & KEYS.keys())


def _flag_settings(overrides: Sequence[Override], in_files: Tree) -> list[Override]:
    """Return the overrides that set a script's flags. A project may have an `args` of its own."""
    found = [override for override in overrides if under(override.key, [ARGS.rstrip(".")])]
    is_own = ARGS.rstrip(".") in in_files or any(override.prefix for override in found)
    return [] if is_own else found


def _chosen(raw: Tree, given: Collection[str], overrides: Sequence[Override]) -> Tree:
    """Return the values of our keys that a profile or the user has set, or removed."""
    typed = flatten({override.key: override.value for override in overrides})
    removed = {override.key: None for override in overrides if override.prefix == "~"}
    return removed | {
        key: value
        for key, value in flatten(raw).items()
        if (key in given or under(key, OPEN)) and "${snaplaunch.ranks:" not in str(value)
        if key in typed or not (value is None or value is False)  # as in a profile's blank lines
    }


def typed_launch(overrides: Sequence[Override]) -> Launch:
    """Read the launch keys from the command line alone, without composing a config."""
    config = editable(OmegaConf.create())
    apply(config, (override for override in overrides if under(override.key, LAUNCH_KEYS)))
    return typed(validated(unresolved(config)))


def _add_arguments(config: DictConfig, words: list[str]) -> None:
    """Append `words` to `script_args`, escaped so that they resolve to the same words."""
    if not words:
        return
    raw = unresolved(config)
    if not raw["script"] and not raw["hydra_app"]:
        raise Refusal("What follows -- is for your program. Name one with script= or hydra_app=.")
    given = raw["script_args"]
    if isinstance(given, list):
        config.script_args = [*given, *literal(words)]
    else:
        config.script_args = f"{show(given)} {literal(shlex.join(words))}"


def _names_for_script(raw: Tree, choices: Tree, file: JobFile | None) -> dict[str, str]:
    """Return model and dataset names for a script's run, in place of the unused defaults."""
    script = raw.get("hydra_app") or raw.get("script")
    if not isinstance(script, str):
        return {}
    stem = (
        PurePath(script).stem
        if script.endswith((".py", *SHELL_ENDINGS)) or (file and file.shell)
        else script.rpartition(".")[2]
    )
    return {
        group: stem.rpartition("/")[2] if group == "model" else "script"
        for group, default in _DEFAULTS.items()
        if choices.get(group) == default == lookup(raw, f"{group}.name")
    }
