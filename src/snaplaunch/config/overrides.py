"""Parse overrides in Hydra's grammar into plain values, and apply them to a config."""

import dataclasses
import enum
import functools
import itertools
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser import types
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import Container, DictConfig, OmegaConf

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import alternatives, field_types
from snaplaunch.common.wording import show
from snaplaunch.config import schema
from snaplaunch.config.schema import check_key, check_text
from snaplaunch.config.tree import ABSENT, Tree, flatten, is_target, lookup, under

MAX_NESTING = 16  # of `${...}` inside `${...}`
CONFIG_NAME, CONFIG_DIRS = "hydra.job.config_name", "hydra.config_dirs"  # stand for the two flags
ARGUMENTS = "hydra.arguments"  # stands for the words after `--`
APP = "app."  # starts a key of a Hydra application
SEARCH_KEYS = (CONFIG_NAME, CONFIG_DIRS, "hydra.searchpath")
_KINDS = {"": "CHANGE", "+": "ADD", "++": "FORCE_ADD", "~": "DEL", "extend ": "EXTEND_LIST"}
_IGNORED = re.compile(r"[+~]*hydra[./](?!launcher|sweeper|mode=|searchpath=|job\.(name=|env_set))")
_NAMES_AND_FILES = ("resume", "init_from", "code_from", "after_run", "config_file", "series")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    prefix: str = ""  # one of `_KINDS`

    @classmethod
    def of(cls, key: str, value: Any) -> "Override":
        """Build an override from a key that may have a prefix or be an alias."""
        check_key(key)
        check_text(key, f"The key {key!r}")
        bare = key.lstrip("+~")
        if canonical_key(bare) == "resume" and isinstance(value, bool):
            value = "latest" if value else None
        if (prefix := key.removesuffix(bare)) not in _KINDS:
            raise Refusal(f"The key {key} may start with +, ++ or ~, and no other marks.")
        return cls(canonical_key(bare), value, prefix)

    def __str__(self) -> str:
        is_bare = self.prefix == "~" and self.value is None
        return self.prefix + self.key + ("" if is_bare else f"={show(self.value)}")

    @property
    def is_for_hydra(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))

    def same_as(self, other: "Override") -> bool:
        return str(self).lstrip("+") == str(other).lstrip("+")


def canonical_key(key: str) -> str:
    section, _, option = key.partition(".")
    if section in ("sbatch_args", "srun_args") and option:
        return f"{section}.{option.lstrip('-').replace('-', '_')}"
    return re.sub(r"^hydra\.job\.env_set\b", "env.variables", schema.ALIASES.get(key, key))


def from_mapping(mapping: Tree) -> list[Override]:
    """Turn a flat or nested mapping into overrides."""
    leaves = flatten(mapping, whole=lambda node: "_target_" in node)
    return [Override.of(key, value) for key, value in leaves.items()]


def value_of(key: str, overrides: Iterable[Override]) -> Any:
    """Return the value of the last override of `key`, or None."""
    return {override.key: override.value for override in overrides}.get(key)


def wants_text(key: str) -> bool:
    """Whether `key=1.10` means the text 1.10."""
    hint: Any = schema.Settings
    for part in key.split("."):
        hint = field_types(hint).get(part) if dataclasses.is_dataclass(hint) else None  # type: ignore[arg-type]
    options = alternatives(hint)
    return (str in options and float not in options) or key.startswith("env.variables.")


def check_nesting(text: str, where: str) -> None:
    depth = 0
    for token in re.findall(r"\$\{|\}", text):
        depth = max(0, depth - 1) if token == "}" else depth + 1
        if depth > MAX_NESTING:
            raise Refusal(f"{where} nests ${{...}} deeper than the limit of {MAX_NESTING} levels.")


def parse(lines: Iterable[str]) -> tuple[list[Override], list[str]]:
    """Return the plain overrides and the sweep lines. Drop those for Hydra's folders and logs."""
    overrides, swept = [], []
    for line in itertools.filterfalse(_IGNORED.match, lines):
        parsed = parse_line(line)
        key = parsed.get_key_element()
        if parsed.is_sweep_override():
            swept.append(line)
            continue
        value = parsed.value()
        name = Override.of(key, value).key
        is_switch = name == "resume" and isinstance(value, bool)
        if isinstance(value, int | float) and wants_text(name) and not is_switch:
            value = line.partition("=")[2].strip()
        elif isinstance(value, list) and wants_text(name):
            words = line.partition("=")[2].strip()[1:-1].split(",")
            if len(words) == len(value):  # so that 1.10 stays 1.10 in a list too
                pairs = zip(value, map(str.strip, words), strict=True)
                value = [word if type(item) in (int, float) else item for item, word in pairs]
        override = Override.of(key, value)
        extends = parsed.type.name == _KINDS["extend "]
        overrides.append(dataclasses.replace(override, prefix="extend ") if extends else override)
    return overrides, swept


@functools.cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def parse_line(line: str) -> types.Override:
    key, equals, value = line.partition("=")
    check_key(key if equals else "")
    check_nesting(value, key)
    if re.search("[\ud800-\udfff]", line):
        raise Refusal(f"The override {line!a} is not valid UTF-8.")
    try:
        return _parser().parse_overrides([line])[0]
    except (HydraException, RecursionError) as error:
        if not equals or not re.fullmatch(r"[+~]*[\w.@/$-]+", key, re.ASCII):
            raise Refusal(
                f"Cannot read {line!r}. An override has the form key=value.",
                "A script's own arguments go after --, or in script_args='...'.",
            ) from error
        is_text = key in _NAMES_AND_FILES or (key.startswith("script_") and value[:1] != "[")
        if is_text:  # such values often contain `=`
            return _parser().parse_overrides([quoted(line)])[0]
        if value.endswith(","):
            raise Refusal(
                f"{line} ends in a comma. Put no space between its values.", quoting_advice(line)
            ) from error
        if unknown := re.search(r"Unknown function '\w+'", str(error)):
            how = "For a log scale, write tag(log,interval(1e-5,1))."
            advice = how if "interval(" in value else quoting_advice(line)
            raise Refusal(f"Hydra cannot parse {line}: {unknown[0]}.", advice) from error
        reason = str(error).partition("\n")[0].partition(" expecting ")[0]
        raise Refusal(f"Hydra cannot parse {line}: {reason}", quoting_advice(line)) from error


def as_word(key: str, value: Any) -> str:
    """Format an override that Hydra parses back to this value."""

    def text(item: Any) -> str:
        if isinstance(item, list):
            return f"[{','.join(map(text, item))}]"
        if isinstance(item, dict):
            return "{" + ",".join(f"{name}:{text(inner)}" for name, inner in item.items()) + "}"
        if not isinstance(item, str):
            return show(item)
        is_plain = (
            re.fullmatch(r"[\w./-]+", item, re.ASCII) and parse_line(f"a={item}").value() == item
        )
        return item if is_plain else types.QuotedString(item, types.Quote.double).with_quotes()

    return key if key.startswith("~") and value is None else f"{key}={text(value)}"


def quoted(line: str) -> str:
    key, _, value = line.partition("=")
    return f"{key}={types.QuotedString(value, types.Quote.double).with_quotes()}"


def quoting_advice(line: str) -> str:
    return f"If the value is plain text, quote it like this: {shlex.quote(quoted(line))}"


def apply(config: DictConfig, overrides: Iterable[Override], *, all_ours: bool = False) -> None:
    """Apply values as Hydra does, except that `+` and `~` on our own keys always work.

    The user need not know whether such a key has a value. `all_ours` extends that to every key.
    """
    for override in overrides:
        key, value, prefix = override.key, override.value, override.prefix
        is_open = under(key, schema.OPEN)
        is_ours = all_ours or is_open or key in schema.KEYS
        if prefix == "~" and is_ours and value is None:
            if lookup(unresolved(config), key) is ABSENT:
                continue
            _apply_with_hydra(config, Override(key, 0, "++"))  # Hydra 1.3 cannot delete a null
        elif (prefix == "+" and is_ours) or (prefix == "" and is_open):
            prefix = "++"
        elif prefix == "" and is_target(value) and lookup(unresolved(config), key) is not ABSENT:
            prefix = "++"  # another target takes other arguments
        _apply_with_hydra(config, Override(key, value, prefix))
        if isinstance(value, dict):
            use_canonical_keys(config)


def _apply_with_hydra(config: DictConfig, override: Override) -> None:
    """Apply one override with Hydra's private method.

    The only public way is to compose afresh, which would take 60 ms for each trial of a sweep, and
    cannot start from a run's frozen config.
    """
    from hydra._internal.config_loader_impl import ConfigLoaderImpl

    key, _, package = override.key.partition("@")
    kind = types.OverrideType[_KINDS[override.prefix]]
    is_bare = override.prefix == "~" and override.value is None
    value_type = None if is_bare else types.ValueType.ELEMENT
    parsed = types.Override(kind, key, value_type, override.value, package or None, str(override))
    try:
        ConfigLoaderImpl._apply_overrides_to_config([parsed], config)
    except (HydraException, LookupError, TypeError, ValueError) as error:
        cause = error.__cause__ or error
        if str(error).startswith("Could not override"):
            inner = getattr(cause, "full_key", None) if isinstance(override.value, dict) else None
            raise schema.unknown_key(inner or key, unresolved(config)) from error
        reason = str(cause).partition("\n    full_key")[0].strip()
        raise Refusal(f"Cannot apply {override}: {reason}") from error


def use_canonical_keys(config: DictConfig) -> None:
    """Rename keys to their canonical spelling. Of two spellings, the later wins."""
    raw = unresolved(config)
    for section in ("sbatch_args", "srun_args"):
        if isinstance(options := raw.get(section), dict):
            names = (canonical_key(f"{section}.{name}").partition(".")[2] for name in options)
            config[section] = dict(zip(names, options.values(), strict=True))
    for alias, key in schema.ALIASES.items():
        if (value := lookup(raw, alias)) is not ABSENT:
            apply(config, [Override(alias, None, "~"), Override.of(key, value)], all_ours=True)
    if isinstance(raw.get("resume"), bool):
        apply(config, [Override.of("resume", raw["resume"])])


def editable(config: DictConfig) -> DictConfig:
    """Prepare a config for overrides: fill in our defaults, and turn on struct mode."""

    def fill(defaults: Tree, given: Tree, prefix: str) -> None:
        for name, value in defaults.items():
            if name not in given:
                OmegaConf.update(config, prefix + name, value, force_add=True)
            elif isinstance(value, dict) and isinstance(given[name], dict):
                fill(value, given[name], f"{prefix}{name}.")

    fill(schema.defaults(), unresolved(config), "")
    OmegaConf.set_struct(config, True)
    use_canonical_keys(config)
    return config


def unresolved(config: DictConfig) -> Tree:
    tree: Tree = plain(config, resolve=False)
    return tree


def plain(config: Container, *, resolve: bool) -> Any:
    return simple(
        OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve, enum_to_str=True)
    )


def simple(value: Any) -> Any:
    """Convert a value to types that YAML and JSON can hold. A structured config has others."""
    if isinstance(value, dict):
        return {key: simple(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(simple, value))
    if isinstance(value, enum.Enum):
        return value.name
    return value if isinstance(value, str | int | float | None) else str(value)


def key_of(word: str) -> str:
    return word.partition("=")[0].lstrip("+~")
