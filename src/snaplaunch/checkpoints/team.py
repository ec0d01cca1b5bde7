"""The ranks that write or check a checkpoint together."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch.distributed as dist

from snaplaunch.common.errors import Refusal
from snaplaunch.runs.failures import RunError, SetupError

T = TypeVar("T")


class Team:
    """The ranks of a gloo group, or this process alone without one. Every method is collective."""

    def __init__(self, gloo: Any = None) -> None:
        self.gloo = gloo
        self.rank: int = 0 if gloo is None else gloo.rank()
        self.size: int = 1 if gloo is None else gloo.size()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.gloo)
        return values

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank, and return all results.

        An expected error on one rank is raised on all, so that they stay in step.
        """
        mine: T | Exception
        try:
            mine = action()
        except (OSError, RunError) as error:
            mine = error
        except Refusal as refusal:
            mine = SetupError(str(refusal))
        results = self.gather(mine)
        for result in (mine, *results):
            if isinstance(result, Exception):
                raise result
        return cast(list[T], results)

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 and share its result, so that all ranks see the same folders."""
        return cast(T, self.on_each(action if self.rank == 0 else lambda: None)[0])
