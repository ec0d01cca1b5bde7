"""Put a function of ours around a method of somebody else's."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Call = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Call) -> None:
    """`wrapper` gets the original first, and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    setattr(owner, name, wrapped)


@contextmanager
def wrapping(owner: Any, name: str, wrapper: Call) -> Iterator[None]:
    own = vars(owner).get(name)
    wrap(owner, name, wrapper)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def skip(original: Call, *args: Any, **options: Any) -> None:
    """A wrapper that does nothing."""


def lacking(owner: object, *paths: str) -> list[str]:
    """Those of these dotted attributes that the owner does not have."""
    missing = []
    for path in paths:
        try:
            functools.reduce(getattr, path.split("."), owner)
        except AttributeError:
            missing.append(path)
    return missing
