"""Resolve a config's interpolations and launch values, once."""

import copy
import dataclasses
import functools
import json
import os
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import omegaconf
from hydra.core.utils import setup_globals
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from snaplaunch.common.errors import Refusal, Warn
from snaplaunch.common.records import alternatives, field_types
from snaplaunch.config import schema
from snaplaunch.config.hooks import importing, run_hooks
from snaplaunch.config.instantiate import build
from snaplaunch.config.overrides import check_nesting, plain, simple, unresolved
from snaplaunch.config.tree import ABSENT, Tree, assign, flatten, is_target, lookup, map_text, under
from snaplaunch.runs.folder import Run

HOOKS = "snaplaunch_hooks.py"
_USED_IN_THE_RUN = (
    "script_args",
    "script_resume_args",
    "script_checkpoint",
    "script_metrics_file",
    "env.variables",
    "env.before_train_commands",
)

MAX_INTERPOLATIONS = 10_000  # that one value needs, counting those of the values that it reads
MAX_TEXT = 1_000_000  # characters of one value, once it is resolved
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.[\w.]+:\s*['\"]?)?(\.*)([\w.\[\]-]+)")


@dataclass(frozen=True)
class Context:
    """The facts about a launch that resolvers and hooks use."""

    cwd: Path
    project: Path
    commit_of: Callable[[Path], str | None]
    time: float
    top: Path  # where the project's files are: the checkout, or a release
    import_roots: list[Path]  # for hooks, and for a launch value's `_target_`
    hooks: Path | None = None

    def run_hooks(self) -> None:
        if self.hooks and self.hooks.is_file():
            run_hooks(self.hooks, self.import_roots)


def resolve(
    config: DictConfig,
    hydra: Tree,
    context: Context,
    paths: Tree | None = None,
    *,
    raw: Tree | None = None,
) -> Tree:
    """Resolve every value. Our path keys become absolute, or take their value from `paths`.

    Pass the unresolved config as `raw` if it is at hand, to save converting it again.
    """
    raw = raw or unresolved(config)
    with _resolving(config, hydra, context, raw) as launch_values:
        if any(
            is_target(lookup(raw, key)) or is_target(_select(config, key)) for key in launch_values
        ):
            config = copy.deepcopy(config)
            for key in launch_values:
                _compute(config, key, context)
            raw = unresolved(config)
        tree: Tree = _filled_in(raw, lambda: config)
        written = {key: lookup(tree, key) for key in schema.PATHS}
        given = [key for key, value in written.items() if value is not None]
        paths = {key: _path(config, key, context) for key in given} | (paths or {})
        if relative := [key for key, path in paths.items() if path and path != written[key]]:
            _use_absolute_paths(tree, copy.deepcopy(config), {key: paths[key] for key in relative})
        return tree


def _filled_in(raw: Any, node: Callable[[], Any]) -> Any:
    """Return `raw` with its interpolations read from `node`. Reading every value is slow."""
    if isinstance(raw, dict):
        return {key: _filled_in(item, partial(_child, node, key)) for key, item in raw.items()}
    if isinstance(raw, list):
        return [_filled_in(item, partial(_child, node, at)) for at, item in enumerate(raw)]
    if not isinstance(raw, str) or not ("${" in raw or raw == "???"):
        return raw
    value = node()
    return plain(value, resolve=True) if OmegaConf.is_config(value) else simple(value)


def _child(node: Callable[[], Any], key: object) -> Any:
    return node()[key]


def _use_absolute_paths(tree: Tree, config: DictConfig, paths: dict[str, str]) -> None:
    """Make our path keys absolute, also where they start a word of `_USED_IN_THE_RUN`.

    Interpolation sees a path as it was written, and the ranks would not find a relative one from
    their own folder.
    """
    undoubled = {f"/{path}": f"/{lookup(tree, key)}" for key, path in paths.items()}

    def undouble(text: str) -> str:
        for doubled in sorted(undoubled, key=len, reverse=True):
            text = text.replace(doubled, undoubled[doubled])
        return text

    for key, path in paths.items():
        OmegaConf.update(config, key, literal(path))
        assign(tree, key, path)
    for key in _USED_IN_THE_RUN:
        if (value := _select(config, key)) is not None:
            assign(tree, key, map_text(value, undouble))


def warn_of_relative_paths(raw: Tree, tree: Tree, warn: Warn) -> None:
    """Warn of each user key that is relative because it starts with a path key."""
    for key, value in flatten(raw).items():
        read = re.match(r"\$\{([\w.]+)\}", str(value))
        if read and read[1] in schema.PATHS and not under(key, (*schema.PATHS, *_USED_IN_THE_RUN)):
            path = lookup(tree, key)
            if isinstance(path, str) and not path.startswith(("/", "$")):
                warn(
                    f"{key} is {path}, which the run will look for in its own folder. "
                    f"To avoid that, give {read[1]} as an absolute path."
                )


def resolve_keys(config: DictConfig, keys: Iterable[str], hydra: Tree, context: Context) -> Tree:
    """Resolve only `keys`, so that the config's other values may still be missing."""
    with _resolving(config, hydra, context, unresolved(config)) as launch_values:
        for key in launch_values:
            with suppress(OmegaConfBaseException):
                _compute(config, key, context)
        return {
            key: _path(config, key, context) if key in schema.PATHS else _select(config, key)
            for key in keys
        }


@contextmanager
def _resolving(config: DictConfig, hydra: Tree, context: Context, raw: Tree) -> Iterator[list[str]]:
    """Yield the keys that may be launch values, and turn OmegaConf's errors into refusals."""
    try:
        check_expansion(raw)
        register_resolvers(hydra, context)
        yield list(_launch_value_keys(raw))
    except RecursionError as error:
        cause = "too many values read one another in a chain"
        raise Refusal(f"Cannot resolve the config: {cause}.") from error
    except MissingMandatoryValue as error:
        key = error.full_key
        raise Refusal(f"{key} has no value.", f"Give it one: {key}=...") from error
    except OmegaConfBaseException as error:
        key, cause, hint = error.full_key, str(error).partition("\n")[0], ""
        if "Unsupported interpolation type" in cause:
            hint = f"Register that resolver in configs/{HOOKS}."
        if str(key).startswith(("env.before_train_commands", "dataset.path")):
            hint = f"For the shell's ${{NAME}}, write $NAME or \\${{NAME}}. {hint}".strip()
        raise Refusal(f"Cannot resolve {key or 'the config'}: {cause}", hint) from error


def register_resolvers(hydra: Tree, context: Context) -> None:
    """Register our resolvers. They are global, so this is repeated for each config."""

    def from_hydra(key: str, *, _root_: DictConfig) -> Any:
        if key in ("runtime.output_dir", "run.dir"):
            return str(Run(Path(_path(_root_, "project_release_dir", context) or "")).output)
        if (value := lookup(hydra, key)) is ABSENT:
            known = "runtime.output_dir, runtime.cwd, runtime.choices and job.name"
            raise LookupError(f"hydra:{key} has no meaning here. These have: {known}")
        return OmegaConf.create([value], parent=_root_)[0]  # it may read other keys

    setup_globals()
    _remember_parsed_interpolations()
    resolvers: dict[str, Callable[..., Any]] = {
        "now": lambda pattern: datetime.fromtimestamp(context.time).strftime(pattern),
        "hydra": from_hydra,
        "snaplaunch.project": lambda: str(context.project),
        "snaplaunch.git_hash": lambda path: (
            context.commit_of(absolute(path, context.cwd)) or "nogit"
        )[:7],
        "snaplaunch.device": lambda gpus: "cpu" if gpus in (0, "0") else "cuda",
        "snaplaunch.ranks": lambda gpus: 1 if gpus in (0, "0") else gpus,
    }
    is_renamed = not omegaconf.__version__.startswith("2.3.")
    register = getattr(OmegaConf, "register_resolver" if is_renamed else "register_new_resolver")
    for name, resolver in resolvers.items():
        register(name, resolver, replace=True)


@functools.cache
def _remember_parsed_interpolations() -> None:
    """Cache OmegaConf's parsing of `${...}`, which is most of the cost of resolving."""
    base: Any = omegaconf.base
    base.parse = functools.lru_cache(1024)(base.parse)


def _select(config: DictConfig, key: str) -> Any:
    value = OmegaConf.select(config, key, throw_on_missing=True)
    return plain(value, resolve=True) if OmegaConf.is_config(value) else value


def _path(config: DictConfig, key: str, context: Context) -> str | None:
    is_staged = key == "dataset.path" and _select(config, "dataset.path_for_slurm_job")
    value = _select(config, key)
    if not isinstance(value, str | int | Path):
        return None
    on_node = is_staged and str(value).startswith("$")
    return str(value if on_node else absolute(str(value), context.cwd))


def _compute(config: DictConfig, key: str, context: Context) -> None:
    """Replace a launch value's `_target_` node by its result, before other values read it."""
    if not is_target(node := _select(config, key)):
        return
    try:
        with importing(context.import_roots):
            value = build(node, plain=True)
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise Refusal(f"Cannot compute {key} with {node['_target_']}: {cause}") from error
    result = literal(str(value) if isinstance(value, Path) else value)
    OmegaConf.update(config, key, result, merge=False)


def absolute(path: str, cwd: Path) -> Path:
    return Path(os.path.normpath(cwd / os.path.expanduser(path)))


def literal(value: Any) -> Any:
    """Escape a final value, so that it resolves to itself."""
    return map_text(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def references(value: Any, keys: Iterable[str]) -> bool:
    """Whether an unresolved value reads any of `keys`, or a section that holds one."""
    read = re.findall(r"\$\{\s*(\.*)([\w.-]+)\s*\}", json.dumps(value))
    return any(
        f".{name}." in f".{key}." if relative else under(key, [name]) or under(name, [key])
        for relative, name in read
        for key in keys
    )


def variables_read(value: Any) -> dict[str, bool]:
    """Return the variables that an unresolved value reads, and whether each lacks a default."""
    found = re.findall(r"""oc\.env:\s*['"]?(\w+)['"]?\s*([,}])""", str(value))
    return {name: end == "}" for name, end in found}


def followers(formulas: Tree, candidates: set[str], changed: set[str]) -> set[str]:
    """Return the candidates that depend on a changed key, directly or not."""
    reached = set(changed)
    while more := {key for key in candidates - reached if references(formulas[key], reached)}:
        reached |= more
    return reached - changed


def masked_keys(raw: Tree) -> list[str]:
    """Return the keys whose values come from `oc.env` or `env.variables`, directly or not."""
    leaves = flatten(raw)
    pending = {key: value for key, value in leaves.items() if "${" in str(value)}
    masked = {key for key in leaves if key.startswith("env.variables.")}
    masked |= {key for key, value in pending.items() if "oc.env:" in str(value)}
    while more := {key for key in pending.keys() - masked if references(pending[key], masked)}:
        masked |= more
    computed = [
        key for key in _launch_value_keys(raw) if any(under(inner, [key]) for inner in masked)
    ]
    return sorted({*masked, *computed})


def _launch_value_keys(node: Any, cls: type = schema.Settings, prefix: str = "") -> Iterator[str]:
    """Yield our keys that take a plain value but have a `_target_`, or may refer to one."""
    for name, value in node.items() if isinstance(node, dict) else ():
        hint, key = field_types(cls).get(name), f"{prefix}{name}"
        if hint is None or not (isinstance(value, dict) or _may_be_target(value)):
            continue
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


def check_expansion(raw: Tree) -> None:
    """Refuse values that read each other so often that resolving them would not end."""
    open_keys: set[str] = set()

    @functools.cache
    def cost(key: str) -> tuple[int, int]:
        """Return how many interpolations a key needs, and its resolved length."""
        value = lookup(raw, key)
        if value is ABSENT:  # a parent key may be an interpolation
            parent = key.rpartition(".")[0]
            return cost(parent) if isinstance(lookup(raw, parent), str) else (0, 0)
        if key in open_keys:  # a cycle, which OmegaConf reports
            return 0, 0
        open_keys.add(key)
        read = _keys_read(key, value)
        costs = list(map(cost, read))
        open_keys.remove(key)
        is_text = isinstance(value, str)
        steps = sum(pair[0] for pair in costs) + (len(read) if is_text else 0)
        size = sum(pair[1] for pair in costs) + (len(value) if is_text else 0)
        if is_text and read and (steps > MAX_INTERPOLATIONS or size > MAX_TEXT):
            raise Refusal(
                f"{key} expands beyond the limits of {MAX_INTERPOLATIONS:,} interpolations "
                f"and {MAX_TEXT:,} characters."
            )
        return steps, size

    for key in (key for key, value in raw.items() if "${" in str(value)):
        cost(str(key))


def _keys_read(key: str, value: Any) -> list[str]:
    """Return a container's children, or the keys that a string interpolates."""
    if isinstance(value, dict | list):
        names = value if isinstance(value, dict) else range(len(value))
        return [f"{key}.{name}" for name in names]
    if not isinstance(value, str) or "${" not in value:
        return []
    check_nesting(value, key)
    return [
        ".".join([*(key.split(".")[: -len(dots)] if dots else []), *re.findall(r"[\w-]+", name)])
        for dots, name in _REFERENCE.findall(value)
    ]
