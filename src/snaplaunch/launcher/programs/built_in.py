"""The built-in loop as an entry point: check the config and the interpreter for what it needs."""

import inspect
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaplaunch.checkpoints.manifest import MANIFEST_FILE, Manifest, is_checkpoint
from snaplaunch.checkpoints.weight_files import published_in
from snaplaunch.common.errors import Refusal, Warn, did_you_mean
from snaplaunch.common.records import Unreadable, names_in, read_if_whole, read_record
from snaplaunch.common.wording import count
from snaplaunch.config.compose import Config
from snaplaunch.config.files import read_frozen
from snaplaunch.config.monitor import no_direction
from snaplaunch.config.schema import SCRIPT_KEYS, Settings, defaults
from snaplaunch.config.tree import lookup
from snaplaunch.environments.packages import Interpreter
from snaplaunch.launcher.programs.entry_point import EntryPoint, Start
from snaplaunch.launcher.sources.code import CodeSource
from snaplaunch.release.freeze import import_roots
from snaplaunch.release.own_code import PACKAGE
from snaplaunch.runs.folder import Run
from snaplaunch.runs.spec import divisors

_BUILT_IN_THE_JOB = (
    "model",
    "dataset",
    "training.optimizer",
    "training.schedule",
    "training.loss",
    "training.metrics",
)
_OF_A_SCRIPT = [key for key, value in defaults().items() if key in SCRIPT_KEYS and not value]
_NEEDS = {"torch": "torch", "numpy": "numpy", "hydra": "hydra-core", "safetensors": "safetensors"}


@dataclass(frozen=True)
class BuiltIn(EntryPoint):
    def check(self) -> None:
        _check_sections(self.config)
        settings = self.config.settings
        for key in _OF_A_SCRIPT:
            if getattr(settings, key):
                raise Refusal(f"{key} needs a script. Name one with script=FILE.")
        _check_batch(settings)

    def check_interpreter(self, interpreter: Interpreter) -> None:
        for module, name in _NEEDS.items():
            if interpreter.lacks(module, name):
                raise Refusal(f"The built-in loop needs {name}, which {interpreter.command} lacks.")

    def check_origin(self, origin: Path, warn: Warn) -> None:
        settings = self.config.settings
        is_ours = origin.is_dir() and is_checkpoint(origin)
        manifest = read_if_whole(origin / MANIFEST_FILE, Manifest) if is_ours else None
        if (manifest and manifest.fit) or (
            origin.is_dir() and not (is_ours or published_in(origin))
        ):
            raise Refusal(f"init_from: {origin} was saved by a script. Name a file of weights.")
        if origin.is_file() and not _holds_weights(origin):
            raise Refusal(
                f"init_from: {origin} is neither a .safetensors file nor one of torch.save."
            )
        if is_ours and not settings.init_weights_only:
            step = read_record(origin / MANIFEST_FILE, Manifest).step
            if step >= (last := settings.training.max_steps):
                raise Refusal(
                    f"{origin} is at step {step}, which leaves nothing to do for "
                    f"training.max_steps={last}.",
                    "Raise training.max_steps, or start at step 0 with init_weights_only=true.",
                )
        if run := next(filter(Run.exists, map(Run, origin.parents[:3])), None):
            with suppress(Unreadable):
                if (seed := read_frozen(run.config)["training"]["seed"]) != settings.training.seed:
                    warn(
                        f"{run.path.name} had another seed. If the data is split at random, "
                        "validation will now hold samples that it trained on. To keep the split, "
                        f"add training.seed={seed}."
                    )

    def start(self, source: CodeSource, interpreter: Interpreter, warn: Warn) -> Start:
        _check_targets(self.config, source, interpreter, warn)
        return Start(["-m", "snaplaunch.training"])


def _check_sections(config: Config) -> None:
    for section in ("model", "dataset"):
        if "_target_" not in config.tree[section]:
            raise Refusal(f"{section}._target_ is not set, and there is no script to run instead.")
    training = config.settings.training
    if training.optimizer.get("lr", training.lr) != training.lr:
        raise Refusal("training.optimizer.lr would hide training.lr. Set the rate in training.lr.")
    scores = ["val/loss", *(f"val/{name}" for name, node in training.metrics.items() if node)]
    if training.loss and training.monitor not in scores:
        raise Refusal(
            f"training.monitor={training.monitor}, but validation gives {', '.join(scores)}.",
            "Choose one of those, or add the metric under training.metrics.",
        )
    if training.monitor_mode is None:
        raise no_direction(training.monitor, "the choice of the best weights")


def _check_batch(settings: Settings) -> None:
    batch, micro = settings.training.batch_size, settings.training.micro_batch_size
    ranks = settings.ranks
    if batch % ranks:
        per_node = count(settings.procs_per_node, "GPU" if settings.device == "cuda" else "rank")
        lower = batch - batch % ranks
        sizes = f"sizes that work are {lower} and" if lower else "size that works is"
        raise Refusal(
            f"Cannot split training.batch_size={batch} across {ranks} ranks "
            f"({count(settings.num_nodes, 'node')} x {per_node}).",
            f"The nearest {sizes} {lower + ranks}.",
        )
    share = batch // ranks
    if micro and share % micro:
        raise Refusal(
            f"training.micro_batch_size={micro} does not divide a rank's {share} samples "
            f"(training.batch_size={batch} across {count(ranks, 'rank')}).",
            f"The sizes that work are {', '.join(map(str, divisors(share)))}.",
        )


def _holds_weights(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix == ".safetensors" or file.read(2).startswith((b"PK", b"\x80"))


def _check_targets(
    config: Config, source: CodeSource, interpreter: Interpreter, warn: Warn
) -> None:
    """Refuse a `_target_` whose module the job will not find. The check imports nothing.

    Only warn if setup commands may activate an interpreter with other packages.
    """
    variables = config.settings.env.variables
    given = str(variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH", ""))
    roots = [root for folder in (source.top, *source.added) for root in import_roots(folder)]
    roots += [source.top / entry for entry in given.split(os.pathsep) if entry]
    for section in _BUILT_IN_THE_JOB:
        for key, target in _targets(lookup(config.tree, section), section):
            problem = _problem(target.split("."), roots, interpreter.or_launchers())
            if problem and interpreter.packages:
                raise Refusal(f"{key}={target}: {problem}")
            if problem:
                warn(f"{key}={target} may fail in the job: {problem}")


def _targets(node: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, list):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        if isinstance(node.get("_target_"), str):
            yield f"{key}._target_", node["_target_"]
        for name, child in node.items() if node.get("_recursive_", True) else ():
            yield from _targets(child, f"{key}.{name}")


def _problem(parts: list[str], roots: list[Path], interpreter: Interpreter) -> str | None:
    top = parts[0]
    if not all(parts):
        return "this is not a dotted name."
    folders = _find(top, [PACKAGE.parent] if top == "snaplaunch" else roots)
    # An installed package takes precedence over a folder that has no `__init__`.
    is_regular = folders is not None and all(
        (folder / "__init__.py").exists() for folder in folders
    )
    if not is_regular and not interpreter.lacks(top):
        return None
    if folders is None:
        where = f"in the project or for {interpreter.command}"
        return f"there is no module {top}, {where}. {did_you_mean(top, _modules(roots))}".strip()
    for depth, name in enumerate(parts[1:-1], start=2):  # the last part is an attribute
        if not folders:  # and so is whatever follows a plain module
            break
        package, folders = folders, _find(name, folders)
        if folders is None and not _may_define(package, name):
            suggestion = did_you_mean(name, _modules(package))
            return f"there is no module {'.'.join(parts[:depth])}. {suggestion}".strip()
    return None


def _find(name: str, folders: list[Path]) -> list[Path] | None:
    """Return the folders of the package `name`, [] for a plain module, or None if not found."""
    files = (file for folder in folders for file in names_in(folder) if file.startswith(name))
    if name in map(inspect.getmodulename, files):
        return []
    return [folder / name for folder in folders if (folder / name).is_dir()] or None


def _may_define(package: list[Path], name: str) -> bool:
    """Whether the package's `__init__` could make `name` an attribute."""
    files = [folder / "__init__.py" for folder in package]
    text = b"".join(file.read_bytes() for file in files if file.exists())
    signs = rb"import \*|__getattr__|__path__|sys\.modules|globals\(\)|setattr"
    return name.encode() in text or bool(re.search(signs, text))


def _modules(folders: list[Path]) -> list[str]:
    return [name.removesuffix(".py") for folder in folders for name in names_in(folder)]
