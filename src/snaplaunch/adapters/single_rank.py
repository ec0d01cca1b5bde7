"""Make a run of one rank look like `python train.py` to accelerate and transformers.

They take torchrun's variables as a request for a process group and DDP, which reentrant
checkpointing and `device_map="auto"` do not survive. The script itself still sees the variables.
This file must stay valid for Python 3.8.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_HIDDEN = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_SHARDING = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")
_PARALLEL_LOADING = ("tp_plan", "tp_size", "device_mesh", "distributed_config")
_trainer_shards = False


def adapt_accelerate(module: Any) -> None:
    original = module.PartialState.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **options: Any) -> None:
        # Only the first instance reads the variables, and any thread may make a later one.
        with _variables_hidden(unless=bool(self._shared_state)):
            original(self, *args, **options)

    module.PartialState.__init__ = init


def adapt_training_arguments(module: Any) -> None:
    """Note a request for FSDP, since `TrainingArguments` starts accelerate before telling it."""
    original = module.TrainingArguments.__post_init__

    @functools.wraps(original)
    def post_init(self: Any) -> None:
        global _trainer_shards  # noqa: PLW0603 (accelerate's state is global too)
        _trainer_shards = _trainer_shards or bool(self.fsdp)
        original(self)

    module.TrainingArguments.__post_init__ = post_init


def adapt_models(module: Any) -> None:
    """Hide WORLD_SIZE, or transformers 4 turns `device_map="auto"` into tensor parallelism."""
    original = module.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(original)
    def from_pretrained(cls: Any, *args: Any, **options: Any) -> Any:
        is_parallel = any(options.get(name) is not None for name in _PARALLEL_LOADING)
        with _variables_hidden(unless=is_parallel or options.get("device_map") != "auto"):
            return original(cls, *args, **options)

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


@contextmanager
def _variables_hidden(*, unless: bool) -> Iterator[None]:
    names = _HIDDEN if not unless and _is_only_rank() and not _needs_process_group() else ()
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _is_only_rank() -> bool:
    """Whether we started this as the only rank. False under a torchrun that the script started."""
    run = os.path.basename(os.environ.get("SNAPLAUNCH_RUN_DIR", ""))
    return os.environ.get("WORLD_SIZE") == "1" and os.environ.get("TORCHELASTIC_RUN_ID") == run


def _needs_process_group() -> bool:
    """Whether the script has started one, or has asked for a strategy that needs one."""
    dist = sys.modules.get("torch.distributed")
    if _trainer_shards or (dist and dist.is_available() and dist.is_initialized()):
        return True
    return any(os.environ.get(name, "").lower() == "true" for name in _SHARDING)
