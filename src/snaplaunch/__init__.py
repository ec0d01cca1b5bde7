"""Launch PyTorch experiments from frozen code, and resume them exactly.

The names in `__all__` are the whole public Python API. docs/your-project.md lists them.
"""

import sys
from typing import TYPE_CHECKING

from snaplaunch.common.version import __version__ as __version__

__all__ = [
    "AugmentationError",
    "DataError",
    "DivergedError",
    "LoadedRun",
    "MetricError",
    "ModelError",
    "Session",
    "SetupError",
    "TrainingError",
    "load_runs",
    "log",
    "stop_requested",
]

if TYPE_CHECKING:
    from snaplaunch.client import log, stop_requested
    from snaplaunch.results import LoadedRun, load_runs
    from snaplaunch.runs.failures import (
        AugmentationError,
        DataError,
        DivergedError,
        MetricError,
        ModelError,
        SetupError,
        TrainingError,
    )
    from snaplaunch.training.session import Session
else:
    if ".zip/" in __file__ and sys.excepthook is sys.__excepthook__:
        import traceback

        sys.excepthook = traceback.print_exception  # Python's own shows no lines from a zip file

    def __getattr__(name):
        """Import on first use, because `Session` needs torch and the launcher must not."""
        if name not in __all__:
            raise AttributeError(f"module 'snaplaunch' has no attribute {name!r}")
        from importlib import import_module

        homes = {"Session": "training.session", "log": "client", "stop_requested": "client"}
        homes.update(load_runs="results", LoadedRun="results")
        module = homes.get(name, "runs.failures")
        return getattr(import_module(f"snaplaunch.{module}"), name)
