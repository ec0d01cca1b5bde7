"""Every private name of torch that we use, each in one function that says why.

tests/test_private_names.py fails when one of them moves.
"""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils import _pytree
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import pin_memory

LOADER_ITERATOR = dataloader._BaseDataLoaderIter  # what `iter` of any DataLoader gives


def work_clock() -> int:
    """A count of the differentiable operations so far. Hooks would tell too, but slow each step."""
    count: int = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    return count


def fix_buckets(wrapped: DistributedDataParallel) -> None:
    """Have DDP regroup its buckets now, in the parameters' order, and so never again.

    A static graph is learnt from the first backward pass, which therefore cannot be a stand-in.
    """
    wrapped.reducer._push_all_rebuilt_params()
    wrapped.reducer._rebuild_buckets()


def uncompiled(model: Any) -> Any:
    """The module inside `torch.compile`, which offers no public way to it."""
    return getattr(model, "_orig_mod", model)


def is_batch_norm(layer: nn.Module) -> bool:
    """Users' own layers derive from this base class, and from none of the public ones."""
    return isinstance(layer, nn.modules.batchnorm._BatchNorm)


def use_sync_forward(layer: nn.Module) -> None:
    """Give a BatchNorm layer the `forward` of SyncBatchNorm, and the private check it calls."""
    vars(layer)["process_group"] = None
    for name in ("forward", "_check_non_zero_input_channels"):
        vars(layer)[name] = MethodType(getattr(nn.SyncBatchNorm, name), layer)


def pinned(batch: Any) -> Any:
    """A batch as a DataLoader would pin it, which has no public function for that."""
    return pin_memory.pin_memory(batch)


def allow_scheduler_first(optimizer: Optimizer) -> None:
    """Keep torch from warning when a scheduler catches up before the optimizer's first step."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def chained_schedulers(state: dict[str, Any]) -> list[dict[str, Any]]:
    """The members' states in that of a ChainedScheduler, which counts no steps itself."""
    return list(state.get("_schedulers", []))


def iterator_of(loader: object) -> object:
    """The iterator that a stateful or persistent loader is using. `iter` would start an epoch."""
    return loader._iterator if isinstance(loader, DataLoader) else None


def batches_given(iterator: object) -> int:
    """How far a loader's iterator has come. Asking for its state would start its workers."""
    return getattr(iterator, "_num_yielded", 0)


def data_of(iterator: object) -> object:
    """The data set that a loader's iterator reads. It does not know its loader."""
    return getattr(iterator, "_dataset", None)


def end_workers(iterator: object) -> None:
    """End a loader's workers now. torch does so only with SIGTERM, which ours ignore."""
    processes = getattr(iterator, "_workers", ())
    if processes:
        iterator._shutdown_workers()  # type: ignore[attr-defined]
    for process in processes:
        process.kill()


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in nested containers. Libraries register their own with this module alone."""
    return [each for each in _pytree.tree_leaves(value) if isinstance(each, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A copy of such containers, with each tensor changed."""
    return _pytree.tree_map_only(torch.Tensor, change, value)


def forget_workers(loader: DataLoader[Any]) -> None:
    """Have a loader with persistent workers start new ones."""
    loader._iterator = None


def writes_to(tensor: torch.Tensor) -> int:
    """How often a tensor was changed in place, which is cheaper than comparing its numbers."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    """Whether autograd takes a tensor for a view of another."""
    return tensor._is_view()


def own_initializers(module: nn.Module) -> list[Callable[[], object]]:
    """The methods that give a layer its first values. torch's attention has a private one."""
    found = (getattr(module, name, None) for name in ("reset_parameters", "_reset_parameters"))
    return [each for each in found if callable(each)]


def layer_initializer(model: nn.Module) -> Callable[[nn.Module], object] | None:
    """The method with which transformers, timm and their kin initialize each layer of a model."""
    method = getattr(model, "_init_weights", None)
    return method if callable(method) and inspect.signature(method).parameters else None
