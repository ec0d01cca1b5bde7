"""Monkey-patch a library's method with a wrapper of ours."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Call = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Call) -> None:
    """Replace `owner.name` with `wrapper`, which gets the original and then the arguments."""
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
    """Return the dotted attribute paths that `owner` does not have."""
    missing = []
    for path in paths:
        try:
            functools.reduce(getattr, path.split("."), owner)
        except AttributeError:
            missing.append(path)
    return missing
