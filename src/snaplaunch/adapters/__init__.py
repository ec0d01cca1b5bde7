"""Patch a script's libraries as it imports them, so that the script needs no edit.

The import guard calls `install` as each of a rank's Python processes starts. This file, like the
client, must stay valid for Python 3.8.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ADAPTERS = {  # a module of a library, and the module and function of ours that adapt it
    "random": ("same_start", "seed"),
    "numpy.random": ("same_start", "seed"),
    "torch": ("same_start", "seed"),
    "torch.serialization": ("torch_save", "adapt"),
    "safetensors.torch": ("torch_save", "adapt_safetensors"),
    "torch.utils.tensorboard.writer": ("scalars", "adapt_summary_writer"),
    "tensorboardX.writer": ("scalars", "adapt_summary_writer"),
    "hydra.core.utils": ("hydra_app", "keep_result"),
    "omegaconf.base": ("hydra_app", "replay_resolvers"),
    "datasets.data_files": ("data_files", "adapt"),
    "wandb": ("scalars", "adapt_wandb"),
    "lightning.pytorch.trainer.trainer": ("for_lightning", "adapt"),
    "pytorch_lightning.trainer.trainer": ("for_lightning", "adapt"),
    "lightning.pytorch.loggers.csv_logs": ("lightning_files", "adapt_csv_logger"),
    "pytorch_lightning.loggers.csv_logs": ("lightning_files", "adapt_csv_logger"),
    "lightning.pytorch.cli": ("lightning_files", "adapt_command_line"),
    "pytorch_lightning.cli": ("lightning_files", "adapt_command_line"),
    "torch.distributed.launcher.api": ("launchers", "adapt_torchrun"),
    "accelerate.utils.launch": ("launchers", "adapt_accelerate"),
    "accelerate.state": ("single_rank", "adapt_accelerate"),
    "transformers.training_args": ("single_rank", "adapt_training_arguments"),
    "transformers.modeling_utils": ("single_rank", "adapt_models"),
    "transformers.trainer": ("for_transformers", "adapt"),
}
_FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers")


def install() -> None:
    importlib.import_module(f"{__name__}.same_start").take_seed()
    sys.meta_path.insert(0, _AfterImport())
    with suppress(KeyError, OSError):
        open(os.environ["_SNAPLAUNCH_STEP_MARK"], "a").close()
    program = sys.argv[0] if getattr(sys, "argv", None) else ""
    if os.path.isfile(os.path.join(os.path.dirname(program), "python")) and os.sep in program:
        importlib.import_module(f"{__name__}.launchers").adapt_console_command()
    if _follows_loops():
        if sys.version_info < (3, 10):
            print("script_adapter=loop needs Python 3.10 or later.", file=sys.stderr, flush=True)
            os._exit(1)
        importlib.import_module(f"{__name__}.loops.importing").install()
    for name in _ADAPTERS.keys() & sys.modules.keys():
        _adapt(sys.modules[name])


def _follows_loops() -> bool:
    return os.environ.get("_SNAPLAUNCH_ADAPTED") == "loop"


def _adapt(module: ModuleType) -> None:
    ours, function = _ADAPTERS[module.__name__]
    if module.__name__ == "torch" and _follows_loops():
        importlib.import_module(f"{__name__}.loops.steps").install()
    if ours.startswith("for_") and sys.version_info < (3, 10):
        client = importlib.import_module("snaplaunch.client")
        client.send(caveat="Lightning and transformers are adapted only on Python 3.10 or later.")
        return
    try:
        getattr(importlib.import_module(f"{__name__}.{ours}"), function)(module)
    except Exception as error:  # such as for a project's own module of that name
        print(f"snaplaunch: warning: cannot adapt {module.__name__}: {error!r}", file=sys.stderr)


class _AfterImport:
    """An import hook that lets the other finders find a module, and adapts it once it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _ADAPTERS and not _starts_a_framework(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                if spec.has_location:
                    spec.loader = _Adapting(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Adapting:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        name = module.__name__
        with _starting() if _starts_a_framework(name) else nullcontext():
            self._loader.exec_module(module)
            if name in _ADAPTERS:
                _adapt(module)


def _starts_a_framework(name: str) -> bool:
    """Whether this is a module of a framework that we adapt, in a rank that is still plain."""
    if name.partition(".")[0] not in _FRAMEWORKS or "_SNAPLAUNCH_ADAPTED" not in os.environ:
        return False
    from snaplaunch.client import Role, StatusBlock  # late, as most processes never need it

    return StatusBlock.inherited().read().role == Role.PLAIN


@contextmanager
def _starting() -> Iterator[None]:
    """Tell the agent that the rank may be silent for long during an import."""
    from snaplaunch.client import Role, StatusBlock

    status_block = StatusBlock.inherited()
    status_block.tick(Role.FRAMEWORK)
    try:
        yield
    finally:
        if status_block.read().role == Role.FRAMEWORK:
            status_block.tick(Role.PLAIN)
