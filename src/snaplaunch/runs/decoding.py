"""Turn JSON or YAML data into typed dataclasses. Records and configs both pass through here."""

import dataclasses
import functools
import re
import types
import typing
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_NAMES = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    type(None): "null",
}


class Mismatch(ValueError):
    def __init__(self, key: str, hint: Any, value: object) -> None:
        super().__init__(f"{key or 'the content'} must be {_describe(hint)}, not {value!r}")
        self.key = key


@functools.cache
def field_types(cls: type) -> dict[str, Any]:
    return typing.get_type_hints(cls)


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the type alone."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def decode(cls: type[T], data: object) -> T:
    """Build `cls` from `data`, ignoring fields that `cls` does not have."""
    return typing.cast(T, _decode(cls, data, ""))


def _decode(hint: Any, value: Any, key: str) -> Any:
    options = alternatives(hint)
    if hint is Any or type(value) in options:
        return value
    for option in options:
        origin, args = typing.get_origin(option), typing.get_args(option)
        if origin is Literal and value in args:
            return value
        if origin is list and isinstance(value, list):
            return [_decode(args[0], item, f"{key}[{i}]") for i, item in enumerate(value)]
        if origin is dict and isinstance(value, dict):
            return {str(k): _decode(args[1], item, f"{key}.{k}") for k, item in value.items()}
        if (
            isinstance(value, dict)
            and isinstance(option, type)
            and dataclasses.is_dataclass(option)
        ):
            return _build(option, value, key)
        if _converts_without_loss(value, option):
            return option(value)
    raise Mismatch(key, hint, value)


def _build(cls: type, data: dict[str, Any], key: str) -> Any:
    values = {
        name: _decode(hint, data[name], f"{key}.{name}".lstrip("."))
        for name, hint in field_types(cls).items()
        if name in data
    }
    try:
        return cls(**values)
    except TypeError as error:
        raise Mismatch(key, cls, data) from error


def _converts_without_loss(value: object, target: Any) -> bool:
    if type(value) is int:
        return target in (float, str)
    if type(value) is float:
        return target is int and value.is_integer()
    if type(value) is str:  # as `${oc.env:SEED}` gives
        pattern = {int: r"[-+]?\d+", float: r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"}.get(target)
        return bool(pattern and re.fullmatch(pattern, value))
    return False


def _describe(hint: Any) -> str:
    words: list[str] = []
    for option in alternatives(hint):
        origin = typing.get_origin(option)
        if origin is Literal:
            words += typing.get_args(option)
        else:
            words.append("a list" if origin is list else _NAMES.get(option, "a mapping"))
    return " or ".join(dict.fromkeys(words))
