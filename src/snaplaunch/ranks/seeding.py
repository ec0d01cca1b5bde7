"""Random generators: seeds that follow from the position in training, and saved states."""

import marshal
import os
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_MASK = 2**64 - 1
STEP, SAMPLE, ORDER, VALIDATION, AFTER_LOOP, FILLING = range(6)  # keep the streams apart
# The global functions are methods of one generator each.
PYTHONS, NUMPYS = (vars(module)["shuffle"].__self__ for module in (random, np.random))
GLOBALS = (PYTHONS, NUMPYS, torch.default_generator)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def mix(*numbers: int) -> int:
    """Hash whole numbers to 64 bits, the same in every version of every library."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _MASK
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
        state ^= state >> 31
    return state


def warm_up_mkl() -> None:
    """Have MKL choose its kernels now, on one thread.

    It does that in its first call. If several threads make that together, one may get a kernel of
    low precision, and that attempt then rounds differently from all others.
    """
    torch.ones(1, dtype=torch.float32, device="cpu").sqrt()


def use_deterministic_kernels(*, strictly: bool) -> None:
    """Have torch choose them. Unless `strictly`, an operation that has none only warns."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = False
    torch.use_deterministic_algorithms(True, warn_only=not strictly)


def seed_step(seed: int, rank: int, step: int, device: torch.device) -> None:
    seed_all(mix(mix(STEP, seed, rank), step), device)


def state_of(generator: Any) -> bytes:
    """Return the state of one of `GENERATORS`. Equal states give equal bytes."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return marshal.dumps(generator.getstate(), 2)
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return pickle.dumps(state)


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(marshal.loads(state))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        generator.bit_generator.state = pickle.loads(state)


def seed_all(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed & 0xFFFFFFFF)  # noqa: NPY002 (users' code draws from the global one)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is many times slower
    if device is not None and device.type == "cuda":
        for offset, generator in enumerate(_gpu_generators(device.index)):
            generator.manual_seed(mix(seed, offset) if offset else seed)


def _gpu_generators(own: int) -> list[torch.Generator]:
    """List the generators of all GPUs, this rank's first. Using one opens no CUDA context."""
    generators = torch.cuda.default_generators
    return [*generators[own:], *generators[:own]]


@dataclass(frozen=True)
class Generators:
    """The states of the global random generators."""

    python: Any
    numpy: Any
    cpu: torch.Tensor
    gpu: torch.Tensor | None = None
    later_gpus: tuple[torch.Tensor, ...] = ()  # for a model that spans several

    @classmethod
    def now(cls, *, with_gpu: bool = False) -> "Generators":
        on_cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()  # noqa: NPY002
        if not (with_gpu and torch.cuda.is_initialized()):
            return cls(*on_cpu)
        generators = _gpu_generators(torch.cuda.current_device())
        own, *later = (generator.get_state() for generator in generators)
        return cls(*on_cpu, own, tuple(later))

    def as_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)  # noqa: NPY002
        torch.set_rng_state(self.cpu)
        if self.gpu is not None and torch.cuda.is_initialized():
            generators = _gpu_generators(torch.cuda.current_device())
            for generator, state in zip(generators, (self.gpu, *self.later_gpus), strict=False):
                # Setting it, even to the state that it has, reseeds the dropout of cuDNN's RNNs.
                if not torch.equal(generator.get_state(), state):
                    generator.set_state(state)


@contextmanager
def generators_restored(*, with_gpu: bool = False) -> Iterator[Generators]:
    before = Generators.now(with_gpu=with_gpu)
    try:
        yield before
    finally:
        before.restore()
