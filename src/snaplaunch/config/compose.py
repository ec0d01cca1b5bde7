"""Compose one experiment: defaults, then groups, then `config_file`, then the command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from snaplaunch.common.errors import Refusal
from snaplaunch.config import overrides as overriding
from snaplaunch.config.files import read_mapping
from snaplaunch.config.groups import Groups
from snaplaunch.config.overrides import Override, from_mapping, value_of, with_canonical_keys
from snaplaunch.config.resolve import Context, absolute, resolve, resolve_keys
from snaplaunch.config.schema import LAUNCH_KEYS, Launch, Settings, defaults, typed, validated
from snaplaunch.config.tree import Tree, assign, lookup, merged, under


@dataclass(frozen=True)
class Recipe:
    """How a config came about. A run keeps it, so that a resume can tell what is new."""

    overrides: list[Override]
    from_file: list[Override]
    raw: Tree  # composed, but not resolved
    hydra: Tree
    cwd: str
    time: float
    configs: str | None = None  # the project's configs/ folder, relative to the project


@dataclass(frozen=True)
class Config:
    tree: Tree  # what experiment_config.yaml holds

    @classmethod
    def checked(cls, resolved: Tree) -> "Config":
        if isinstance(arguments := resolved.get("script_args"), float | bool):  # `${training.lr}`
            resolved = {**resolved, "script_args": [arguments]}
        return cls({k: v for k, v in validated(resolved).items() if k not in LAUNCH_KEYS})

    @cached_property
    def settings(self) -> Settings:
        return typed(self.tree)


@dataclass(frozen=True)
class Composer:
    groups: Groups
    context: Context

    def read_config_file(self, name: object) -> list[Override]:
        if name is None:
            return []
        path = absolute(str(name), self.context.cwd)
        if path.suffix.lower() not in (".json", ".yaml", ".yml"):
            raise Refusal(f"config_file must end in .json or .yaml, which {path} does not.")
        return from_mapping(read_mapping(path))

    def recipe(
        self, overrides: Sequence[Override], from_file: list[Override] | None = None
    ) -> Recipe:
        name = value_of("config_file", overrides)
        if from_file is None:
            from_file = self.read_config_file(name)
        composed = self.groups.compose(
            list(filter(self.groups.is_choice, [*from_file, *overrides]))
        )
        raw = with_canonical_keys(merged(defaults(), composed.tree))
        if name is None and not from_file and raw.get("config_file"):  # a YAML file names one
            return self.recipe([*overrides, Override("config_file", raw["config_file"])])
        try:
            overriding.apply(raw, (each for each in from_file if not self.groups.is_choice(each)))
        except Refusal as refusal:
            raise Refusal(f"In {name}:", str(refusal)) from refusal
        overriding.apply(raw, (each for each in overrides if not self.groups.is_choice(each)))
        _name_after_script(raw, composed.tree, composed.choices)

        context, theirs = self.context, self.groups.folders[0]
        inside = len(self.groups.folders) > 1 and theirs.is_relative_to(context.project)
        configs = str(theirs.relative_to(context.project)) if inside else None
        hydra = {
            "runtime": {"cwd": str(context.cwd), "choices": composed.choices},
            "job": {"name": "launch"},
        }
        return Recipe(
            list(overrides), from_file, raw, hydra, str(context.cwd), context.time, configs
        )

    def config(self, recipe: Recipe) -> Config:
        return Config.checked(resolve(recipe.raw, recipe.hydra, self.context))

    def values(self, recipe: Recipe, *keys: str) -> Tree:
        return resolve_keys(recipe.raw, keys, recipe.hydra, self.context)

    def launch(self, recipe: Recipe) -> Launch:
        values = {key: recipe.raw.get(key) for key in LAUNCH_KEYS}
        if "${" in str(values) or "_target_" in str(values):
            values = self.values(recipe, *LAUNCH_KEYS)
        return typed(validated(values))


def typed_launch(overrides: Sequence[Override]) -> Launch:
    """The launch keys on the command line alone, for when no config is to be composed."""
    tree = defaults()
    overriding.apply(tree, (each for each in overrides if under(each.key, LAUNCH_KEYS)))
    return typed(validated(tree))


def _name_after_script(raw: Tree, composed: Tree, choices: Tree) -> None:
    """A script's run should not be named after the default model and data, which it never sees."""
    script = raw.get("script")
    if isinstance(script, str):
        stem = PurePath(script).stem if script.endswith(".py") else script.rpartition(".")[2]
        for group, default, name in (("dataset", "pydoc", "script"), ("model", "gpt", stem)):
            if choices.get(group) == default and lookup(raw, f"{group}.name") == default:
                unchanged = raw[group] == merged(defaults()[group], composed.get(group))
                assign(
                    raw, group, {**(defaults()[group] if unchanged else raw[group]), "name": name}
                )
