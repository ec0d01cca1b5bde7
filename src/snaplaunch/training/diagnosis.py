"""Describe an exception for the run's record."""

import re
import time
import traceback

import torch

from snaplaunch.common.machine import nvidia_smi
from snaplaunch.common.processes import hostname
from snaplaunch.runs.failures import Failure, RunError, kind_from_text


def describe(error: BaseException, rank: int) -> Failure:
    now = time.time()
    message, kind = f"{type(error).__name__}: {error}", "error"
    if isinstance(error, RunError):
        message, kind = str(error) or type(error).__name__, error.kind
    if from_worker := message.find("in DataLoader worker process") >= 0:
        # torch wraps the worker's whole traceback in the message.
        message = (re.findall(r"(?m)^[\w.]+: (.*)", message) or [message])[-1]

    # Lack of memory or a lost peer shows in any phase. But a typed error that the user raised
    # stands, and a data set's own dropped connection is not a peer's.
    if not isinstance(error, RunError) or error.__cause__ or from_worker:
        proven = kind_from_text(message)
        if proven == "node" and kind in ("data", "augmentation"):
            proven = None
        kind = proven or kind

    shown = error.__cause__ if isinstance(error, Blamed) and error.__cause__ else error
    text = "".join(traceback.format_exception(shown))
    return Failure(kind, message, rank, hostname(), now, text, _memory() if kind == "oom" else "")


class Blamed(RunError):
    """Names the phase of the built-in loop in which its cause was raised."""

    def __init__(self, phase: str, cause: BaseException) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.kind = phase


def _memory() -> str:
    summary = torch.cuda.memory_summary(abbreviated=True) if torch.cuda.is_initialized() else ""
    return (nvidia_smi() or "") + summary
