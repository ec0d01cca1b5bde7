"""Make batch normalization use the statistics of all ranks."""

from collections.abc import Callable

from torch import nn

from snaplaunch.training.torch_private import is_batch_norm

_EXACT = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def synchronize(model: nn.Module, warn: Callable[[str], None]) -> None:
    """Turn torch's own BatchNorm layers into SyncBatchNorm, and name those that are left.

    torch's converter also replaces subclasses, and so drops their `forward`. Changing the class in
    place keeps a layer's hooks, mode and parameters, and a shared layer stays one layer.
    """
    left: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        if type(layer) in _EXACT:
            layer.__class__ = nn.SyncBatchNorm
            layer.process_group = None
        elif is_batch_norm(layer) and not isinstance(layer, nn.SyncBatchNorm):
            left.setdefault(type(layer).__name__, []).append(name or "the model")
    for kind, names in left.items():
        warn(
            f"training.sync_batch_norm converts only BatchNorm1d, 2d and 3d, so {kind} "
            f"({', '.join(names)}) uses the statistics of each rank's own samples."
        )
