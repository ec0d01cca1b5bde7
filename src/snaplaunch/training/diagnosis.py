"""Describe an exception for the run's record."""

import re
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from snaplaunch.common.machine import nvidia_smi
from snaplaunch.common.processes import hostname
from snaplaunch.runs.failures import (
    Failure,
    FailureKind,
    RunError,
    gpu_fault,
    kind_from_text,
    with_cause_first,
)


def describe(error: BaseException, rank: int) -> Failure:
    now = time.time()
    message, kind = f"{type(error).__name__}: {error}", FailureKind.ERROR
    if isinstance(error, RunError):
        message, kind = str(error) or type(error).__name__, FailureKind(error.kind)
    if from_worker := message.find("in DataLoader worker process") >= 0:
        # torch wraps the worker's whole traceback in the message.
        message = (re.findall(r"(?m)^[\w.]+: (.*)", message) or [message])[-1]

    # Lack of memory, a lost peer or a GPU's fault shows in any phase. But a typed error that the
    # user raised stands, and a data set's own dropped connection is not a peer's.
    if not isinstance(error, RunError) or error.__cause__ or from_worker:
        causes = [f"{type(cause).__name__}: {cause}" for cause in _chain(error)]
        if not gpu_fault(message) and (fault := gpu_fault("\n".join(causes))):
            message = f"{message}\n{fault}"
        message = with_cause_first(message)
        proven = kind_from_text(message)
        is_of_data = kind in (FailureKind.DATA, FailureKind.AUGMENTATION) and not gpu_fault(message)
        if proven == FailureKind.NODE and is_of_data:
            proven = None
        kind = proven or kind

    shown = error.__cause__ if isinstance(error, Blamed) and error.__cause__ else error
    text = "" if kind == FailureKind.MISMATCH else "".join(traceback.format_exception(shown))
    return Failure(
        kind, message, rank, hostname(), now, text, _memory() if kind == FailureKind.OOM else ""
    )


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the exceptions that led to this one, as its traceback shows them."""
    seen = {id(error)}
    while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        if id(cause) in seen:
            return
        seen.add(id(cause))
        yield (error := cause)


class Blamed(RunError):
    """Names the phase of the built-in loop in which its cause was raised."""

    def __init__(self, kind: FailureKind, cause: BaseException) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.kind = kind


@dataclass(frozen=True)
class Phase:
    """Marks an exception in its `with` block as a failure of this kind. An inner phase wins."""

    kind: FailureKind

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, RunError):
            raise Blamed(self.kind, error) from error


SETUP, DATA, MODEL = Phase(FailureKind.SETUP), Phase(FailureKind.DATA), Phase(FailureKind.MODEL)
TRAINING, METRIC = Phase(FailureKind.TRAINING), Phase(FailureKind.METRIC)
OTHER = Phase(FailureKind.ERROR)


def _memory() -> str:
    summary = torch.cuda.memory_summary(abbreviated=True) if torch.cuda.is_initialized() else ""
    return (nvidia_smi() or "") + summary
