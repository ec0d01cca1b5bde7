"""Every private name of torch that we use, each in one function that says why.

tests/test_private_names.py fails when one of them moves.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import _pytree
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import pin_memory

LOADER_ITERATOR = dataloader._BaseDataLoaderIter  # the base of every DataLoader's iterator
KEPT_ITERATOR = "_iterator"  # the attribute in which a loader keeps its persistent workers
TENSOR_HOOKS = "_backward_hooks"  # the attribute in which a tensor keeps them


def work_clock() -> int:
    """Count the differentiable operations so far. Hooks would tell too, but slow each step."""
    count: int = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    return count


def fix_buckets(wrapped: DistributedDataParallel) -> None:
    """Have DDP regroup its buckets now, in the parameters' order, and so never again.

    A static graph is learnt from the first backward pass, so that cannot be a warm-up pass.
    """
    wrapped.reducer._push_all_rebuilt_params()
    wrapped.reducer._rebuild_buckets()


def uncompiled(model: Any) -> Any:
    """Return the module inside `torch.compile`, which offers no public way to it."""
    return getattr(model, "_orig_mod", model)


def graphs_compiled() -> int:
    """Count the graphs that dynamo has compiled. Importing it to ask would be slow."""
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["stats"]["unique_graphs"]) if utils else 0


def prefer_oldest_graph() -> None:
    """Of the graphs that fit an input, have dynamo run the oldest, and not the one it used last.

    Which one that is would depend on every batch so far. Older versions of torch have no switch.
    """
    if switch := getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", None):
        switch(False)


def is_batch_norm(layer: nn.Module) -> bool:
    """Whether a layer is a batch norm. Users' own derive from the private base class alone."""
    return isinstance(layer, nn.modules.batchnorm._BatchNorm)


def use_sync_forward(layer: nn.Module) -> None:
    """Give a BatchNorm layer the `forward` of SyncBatchNorm, and the private check it calls."""
    vars(layer)["process_group"] = None
    for name in ("forward", "_check_non_zero_input_channels"):
        vars(layer)[name] = MethodType(getattr(nn.SyncBatchNorm, name), layer)


def pinned(batch: Any) -> Any:
    """Pin a batch as a DataLoader would, which has no public function for that."""
    return pin_memory.pin_memory(batch)


def allow_scheduler_first(optimizer: Optimizer) -> None:
    """Keep torch from warning when a scheduler catches up before the optimizer's first step."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def chained_schedulers(state: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the members' states from a ChainedScheduler's, which counts no steps itself."""
    return list(state.get("_schedulers", []))


def iterator_of(loader: object) -> object:
    """Return a stateful or persistent loader's current iterator. `iter` would start an epoch."""
    return loader._iterator if isinstance(loader, DataLoader) else None


def batches_given(iterator: object) -> int:
    """Count the batches that an iterator has yielded. Asking for its state would start workers."""
    return getattr(iterator, "_num_yielded", 0)


def uncount_batch(iterator: Any) -> None:
    """Take back an iterator's last batch, or torch would warn that a stream exceeds its length."""
    iterator._num_yielded -= 1


def wrap_fetchers(wrapper: Callable[..., Any]) -> None:
    """In a worker, have `wrapper(make, dataset, collate)` make what loads the batches of a pass.

    No public hook sees both the indices that a worker gets and the batch that it returns.
    """
    original = dataloader._DatasetKind.create_fetcher

    def create(kind: int, dataset: Any, collates: bool, collate: Any, drop_last: bool) -> Any:
        make = partial(original, kind, dataset, collates, collate, drop_last)
        return wrapper(make, dataset, collate)

    dataloader._DatasetKind.create_fetcher = staticmethod(create)  # type: ignore[method-assign]


def end_workers(iterator: object) -> None:
    """End a loader's workers now. torch does so only with SIGTERM, which ours ignore."""
    processes = getattr(iterator, "_workers", ())
    if processes:
        iterator._shutdown_workers()  # type: ignore[attr-defined]
    for process in processes:
        process.kill()


def tensors_in(value: Any) -> list[torch.Tensor]:
    """List the tensors in nested containers. Libraries register theirs with `_pytree` alone."""
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Copy nested containers, with `change` applied to each tensor."""
    return _pytree.tree_map_only(torch.Tensor, change, value)


def forget_workers(loader: DataLoader[Any]) -> None:
    """Have a loader with persistent workers start new ones."""
    loader._iterator = None


def writes_to(tensor: torch.Tensor) -> int:
    """Count a tensor's in-place changes, which is cheaper than comparing its values."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    """Whether autograd takes a tensor for a view of another."""
    return tensor._is_view()


def own_initializers(module: nn.Module) -> list[Callable[[], object]]:
    """List the methods that initialize a layer. torch's attention has a private one."""
    found = (getattr(module, name, None) for name in ("reset_parameters", "_reset_parameters"))
    return [method for method in found if callable(method)]


def layer_initializer(model: nn.Module) -> Callable[[nn.Module], object] | None:
    """Return the method with which transformers, timm and the like initialize a layer, or None."""
    method = getattr(model, "_init_weights", None)
    return method if callable(method) and inspect.signature(method).parameters else None
