"""Tell when a script takes a step, and which of its loops are to be led."""

import inspect
import multiprocessing
import os
import sys
import traceback
import weakref
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from snaplaunch.adapters.loops import files, following, variables
from snaplaunch.adapters.loops.fit import LoopFit
from snaplaunch.adapters.loops.following import Loop
from snaplaunch.adapters.loops.state import LoopState, cannot
from snaplaunch.adapters.rank import AdaptedRank, adapted_rank, follow_loaders
from snaplaunch.client import Role, StatusBlock
from snaplaunch.ranks.patching import Call, wrap, wrapping

_MOST_IDLE = 3  # runs of a loop without a step. To note its set-up each time would be slow
_MOST_STRAY = 3  # steps outside the loops, such as those of a warm-up


class _Script:
    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.has_optimizer = False
        self._runs, self._idle = Counter[str](), Counter[str]()
        self._stray = 0
        self._rank: AdaptedRank | None = None
        self._status_block = StatusBlock.inherited()
        self.until_an_optimizer = ExitStack()

    def _has_session(self) -> bool:
        is_imported = "snaplaunch.training.session" in sys.modules
        return is_imported and self._status_block.read().role == Role.SESSION

    def lead(self, loop: Loop) -> LoopFit | None:
        """Return a leader, unless the loop builds its models, as one over folds does."""
        own_files = files.of_this_rank()
        if own_files is None or self._idle[loop.site] >= _MOST_IDLE or self._has_session():
            return None
        with own_files:
            rank = adapted_rank(for_trainer=False)
            if rank is None or rank.in_fit:
                return None
            self._runs[loop.site] += 1
            self._idle[loop.site] += 1
            state = LoopState(rank, own_files, loop, self.optimizers)
        if not state.weights:
            return None
        run, on_step = self._runs[loop.site], lambda: self._idle.pop(loop.site)
        self._rank = rank
        return LoopFit(rank, state, run, on_step)

    def stepped(self) -> None:
        is_of_a_trainer = self._rank and self._rank.in_fit and not self._rank.in_own_loop
        if is_of_a_trainer or self._has_session() or following.note_step():
            return
        if multiprocessing.parent_process() or not files.of_this_rank():
            raise cannot("it trains in a process that the script has started")
        rank = adapted_rank(for_trainer=False)
        if rank and rank.has_trainer:
            return
        self._stray += 1
        problem = f"it takes a step at {_caller()}, which is in no loop that was found"
        if self._stray == 1 and rank:
            rank.warn(f"{problem}. Each attempt will take that step again.")
        elif self._stray == _MOST_STRAY and not (rank and rank.fits):
            raise cannot(problem)

    def made(self, original: Call, optimizer: Optimizer, *args: Any, **options: Any) -> None:
        original(optimizer, *args, **options)
        self.optimizers.add(optimizer)
        self.has_optimizer = True
        self.until_an_optimizer.close()

    def backward(self, original: Call, *args: Any, **options: Any) -> Any:
        """In a script that updates its weights by hand, a backward pass counts as a step."""
        result = original(*args, **options)
        if not self.has_optimizer:
            self.stepped()
        return result


def _caller() -> str:
    """Return the innermost line of the project that is running."""
    frames = traceback.walk_stack(inspect.currentframe())
    frame, line = next((pair for pair in frames if variables.is_own(pair[0])), (None, 0))
    return f"{os.path.basename(frame.f_code.co_filename)}:{line}" if frame else "a library's line"


def install() -> None:
    script = _Script()
    follow_loaders()
    following.lead, following.is_compiling = script.lead, torch.compiler.is_compiling
    wrap(Optimizer, "__init__", script.made)
    wrap(torch.autograd, "backward", script.backward)
    script.until_an_optimizer.enter_context(wrapping(torch.autograd, "grad", script.backward))
    register_optimizer_step_post_hook(lambda *_: script.stepped())
    files.watch_writer(torch.serialization, "save")
    torch.save = torch.serialization.save
