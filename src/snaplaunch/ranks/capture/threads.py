"""What the script's own background threads are using, and so may change at any moment."""

import sys
import threading
import traceback
from types import FunctionType
from typing import Any

from snaplaunch.ranks.capture.baseline import Part
from snaplaunch.ranks.capture.objects import is_of_project


class InThreads:
    """The variables of the project's code in other threads, and the globals that it names."""

    def __init__(self) -> None:
        ours = (threading.get_ident(), threading.main_thread().ident)
        tops = (top for thread, top in sys._current_frames().items() if thread not in ours)
        stacks = (frame for top in tops for frame, _ in traceback.walk_stack(top))
        frames = [frame for frame in stacks if _is_of_project(frame.f_globals)]
        self._objects = {id(value) for frame in frames for value in list(frame.f_locals.values())}
        self._names: set[str] = set()
        functions = [(frame.f_code, frame.f_globals) for frame in frames]
        for code, scope in functions:  # grows by the functions that these may call
            self._names.update(code.co_names, code.co_freevars)
            for value in (scope[name] for name in code.co_names if name in scope):
                is_new = id(value) not in self._objects
                self._objects.add(id(value))
                if is_new and isinstance(value, FunctionType) and _is_of_project(value.__globals__):
                    functions.append((value.__code__, value.__globals__))

    def __contains__(self, part: Part) -> bool:
        holders = (id(node.value) for node in part.node.line())
        return part.key in self._names or not self._objects.isdisjoint(holders)


def _is_of_project(scope: dict[str, Any]) -> bool:
    return is_of_project(sys.modules.get(scope.get("__name__", "")))
