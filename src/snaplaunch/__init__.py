"""Launch PyTorch experiments from frozen code, and resume them exactly.

The names in `__all__` are the whole public Python API; see docs/your-project.md.
"""

from typing import TYPE_CHECKING

__version__ = "0.1.0"

__all__ = [
    "AugmentationError",
    "DataError",
    "DivergedError",
    "MetricError",
    "ModelError",
    "Session",
    "SetupError",
    "TrainingError",
]

if TYPE_CHECKING:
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

    def __getattr__(name):
        """Import on first use, because `Session` needs torch and the launcher must not."""
        if name not in __all__:
            raise AttributeError(f"module 'snaplaunch' has no attribute {name!r}")
        from importlib import import_module

        module = "training.session" if name == "Session" else "runs.failures"
        return getattr(import_module(f"snaplaunch.{module}"), name)
