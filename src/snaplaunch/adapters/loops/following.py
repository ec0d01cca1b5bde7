"""What rewritten loops call. Until one of them may train, they run as they would have."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from enum import Enum, auto
from types import FrameType
from typing import Any, Protocol

Trail = dict[str, list[bool]]  # by site, the branches taken and the loops entered in a turn


class Turn(Enum):
    NEXT = auto()  # as the loop itself would go on
    SAME = auto()  # the turn that was under way at the checkpoint
    END = auto()  # as if the loop had run out


class Left(BaseException):
    """Leaves a loop as `break` or `return` did in an earlier attempt."""


class Leader(Protocol):
    """Follows an outermost training loop, and all loops inside it."""

    def enter(self, loop: "Loop") -> None: ...

    def turn(self, loop: "Loop") -> Turn: ...

    def leave(self, loop: "Loop", error: BaseException | None) -> None: ...


class Loop(Iterator[Any]):
    """One run of a `for` or `while` statement."""

    def __init__(self, site: str, scratch: str, frame: FrameType) -> None:
        self.site, self.scratch, self.frame = site, scratch, frame
        self.line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        self.leader: Leader | None = None
        self.iterator: Any = None
        self.item: Any = None  # of the turn that is under way
        self.trail: Trail = {}
        self.earlier: Trail | None = None  # that of the checkpoint, on the way back to it
        self.has_stepped = self.has_run_out = False
        self.steps = self.turns = 0
        self.result: list[Any] = []  # the value of a `return` that leaves it
        self._turn = Turn.NEXT

    def __enter__(self) -> None:
        self.leader = (_open[-1].leader if _open else None) or lead(self)
        if self.leader:
            self.leader.enter(self)
        _open.append(self)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        is_left = isinstance(error, Left)
        _open.pop()
        _returned[:] = self.result if is_left else []
        self._leave(None if is_left else error)
        return is_left

    def _leave(self, error: BaseException | None) -> None:
        leader, self.leader = self.leader, None
        try:
            if leader:
                leader.leave(self, error)
        finally:
            self.iterator = self.item = None

    def __next__(self) -> Any:
        if self.begin_turn():
            self.item = None
            self.item = next(self.iterator, self)
            self.turns += self.item is not self
        if not self.goes_on(self.item is not self):
            raise StopIteration
        return self.item

    def begin_turn(self) -> bool:
        """Return whether the loop takes its next item, or evaluates its condition."""
        self.result = []
        self._turn = self.leader.turn(self) if self.leader else Turn.NEXT
        return self._turn is Turn.NEXT

    def goes_on(self, has_more: object) -> bool:
        if self._turn is Turn.SAME or (self._turn is Turn.NEXT and has_more):
            return True
        self.has_run_out, self.item = True, None
        self._leave(None)  # its `else` is no part of it
        return False

    def branch(self, site: str, is_taken: bool) -> bool:
        taken = self.trail.setdefault(site, [])
        if self.earlier and len(taken) < len(self.earlier.get(site, ())):
            is_taken = self.earlier[site][len(taken)]
        taken.append(is_taken)
        return is_taken


def _nobody(loop: Loop) -> Leader | None:
    return None


lead: Callable[[Loop], Leader | None] = _nobody
"""Returns a leader for a loop that is inside no led one, if it may train."""
is_compiling: Callable[[], bool] = bool

_open: list[Loop] = []
_returned: list[Any] = []
_main_thread = threading.get_ident()


def _is_followed() -> bool:
    return not is_compiling() and threading.get_ident() == _main_thread


def _forked() -> None:
    global lead  # noqa: PLW0603 (a child process trains nothing that we save)
    lead = _nobody
    for opened in _open:
        opened.leader = None


os.register_at_fork(after_in_child=_forked)


def note_step() -> bool:
    """Note that the open loops have had a step, and return whether any of them is led."""
    is_led = False
    for opened in _open:
        if opened.leader:
            opened.has_stepped = is_led = True
    return is_led


def loop(site: str, scratch: str) -> Loop | nullcontext[None]:
    if not _is_followed():
        return nullcontext()
    return Loop(site, scratch, sys._getframe(1))


def over(items: Iterable[Any]) -> Iterable[Any]:
    if not (_is_followed() and _open[-1].leader):
        return items
    _open[-1].iterator = iter(items)
    return _open[-1]


def turn() -> bool:
    return not _is_followed() or _open[-1].begin_turn()


def goes_on(test: object) -> object:
    return _open[-1].goes_on(test) if _is_followed() else test


def branch(site: str, test: object) -> object:
    is_led = _is_followed() and _open and _open[-1].leader
    return _open[-1].branch(site, bool(test)) if is_led else test


def returns(value: Any) -> Any:
    if _is_followed():
        frame = _open[-1].frame
        for opened in (opened for opened in _open if opened.frame is frame):
            opened.result = [value]
    return value


def has_returned() -> bool:
    return _is_followed() and bool(_returned)


def returned() -> Any:
    return _returned.pop()
