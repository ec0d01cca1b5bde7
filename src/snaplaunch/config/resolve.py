"""Resolve a config's interpolations and launch values, once."""

import dataclasses
import json
import os
import re
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from snaplaunch.common.errors import Refusal
from snaplaunch.common.records import alternatives, field_types
from snaplaunch.config import schema
from snaplaunch.config.instantiate import build, is_target
from snaplaunch.config.limits import check_expansion
from snaplaunch.config.tree import Tree, flatten, lookup, map_text, under

_TOO_LONG_A_CHAIN = "Cannot resolve the config: too many values read one another in a chain."


@dataclass(frozen=True)
class Context:
    """What a config can learn about the launch."""

    cwd: Path
    project: Path
    commit_of: Callable[[Path], str | None]
    time: float
    import_roots: list[Path]  # where a launch value's `_target_` may live


def resolve(raw: Tree, hydra: Tree, context: Context) -> Tree:
    try:
        config = _with_resolvers(raw, hydra, context)
        for key in (*_launch_value_keys(raw), *schema.PATHS):
            _settle(config, key, context)
        return _plain(config)
    except OmegaConfBaseException as error:
        raise _unresolved(error) from error
    except RecursionError as error:
        raise Refusal(_TOO_LONG_A_CHAIN) from error


def resolve_keys(raw: Tree, keys: Iterable[str], hydra: Tree, context: Context) -> Tree:
    """Some top-level values, from a config whose other values may still be missing."""
    try:
        config = _with_resolvers(raw, hydra, context)
        for key in (*_launch_value_keys(raw), *schema.PATHS):
            with suppress(OmegaConfBaseException):
                _settle(config, key, context)
        values = {key: config[key] for key in keys}
        return {k: _plain(v) if OmegaConf.is_config(v) else v for k, v in values.items()}
    except OmegaConfBaseException as error:
        raise _unresolved(error) from error
    except RecursionError as error:
        raise Refusal(_TOO_LONG_A_CHAIN) from error


def _unresolved(error: OmegaConfBaseException) -> Refusal:
    key, cause = error.full_key, str(error).partition("\n")[0]
    if isinstance(error, MissingMandatoryValue):
        return Refusal(f"{key} has no value.", f"Give it one: {key}=...")
    for_shell = str(key).startswith(("env.before_train_commands", "dataset.path"))
    hint = "For the shell's ${NAME}, write $NAME or \\${NAME}." if for_shell else ""
    return Refusal(f"Cannot resolve {key or 'the config'}: {cause}", hint)


def _settle(config: DictConfig, key: str, context: Context) -> None:
    """Compute a launch value or make a path absolute, before other values read it."""
    value = OmegaConf.select(config, key, throw_on_missing=True)
    if isinstance(value, DictConfig) and "_target_" in value:
        value = _compute(key, _plain(value), context)
    elif key in schema.PATHS and isinstance(value, str | int):
        is_staged = key == "dataset.path" and config.dataset.get("path_for_slurm_job")
        on_node = is_staged and str(value).startswith("$")
        value = value if on_node else str(absolute(str(value), context.cwd))
    else:
        return
    OmegaConf.update(config, key, literal(value), merge=False)


def absolute(path: str, cwd: Path) -> Path:
    return Path(os.path.normpath(cwd / os.path.expanduser(path)))


def literal(value: Any) -> Any:
    """Escape a final value, so that resolving it gives it back."""
    return map_text(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def references(value: Any, keys: Iterable[str]) -> bool:
    """Whether an unresolved value reads any of `keys`, or a section that holds one."""
    read = re.findall(r"\$\{\s*(\.*)([\w.-]+)\s*\}", json.dumps(value))
    return any(
        f".{name}." in f".{key}." if relative else under(key, [name]) or under(name, [key])
        for relative, name in read
        for key in keys
    )


def masked_keys(raw: Tree) -> list[str]:
    """The keys whose values came from `oc.env` or `env.variables`, however indirectly."""
    leaves = flatten(raw)
    pending = {key: value for key, value in leaves.items() if "${" in str(value)}
    masked = {key for key in leaves if key.startswith("env.variables.")}
    masked |= {key for key, value in pending.items() if "oc.env:" in str(value)}
    while more := {key for key in pending.keys() - masked if references(pending[key], masked)}:
        masked |= more
    computed = [
        key for key in _launch_value_keys(raw) if any(under(each, [key]) for each in masked)
    ]
    return sorted({*masked, *computed})


def _with_resolvers(raw: Tree, hydra: Tree, context: Context) -> DictConfig:
    check_expansion(raw)
    setup_globals()
    resolvers: dict[str, Callable[..., Any]] = {
        "now": lambda pattern: datetime.fromtimestamp(context.time).strftime(pattern),
        "hydra": lambda key: _from_hydra(hydra, key),
        "snaplaunch.project": lambda: str(context.project),
        "snaplaunch.git_hash": lambda path: (
            context.commit_of(absolute(path, context.cwd)) or "nogit"
        )[:7],
        "snaplaunch.device": lambda gpus: "cpu" if gpus in (0, "0") else "cuda",
        "snaplaunch.ranks": lambda gpus: 1 if gpus in (0, "0") else gpus,
    }
    for name, resolver in resolvers.items():
        OmegaConf.register_new_resolver(name, resolver, replace=True)
    return OmegaConf.create(raw)


def _from_hydra(hydra: Tree, key: str) -> Any:
    value = lookup(hydra, key)
    if not isinstance(value, str | int | float | list | dict | None) or value == "???":
        raise LookupError(f"Hydra has no {key} here; the run's folder is ${{project_release_dir}}")
    return value


def _plain(config: DictConfig) -> Tree:
    return cast(Tree, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))


def _launch_value_keys(node: Any, cls: type = schema.Settings, prefix: str = "") -> Iterator[str]:
    """Our keys that hold a plain value but were given a `_target_`, or may refer to one."""
    for name, hint in field_types(cls).items() if isinstance(node, dict) else ():
        value, key = node.get(name), prefix + name
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from _launch_value_keys(value, hint, f"{key}.")
        elif hint == dict[str, schema.Scalar] and isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner, item in value.items() if _may_be_target(item))
        elif _may_be_target(value) and not _takes_mapping(hint):
            yield key


def _takes_mapping(hint: Any) -> bool:
    return any(typing.get_origin(option) is dict for option in alternatives(hint))


def _may_be_target(value: Any) -> bool:
    return is_target(value) or (
        isinstance(value, str) and bool(re.fullmatch(r"\$\{[\w.]+\}", value))
    )


def _compute(key: str, node: Tree, context: Context) -> Any:
    path, write_bytecode = sys.path[:], sys.dont_write_bytecode
    sys.path.extend(map(str, context.import_roots))
    sys.dont_write_bytecode = True  # a refusal and print_only leave nothing behind
    try:
        value = build(node, plain=True)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise Refusal(f"Cannot compute {key} with {node['_target_']}: {cause}") from error
    finally:
        sys.path[:], sys.dont_write_bytecode = path, write_bytecode
    return str(value) if isinstance(value, Path) else value
