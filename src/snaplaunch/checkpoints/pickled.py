"""Copy and read a framework's own checkpoint, which is a pickle and may hold any object."""

import io
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

_BUILDS_PLAIN_DATA = re.compile(
    r"collections\.OrderedDict|_codecs\.encode|(__builtin__|builtins)\.(set|complex)"
    r"|torch\.(Size|Tensor|device|storage\.UntypedStorage)|torch\.serialization\._get_layout"
    r"|torch\._tensor\._rebuild_from_type_v2"
    r"|torch\._utils\._rebuild_(tensor_v[23]|parameter|sparse_tensor|qtensor)"
)


class Pickled:
    """A value, pickled without its tensors, so that it can be rebuilt around copies of them."""

    def __init__(self, value: Any) -> None:
        pickler = _WithoutTensors(file := io.BytesIO())
        pickler.dump(value)
        self.tensors, self._content = pickler.tensors, file.getvalue()

    def rebuilt(self, tensors: Mapping[int, torch.Tensor]) -> Any:
        return _WithTensors(io.BytesIO(self._content), tensors).load()


class _WithoutTensors(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}
        self._numbers: dict[object, int] = {}  # by memory, so that tied weights share one

    def persistent_id(self, value: Any) -> tuple[int, bool] | None:
        if type(value) is not torch.Tensor or value.is_meta or value.is_nested:
            return None
        number = self._numbers.setdefault(_memory_of(value), len(self._numbers))
        self.tensors.setdefault(number, value.detach())
        return number, value.requires_grad


class _WithTensors(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: Mapping[int, torch.Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, key: tuple[int, bool]) -> torch.Tensor:
        number, requires_grad = key
        return self._tensors[number].detach().requires_grad_(requires_grad)


def _memory_of(tensor: torch.Tensor) -> object:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return object()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def unpicklable(value: Any, place: str = "") -> str | None:
    """Name the innermost part of a value that does not survive pickling, and say why."""
    try:
        pickled = Pickled(value)
        pickled.rebuilt(pickled.tensors)
    except Exception as error:
        items = enumerate(value) if isinstance(value, list | tuple) else ()
        parts = value.items() if isinstance(value, dict) else items
        inner = (unpicklable(part, f"{place}.{key}") for key, part in parts)
        return next(filter(None, inner), f"{place.lstrip('.')} ({error})")
    return None


def read(path: Path, *, trusted: bool) -> dict[str, Any]:
    """Map a checkpoint into memory. Unless it is trusted, none of its code runs.

    torch's `weights_only` would refuse the whole file for one object beside the weights. Here
    such an object becomes an `Omitted`.
    """
    reader = pickle if trusted else SimpleNamespace(__name__=__name__, Unpickler=_DataReader)
    state: dict[str, Any] = torch.load(str(path), "cpu", reader, weights_only=False, mmap=True)
    return state


class Omitted:
    """A placeholder for an object of an untrusted checkpoint. It drops all that pickle sets."""

    def _ignore(self, *args: Any, **options: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = extend = _ignore


class _DataReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_type = module == "torch" and isinstance(
            vars(torch).get(name), torch.dtype | torch.qscheme
        )
        if is_type or _BUILDS_PLAIN_DATA.fullmatch(f"{module}.{name}"):
            return super().find_class(module, name)
        return type(f"Omitted {module}.{name}", (Omitted,), {})
