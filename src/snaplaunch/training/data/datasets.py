"""Inspect a data set, also through the Subset and ConcatDataset around it."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from snaplaunch.checkpoints.encoding import same
from snaplaunch.common.errors import Warn
from snaplaunch.runs.failures import DataError


def see_through(dataset: Any) -> Any:
    """Return a view of a Subset or ConcatDataset that forwards attributes such as `collate`.

    A subclass of either may change the samples, so it is returned as it is, like any other set.
    """
    view: Any
    if type(dataset) is Subset:
        view = _Subset.__new__(_Subset)
        vars(view).update(vars(dataset), _parts=[see_through(dataset.dataset)])
    elif type(dataset) is ConcatDataset:
        view = _ConcatDataset.__new__(_ConcatDataset)
        vars(view).update(vars(dataset), _parts=[see_through(part) for part in dataset.datasets])
    else:
        return dataset
    return view


def only_looks_up(dataset: Any) -> bool:
    """Whether a data set is of a type that is known to draw no random numbers."""
    if type(dataset) in (Subset, _Subset):
        return only_looks_up(dataset.dataset)
    if type(dataset) in (ConcatDataset, _ConcatDataset):
        return all(map(only_looks_up, dataset.datasets))
    return type(dataset) in (TensorDataset, torch.Tensor, np.ndarray, list, tuple, range)


def collate_of(dataset: Any, warn: Warn) -> Any:
    """Return the data set's `collate`, or None for torch's default."""
    try:
        return dataset.collate
    except _Disagreement as error:
        warn(f"{error} Its batches are collated by torch's default.")
    except AttributeError:
        pass
    return None


def split(built: Any) -> tuple[Any, Any | None]:
    """Split a factory's result into training and validation sets. A list of samples is one set."""
    if isinstance(built, tuple) and len(built) == 2:
        return built[0], built[1]
    if (
        isinstance(built, tuple | list)
        and built
        and all(isinstance(part, Dataset) for part in built)
    ):
        if len(built) > 2:
            raise DataError(
                f"dataset._target_ gave {len(built)} data sets. "
                "Return one, or two for training and validation."
            )
        return built[0], built[1] if len(built) == 2 else None
    return built, None


class _Disagreement(AttributeError):
    """Only some parts have the attribute, or their values differ."""


class _SeeThrough:
    _parts: list[Any]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if len(self._parts) == 1 or not any(hasattr(part, name) for part in self._parts):
            return getattr(self._parts[0], name)
        values = [getattr(part, name, None) for part in self._parts]
        # A method counts as the same on two data sets of one class.
        first, *rest = (getattr(value, "__func__", value) for value in values)
        if not all(same(first, other) for other in rest):
            raise _Disagreement(f"The parts of the ConcatDataset differ in `{name}`.")
        return values[0]


class _Subset(_SeeThrough, Subset[Any]):
    pass


class _ConcatDataset(_SeeThrough, ConcatDataset[Any]):
    pass
