"""Save a scheduler without the functions that it holds, since a lambda cannot be pickled.

A function that is still the one from set-up is no state: the resumed script makes it again.
"""

import inspect
from functools import partial
from typing import Any


def _is_code(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_code, value))
    return inspect.isroutine(value) or isinstance(value, partial)


def without_functions(state: Any, first: Any) -> Any:
    """Return a state_dict, or a list of them, less the functions that `first` had at set-up."""
    if type(state) is type(first) is list and len(state) == len(first):
        return list(map(without_functions, state, first))
    if not type(state) is type(first) is dict:
        return state
    return {
        key: without_functions(value, first.get(key))
        for key, value in state.items()
        if not (_is_code(value) and value == first.get(key))
    }


def put_back_functions(state: Any, first: Any) -> None:
    """Undo `without_functions`, with the functions that this attempt's set-up has made."""
    if type(state) is type(first) is list:
        for saved, built in zip(state, first, strict=False):
            put_back_functions(saved, built)
    elif type(state) is type(first) is dict:
        for key, built in first.items():
            if key in state:
                put_back_functions(state[key], built)
            elif _is_code(built):
                state[key] = built
