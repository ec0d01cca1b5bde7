"""Read and write the local variables of running functions and suspended generators."""

import ctypes
import inspect
import sys
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

from snaplaunch.ranks.capture.objects import is_of_project


def is_own(frame: FrameType) -> bool:
    return is_of_project(sys.modules.get(frame.f_globals.get("__name__", "")))


def functions_above(innermost: FrameType) -> dict[str, FrameType]:
    """Return the frames of the project's functions that lead to this one, by their names."""
    found: dict[str, FrameType] = {}
    for frame, _ in reversed(list(traceback.walk_stack(innermost))):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and (is_own(frame) or frame is innermost):
            name = frame.f_code.co_name
            while name in found:
                name += "'"
            found[name] = frame
    return found


def read(frame: FrameType) -> dict[str, Any]:
    values = dict(local := frame.f_locals)
    _forget_copy(local)
    return values


def restore(owner: str, frame: FrameType, scope: Mapping[str, Any]) -> None:
    """Set those of a frame's variables that the scope has, as `owner.name`."""
    code, local = frame.f_code, frame.f_locals
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        if f"{owner}.{name}" in scope:
            local[name] = scope[f"{owner}.{name}"]
    if type(local) is dict:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    _forget_copy(local)


def _forget_copy(local: Any) -> None:
    """Before Python 3.13 a frame keeps this copy, which would keep old batches alive."""
    if type(local) is dict:
        local.clear()
