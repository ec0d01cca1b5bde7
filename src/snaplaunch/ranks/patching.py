"""Monkey-patch a library's method with a wrapper of ours."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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
            with suppress(AttributeError):
                delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextmanager
def ignoring_errors(owners: Iterable[Any], name: str) -> Iterator[None]:
    """Have each owner's method return None where it would raise."""

    def attempt(original: Call, *args: Any, **options: Any) -> Any:
        with suppress(Exception):
            return original(*args, **options)

    with ExitStack() as patches:
        for owner in (owner for owner in owners if hasattr(owner, name)):
            patches.enter_context(wrapping(owner, name, attempt))
        yield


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
