"""Make batch normalization use the statistics of all ranks."""

from collections.abc import Callable

from torch import nn

from snaplaunch.ranks.torch_private import is_batch_norm, use_sync_forward

_EXACT = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def synchronize(model: nn.Module, warn: Callable[[str], None]) -> None:
    """Make torch's own BatchNorm layers compute as SyncBatchNorm, and name those that are left.

    Each layer keeps its class, so code that sorts layers by type, as for weight decay, gives the
    same result on any number of GPUs. torch's converter would also drop a subclass's `forward`.
    """
    left: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        if type(layer) in _EXACT:
            use_sync_forward(layer)
        elif is_batch_norm(layer) and not isinstance(layer, nn.SyncBatchNorm):
            left.setdefault(type(layer).__name__, []).append(name or "the model")
    for kind, names in left.items():
        warn(
            f"training.sync_batch_norm converts only BatchNorm1d, 2d and 3d, so {kind} "
            f"({', '.join(names)}) uses the statistics of each rank's own samples."
        )
