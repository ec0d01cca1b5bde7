"""Let runs share the cache of Hugging Face `datasets`, which is keyed by the data files' paths.

This file must stay valid for Python 3.8.
"""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from snaplaunch.runs import variables


def adapt(module: Any) -> None:
    if not hasattr(module, "resolve_pattern"):  # many projects have a `datasets` of their own
        return
    theirs, run = module.resolve_pattern, Path(os.environ[variables.RUN_DIR]).resolve()

    @functools.wraps(theirs)
    def resolve_pattern(*args: Any, **options: Any) -> list[str]:
        return [_past_link(path, run) for path in theirs(*args, **options)]

    module.resolve_pattern = resolve_pattern


def _past_link(file: str, run: Path) -> str:
    """Resolve only the run's own symlink. A further one may lead to a name with no extension."""
    path = Path(file)
    for place in reversed([path, *path.parents]):
        if run in place.parents and place.is_symlink():
            target = Path(os.readlink(place)) / path.relative_to(place)
            return str(target) if target.is_absolute() and target.name == path.name else file
    return file
