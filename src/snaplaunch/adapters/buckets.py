"""The order of DDP's buckets in a framework's loop. Above two ranks, it decides the rounding."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from snaplaunch.common.errors import Warn
from snaplaunch.ranks.ddp import warm_up_buckets


class Buckets:
    """DDP groups the gradients by the order in which they arrive in an attempt's first step."""

    def __init__(
        self, model: nn.Module, ddp: DistributedDataParallel | None, ranks: int, caveat: Warn
    ) -> None:
        self._model = model
        self._ddp = ddp if ddp and ranks > 2 and not ddp.find_unused_parameters else None
        if self._ddp and self._ddp.static_graph:
            caveat("with static_graph, DDP rounds the first step of a resume differently.")
            self._ddp = None
        self.arrivals: dict[str, None] = {}

    def watch(self, hooks: ExitStack) -> None:
        """Note the order, until `hooks` is closed."""
        if self.arrivals or not self._ddp:
            return
        for name, parameter in self._model.named_parameters():

            def arrived(_: torch.Tensor, name: str = name) -> None:
                self.arrivals[name] = self.arrivals.pop(name, None)

            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(arrived))

    def restore(self, arrivals: Sequence[str]) -> None:
        if self._ddp and arrivals:
            self.arrivals = dict.fromkeys(arrivals)
            warm_up_buckets(self._ddp, list(map(self._model.get_parameter, arrivals)))
