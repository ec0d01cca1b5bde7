"""The state of the global random generators."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Generators:
    """The global ones."""

    python: Any
    numpy: Any
    cpu: torch.Tensor
    gpu: torch.Tensor | None = None

    @classmethod
    def now(cls, *, with_gpu: bool = False) -> "Generators":
        gpu = torch.cuda.get_rng_state() if with_gpu and torch.cuda.is_initialized() else None
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), gpu)  # noqa: NPY002

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)  # noqa: NPY002
        torch.set_rng_state(self.cpu)
        if self.gpu is not None and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(self.gpu)
