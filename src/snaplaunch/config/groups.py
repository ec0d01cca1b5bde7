"""Compose config groups with Hydra, from the project's folders and then from ours."""

import functools
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import DefaultsTreeNode, InputDefault
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.config.files import MAX_BYTES, parse_text, read_mapping, read_text
from snaplaunch.config.hooks import importing
from snaplaunch.config.overrides import (
    CONFIG_DIRS,
    CONFIG_NAME,
    Override,
    check_nesting,
    editable,
    plain,
    unresolved,
)
from snaplaunch.config.resolve import HOOKS, Context, absolute
from snaplaunch.config.schema import as_list
from snaplaunch.config.tree import Tree, flatten
from snaplaunch.release.own_code import opened

BASE = "snaplaunch"
"""The config that a project's own config.yaml lists in its defaults, to extend ours."""

OUR_GROUPS = ("env", "model", "dataset", "training")
_PACKAGE = re.compile(r"(?:\s*(?:#\s*@.*|---[ \t]*)\n)*?\s*#\s*@package\s+(\S+)")
_LISTED_TWICE = re.compile(r"Multiple values for (\S+)\. |(\S+) appears more than once")


class Composed(NamedTuple):
    node: DictConfig  # must not be changed
    hydra: Tree  # Hydra's own settings
    given: set[str]  # the keys that the files set


class _Folder(ConfigSource):
    """A folder of configs that Hydra reads through our YAML reader and its limits."""

    left_out: ClassVar[set[str]] = set()  # groups to drop from the defaults of BASE
    extended: ClassVar[str | None] = None  # a primary config that is read as if it listed BASE

    @staticmethod
    def scheme() -> str:
        return "snaplaunch"

    def _file(self, config_path: str) -> Path:
        return Path(self.path, config_path.removesuffix(".yaml").lstrip("/") + ".yaml")

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        text = read_text(path, MAX_BYTES)
        check_nesting(text, str(path))
        data: Any = parse_text(text, path)
        if config_path.lstrip("/") == BASE:
            data["defaults"] = [entry for entry in data["defaults"] if not self.left_out & {*entry}]
        elif config_path.removesuffix(".yaml") == self.extended and isinstance(data, dict):
            data["defaults"] = [f"/{BASE}@_global_", *as_list(data.get("defaults"))]
        try:
            config = OmegaConf.create(data)
        except OmegaConfBaseException as error:
            raise Refusal(f"{path}: {error}") from error
        header = _PACKAGE.match(text)
        package = header[1] if header and header[1] != "_group_" else None  # Hydra 1.0's default
        if config_path.startswith("experiment/"):  # it would do nothing anywhere else
            package = package or "_global_"
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return opened(Path(self.path, config_path.lstrip("/"))).is_dir()

    def is_config(self, config_path: str) -> bool:
        with suppress(OSError):  # such as a name that is too long
            return opened(self._file(config_path)).is_file()
        return False

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = opened(Path(self.path, config_path)).iterdir()
        if results_filter == ObjectType.GROUP:
            return [entry.name for entry in entries if entry.is_dir() and entry.name[0] not in "._"]
        return [
            entry.name.removesuffix(".yaml") for entry in entries if entry.name.endswith(".yaml")
        ]


class _SearchPath(SearchPathPlugin):
    places: ClassVar[list[str]] = []

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for place in self.places:
            search_path.append("snaplaunch", place)


class Groups:
    """The configs that one command can choose from. `flags` are its `hydra.*` overrides."""

    def __init__(self, ours: Path, theirs: Path | None, context: Context, flags: Tree) -> None:
        self._ours, self._theirs, self._context = ours, theirs, context
        self._named = flags.get(CONFIG_NAME)
        self.primary = str(self._named or "config").removesuffix(".yaml")
        self._searched = flags.get("hydra.searchpath")
        self._folders = [theirs] if theirs else []
        for typed in flags.get(CONFIG_DIRS) or []:
            if not (folder := self._located(typed)).is_dir():
                raise Refusal(f"--config-dir {typed} is not a folder.")
            self._folders.append(folder)
        self._composed: dict[tuple[str, ...], Composed] = {}

    def _located(self, typed: str) -> Path:
        path, context = absolute(typed, self._context.cwd), self._context
        if path.is_relative_to(context.project):
            return context.top / path.relative_to(context.project)
        return path

    def file(self, name: str) -> Path | None:
        """Return the project's config file with this name, if there is one."""
        files = (folder / f"{name}.yaml" for folder in self._folders if folder != self._ours)
        return next(filter(Path.is_file, files), None)

    def _extends_ours(self, name: str, seen: tuple[str, ...] = ()) -> bool:
        """Whether a config lists BASE in its defaults, directly or through another config."""
        file = None if name in seen else self.file(name)
        if file is None:
            return name == BASE or (name == "config" and name not in seen)
        listed = read_mapping(file).get("defaults") if "defaults" in read_text(file) else None
        names = (entry.lstrip("/") for entry in as_list(listed) if isinstance(entry, str))
        return any(self._extends_ours(other, (*seen, name)) for other in names)

    @functools.cached_property
    def foreign_config(self) -> Path | None:
        """The primary config in the project's folder, if that is another Hydra application's."""
        if self._named or self._theirs in (None, self._ours):
            return None
        if primary := self.file("config"):
            try:
                return None if self._extends_ours("config") else primary
            except Refusal:
                return None if BASE in read_text(primary) else primary
        for file in sorted(self._folders[0].glob("*.yaml")):
            with suppress(Refusal):
                if "defaults" in read_mapping(file) and not self._extends_ours(file.stem):
                    return file
        return None

    @functools.cached_property
    def _places(self) -> list[str]:
        searched, primary = self._searched, self.file(self.primary)
        if searched is None and primary and not self.foreign_config:
            config = _Folder(BASE, f"{BASE}://{primary.parent}").load_config(primary.name).config
            searched = OmegaConf.select(config, "hydra.searchpath")
        if isinstance(searched, str):
            raise Refusal(f"hydra.searchpath must be a list, such as [{searched}].")
        entries = [str(entry).removeprefix("file://") for entry in searched or []]
        theirs = [
            *self._folders,
            *(entry if "://" in entry else self._located(entry) for entry in entries),
        ]
        order = [self._ours, *theirs] if self.foreign_config else [*theirs, self._ours]
        return [f"{BASE}://{place}" if isinstance(place, Path) else place for place in order]

    @contextmanager
    def _hydra(self) -> Iterator[ConfigLoader]:
        self._context.run_hooks()
        Plugins.instance().register(_Folder)
        Plugins.instance().register(_SearchPath)
        version: Any = {"version_base": None} if hydra.__version__.startswith("1.3.") else {}
        try:
            with ExitStack() as stack, warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")
                _SearchPath.places, _Folder.left_out = self._places, set()
                stack.callback(setattr, _SearchPath, "places", [])
                if self._named and not self._extends_ours(self.primary):
                    _Folder.extended = self.primary
                    stack.callback(setattr, _Folder, "extended", None)
                if any(place.startswith("pkg://") for place in self._places):
                    stack.enter_context(importing(self._context.import_roots))
                stack.enter_context(
                    hydra.initialize_config_module("hydra.conf", "launch", **version)
                )
                yield GlobalHydra.instance().config_loader()
        except MissingConfigException as error:
            raise self._missing(error) from error
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            reason = str(error) or str(error.__cause__)
            raise Refusal("Cannot compose the config:", reason) from error

    @functools.cache  # noqa: B019 (there are only a few, and they last as long as the command)
    def _listed(self, group: str, kind: ObjectType) -> list[str] | None:
        with self._hydra() as loader:
            sources = [source for source in loader.get_sources() if source.available()]
            found = [source.list(group, kind) for source in sources if source.is_group(group)]
        return sorted({*itertools.chain(*found)}) if found else None

    def names(self) -> list[str]:
        names = self._listed("", ObjectType.GROUP) or []
        return [name for name in names if self.is_choice(Override(name, "")) and name != "hydra"]

    def options(self, group: str) -> list[str]:
        return self._listed(group, ObjectType.CONFIG) or []

    def is_choice(self, override: Override) -> bool:
        group = override.key.partition("@")[0]
        if isinstance(override.value, dict) or ("." in group and "/" not in group):
            return False
        if self.foreign_config and group not in (*OUR_GROUPS, "experiment"):
            return group.startswith("hydra/")
        return self._listed(group, ObjectType.CONFIG) is not None

    def compose(self, choices: Sequence[Override]) -> Composed:
        """Compose with these group choices. This is the slow part of a sweep, so it is cached."""
        key = tuple(map(str, choices))
        if key not in self._composed:
            with self._hydra() as loader:
                config = self._compose(loader, {choice.key: _line(choice) for choice in choices})
                settings = unresolved(config.hydra)
                OmegaConf.set_struct(config, False)
                del config["hydra"]
                given = set(flatten(unresolved(config)))
                self._composed[key] = Composed(editable(config), settings, given)
        return self._composed[key]

    def _compose(self, loader: ConfigLoader, lines: dict[str, str]) -> DictConfig:
        name = self.primary
        experiment = lines.get("experiment")
        tried: set[str] = set()
        while True:
            # Our search path, with our reader, is installed already.
            overrides = ["hydra.searchpath=[]", *lines.values()]
            try:
                if experiment:
                    tree = loader.compute_defaults_list(name, overrides, RunMode.RUN).defaults_tree
                    for choice in _chosen_by_experiment(loader, tree):
                        lines.setdefault(choice.key, _line(choice))
                    experiment = None
                    continue
                return hydra.compose(name, overrides, return_hydra_config=True)
            except HydraException as error:
                attempt = f"{error} {lines} {_Folder.left_out}"
                if attempt in tried or not _fix_cause(error, lines):
                    raise
                tried.add(attempt)

    def _missing(self, error: MissingConfigException) -> Refusal:
        path = error.missing_cfg_file or ""
        group, _, name = path.rpartition("/")
        options = [
            option for option in self.options(group) if group or not option.startswith(("_", BASE))
        ]
        stored = f"If it is a structured config, put it in the ConfigStore in configs/{HOOKS}."
        return Refusal(
            f"There is no configs/{path}.yaml.",
            did_you_mean(name, options),
            f"The options for {group or '--config-name'} are: {', '.join(options)}.",
            stored if str(error).startswith("In '") and "Could not load" in str(error) else "",
        )


def _fix_cause(error: HydraException, lines: dict[str, str]) -> bool:
    """Fix the cause of a Hydra error that is not the user's fault. Return whether to retry."""
    missing = getattr(error, "missing_cfg_file", None) or ""
    absent = re.search(r"default list use \+(\S+?)=", str(error))
    twice = _LISTED_TWICE.search(str(error))
    key = absent[1] if absent else twice and (twice[1] or twice[2])
    line = lines.get(key or "", "")
    if missing.startswith("hydra/"):  # a plugin's config; it never runs, so it may be absent
        group, _, name = missing.rpartition("/")
        ConfigStore.instance().store(name, {}, group)
    elif key and absent and line:
        lines[key] = f"+{line}"
    elif key and twice and line.startswith("+"):
        lines[key] = line[1:]
    elif twice and key in OUR_GROUPS:  # the project lists the group too, and its position wins
        _Folder.left_out.add(key)
    else:
        return False
    return True


def _chosen_by_experiment(
    loader: ConfigLoader, tree: DefaultsTreeNode | InputDefault, inside: bool = False
) -> Iterator[Override]:
    """Yield an experiment's group choices, strongest first.

    Hydra would let those of config.yaml win.
    """
    node, children = (
        (tree.node, tree.children) if isinstance(tree, DefaultsTreeNode) else (tree, [])
    )
    if node.is_self() or node.is_deleted() or not (node.is_virtual() or node.get_name()):
        return
    path = "" if node.is_virtual() else node.get_config_path()
    if inside := inside or path.startswith("experiment/"):
        source = next(source for source in loader.get_sources() if source.is_config(path))
        content = plain(source.load_config(path).config, resolve=False)
        for entry in content.get("defaults", []) if isinstance(content, dict) else ():
            for key, option in entry.items() if isinstance(entry, dict) else ():
                if key.startswith("override /"):
                    yield Override(key.removeprefix("override /"), option)
    for child in reversed(children or []):
        yield from _chosen_by_experiment(loader, child, inside)


def _line(choice: Override) -> str:
    def quoted(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(quoted, value))}]"
        return QuotedString(str(value), Quote.single).with_quotes()

    if choice.prefix == "~":
        return f"~{choice.key}" + ("" if choice.value is None else f"={quoted(choice.value)}")
    return f"{choice.prefix[:1]}{choice.key}={quoted([] if choice.value is None else choice.value)}"
