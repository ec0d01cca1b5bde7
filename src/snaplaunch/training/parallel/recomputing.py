"""Activation checkpointing: a block keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from snaplaunch.runs.failures import SetupError


def enable(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Turn on activation checkpointing, which changes no state_dict key and no result."""
    if getattr(model, "supports_gradient_checkpointing", False) and hasattr(
        model, "gradient_checkpointing_enable"
    ):
        enable_its_own: Any = model.gradient_checkpointing_enable  # it also turns off the cache
        enable_its_own({"use_reentrant": False})
        return
    if not blocks:
        raise SetupError(
            "training.activation_checkpointing needs blocks, and the model has no list of "
            "repeated ones. Name them with training.blocks."
        )
    for block in blocks:
        block.forward = partial(_run, block, block.forward)


def _run(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **keywords)
    run = partial(checkpoint, partial(forward, **keywords), *args, use_reentrant=False)
    if torch.compiler.is_compiling() or not any(True for _ in block.buffers()):
        return run()  # a compiled graph changes each buffer once by itself
    return run(context_fn=partial(_contexts, block))


def _contexts(block: nn.Module) -> tuple[Any, Any]:
    """Have the recomputation use copies of the buffers, or batch norm would count a batch twice."""
    before = [
        (layer, name, buffer.clone())
        for layer in block.modules()
        for name, buffer in layer.named_buffers(recurse=False)
    ]
    return nullcontext(), _with_buffers(before)


@contextmanager
def _with_buffers(buffers: list[tuple[nn.Module, str, torch.Tensor]]) -> Iterator[None]:
    own = [(layer, name, getattr(layer, name)) for layer, name, _ in buffers]
    for entry in buffers:
        setattr(*entry)
    try:
        yield
    finally:
        for entry in own:
            setattr(*entry)
