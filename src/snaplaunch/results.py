"""Runs as Python objects, for notebooks. This needs no torch."""

import os

from snaplaunch.report.loaded import LoadedRun, load
from snaplaunch.report.lookup import Lookup

__all__ = ["LoadedRun", "load_runs"]


def load_runs(
    *names: str | os.PathLike[str], experiments_dir: str | os.PathLike[str] | None = None
) -> list[LoadedRun]:
    """Load the runs with these names, as a command would, or all. A sweep loads its trials."""
    folder = None if experiments_dir is None else os.fspath(experiments_dir)
    return load(Lookup([os.fspath(name) for name in names], folder).some_statuses())
