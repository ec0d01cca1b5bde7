"""Read the tensors and plain values of a pickled checkpoint, and run none of its code.

torch's `weights_only` would refuse the whole file for one object beside the weights. Here only the
entries that hold such an object are refused, when they are asked for.
"""

import pickle
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from snaplaunch.runs.failures import SetupError

_PLAIN = re.compile(
    r"collections\.OrderedDict|_codecs\.encode|(__builtin__|builtins)\.(set|complex)"
    r"|torch\.(Size|Tensor|device|storage\.UntypedStorage|serialization\._get_layout)"
)
_BUILDS_A_TENSOR = re.compile(
    r"torch\._tensor\._rebuild_from_type_v2"
    r"|torch\._utils\._rebuild_(tensor_v[23]|parameter|sparse_tensor|qtensor)"
)


def read(path: Path) -> dict[str, Any]:
    reader = SimpleNamespace(__name__=__name__, Unpickler=_Reader)
    return _Entries(torch.load(str(path), "cpu", reader, weights_only=False, mmap=True))


class _Entries(dict[str, Any]):
    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if omitted := _first_omitted(value):
            raise SetupError(
                f"`{key}` holds a {omitted.__name__}, and loading that would run code "
                "from the checkpoint. If you trust it, load it in the script with torch.load."
            )
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (this is `get`)


class _Omitted:
    """Takes the place of an object or a function, and drops all that pickle puts into it."""

    def _ignore(self, *args: Any, **options: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = extend = _ignore


def _first_omitted(value: Any) -> type | None:
    if isinstance(value, dict | list | tuple | set):
        parts = value.items() if isinstance(value, dict) else value
        return next(filter(None, map(_first_omitted, parts)), None)
    kind = value if isinstance(value, type) else type(value)
    return kind if issubclass(kind, _Omitted) else None


def _unless_omitted(build: Callable[..., Any], *parts: Any) -> Any:
    """Omit a tensor whose class or content is omitted."""
    return omitted() if (omitted := _first_omitted(parts)) else build(*parts)


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}"
        if _BUILDS_A_TENSOR.fullmatch(path):
            return partial(_unless_omitted, super().find_class(module, name))
        constant = vars(torch).get(name) if module == "torch" else None
        if _PLAIN.fullmatch(path) or isinstance(constant, torch.dtype | torch.qscheme):
            return super().find_class(module, name)
        return type(path, (_Omitted,), {})
