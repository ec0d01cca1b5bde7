"""Compose config groups with Hydra. No other module touches Hydra's internals."""

import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins import basic_launcher, basic_sweeper  # noqa: F401 (they register)
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.core_plugins.importlib_resources_config_source import (
    ImportlibResourcesConfigSource,
)
from hydra._internal.core_plugins.structured_config_source import StructuredConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from snaplaunch.common.errors import Refusal, did_you_mean
from snaplaunch.config.files import MAX_BYTES, parse_text, read_mapping, read_text
from snaplaunch.config.limits import check_nesting
from snaplaunch.config.overrides import Override, value_of
from snaplaunch.config.schema import as_list
from snaplaunch.config.tree import Tree

BASE = "snaplaunch"
"""The config that a project's own config.yaml lists in its defaults, to extend ours."""


class _ForgivingFiles(FileConfigSource):
    """Hydra's file source, reading through our one reader."""

    @staticmethod
    def scheme() -> str:
        return "forgiving"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = read_text(path, MAX_BYTES)
        check_nesting(text, str(path))
        try:
            header = self._get_header_dict(text.replace("\t", " "))
            config = OmegaConf.create(parse_text(text, path))
        except (ValueError, OmegaConfBaseException) as error:
            raise Refusal(f"{path}: {error}") from error
        if header["package"] == "_group_":  # Hydra 1.0's spelling of the default
            header["package"] = None
        if config_path.startswith("experiment/"):  # it would do nothing anywhere else
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, self.full_path(), config, header)


@dataclass(frozen=True)
class Composed:
    tree: Tree  # unresolved
    hydra: Tree  # what `${hydra:...}` can read

    @property
    def choices(self) -> Tree:
        return cast(Tree, self.hydra["runtime"]["choices"])


class Groups:
    """The project's configs/ folder, if it has one, laid over ours."""

    def __init__(self, ours: Path, theirs: Path | None) -> None:
        self.folders = [theirs, ours] if theirs and theirs != ours else [ours]
        self._composed: dict[tuple[str, ...], Composed] = {}

    def names(self) -> list[str]:
        files = (file for folder in self.folders for file in folder.glob("*/*.yaml"))
        return sorted({file.parent.name for file in files})

    def options(self, group: str) -> list[str]:
        return sorted(
            {file.stem for each in self.folders for file in (each / group).glob("*.yaml")}
        )

    def is_choice(self, override: Override) -> bool:
        group = override.key.partition("@")[0]
        is_group = any((folder / group).is_dir() for folder in self.folders)
        return is_group and not isinstance(override.value, dict)

    @functools.cached_property
    def foreign_config(self) -> Path | None:
        """The project's config.yaml, if it belongs to another Hydra application."""
        path = self.folders[0] / "config.yaml"
        if len(self.folders) == 1 or not path.is_file():
            return None
        text = read_text(path, MAX_BYTES)
        if BASE not in text:
            return path
        defaults = read_mapping(path).get("defaults")
        return None if isinstance(defaults, list) and BASE in defaults else path

    def compose(self, choices: Sequence[Override]) -> Composed:
        """Compose once for each choice of groups; that is the slow part of a sweep."""
        key = tuple(map(str, choices))
        if key not in self._composed:
            self._composed[key] = self._compose(choices)
        return self._composed[key]

    def _compose(self, choices: Sequence[Override]) -> Composed:
        # A group that the defaults list lacks needs a `+`, and one that it has must not get one.
        lines = {choice.key: _line(choice) for choice in [*self._implied(choices), *choices]}
        while True:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")
                    config = self._loader.load_configuration(
                        "config", [*lines.values()], RunMode.RUN
                    )
                tree = cast(Tree, OmegaConf.to_container(config))
                return Composed(tree, tree.pop("hydra"))
            except MissingConfigException as error:
                raise self._missing(error) from error
            except (HydraException, OmegaConfBaseException, ValueError) as error:
                absent = [key for key in lines if f"list use +{key}=" in str(error)]
                if not absent or lines[absent[0]].startswith("+"):
                    raise Refusal("Cannot compose the config:", str(error)) from error
                lines[absent[0]] = f"+{lines[absent[0]]}"

    def _implied(self, choices: Sequence[Override]) -> Iterator[Override]:
        """An experiment's choices of groups, which Hydra would let lose to config.yaml's."""
        for name in as_list(value_of("experiment", choices)):
            files = (folder / "experiment" / f"{name}.yaml" for folder in self.folders)
            file = next(filter(Path.is_file, files), None)
            for entry in as_list(read_mapping(file).get("defaults")) if file else ():
                for key, option in entry.items() if isinstance(entry, dict) else ():
                    if key.startswith("override /"):
                        yield Override(key.removeprefix("override /"), option)

    @functools.cached_property
    def _loader(self) -> ConfigLoaderImpl:
        version.setbase("1.3")
        for source in (
            _ForgivingFiles,
            ImportlibResourcesConfigSource,
            StructuredConfigSource,
            FileConfigSource,
        ):
            SourcesRegistry.instance().register(source)
        search_path = ConfigSearchPathImpl()
        search_path.append("hydra", "pkg://hydra.conf")
        for folder in self.folders[:: -1 if self.foreign_config else 1]:
            search_path.append("main", f"forgiving://{folder}")
        search_path.append("schema", "structured://")
        return ConfigLoaderImpl(search_path)

    def _missing(self, error: MissingConfigException) -> Refusal:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        if not group:
            return Refusal(str(error).partition("\n")[0])
        options = self.options(group)
        return Refusal(
            f"There is no configs/{group}/{name}.yaml.",
            did_you_mean(name, options),
            f"The options for {group} are: {', '.join(options)}.",
        )


def _line(choice: Override) -> str:
    def quoted(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(map(quoted, value))}]"
        return QuotedString(str(value), Quote.single).with_quotes()

    if choice.prefix == "~":
        return f"~{choice.key}"
    return f"{choice.key}={quoted([] if choice.value is None else choice.value)}"
