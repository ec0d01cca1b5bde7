"""Keep what a Hydra application's function returns, for a sweeper that is waiting for it.

This file must stay valid for Python 3.8.
"""

from __future__ import annotations

import functools
import json
import os
from typing import Any

from snaplaunch.runs import variables


def adapt(module: Any) -> None:
    theirs, path = module.run_job, os.environ.get(variables.RETURN_VALUE)

    @functools.wraps(theirs)
    def run_job(*args: Any, **options: Any) -> Any:
        result = theirs(*args, **options)
        if path and os.environ.get("RANK") == "0" and result.status.name == "COMPLETED":
            with open(path, "w") as file:
                json.dump(result.return_value, file, default=_plain, skipkeys=True)
        return result

    if path:
        module.run_job = run_job


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)
