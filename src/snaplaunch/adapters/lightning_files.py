"""Keep Lightning from treating the files of an earlier attempt as those of another run.

This file must stay valid for Python 3.8.
"""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from typing import Any

from snaplaunch.runs import variables


def _attempt() -> int:
    return int(os.environ.get(variables.ATTEMPT, "0"))


def adapt_csv_logger(module: Any) -> None:
    """Move earlier metrics aside, since a CSVLogger with a fixed version deletes them."""
    theirs = module.ExperimentWriter.__init__

    @functools.wraps(theirs)
    def start(self: Any, log_dir: Any) -> None:
        kept = f"{log_dir}/metrics_before_attempt_{_attempt()}.csv"
        if not os.path.exists(kept):
            with suppress(OSError):
                os.rename(f"{log_dir}/metrics.csv", kept)
        theirs(self, log_dir)

    if _attempt():
        module.ExperimentWriter.__init__ = start


def adapt_command_line(module: Any) -> None:
    """Let LightningCLI overwrite its saved config, or it would refuse to start again."""
    theirs = module.SaveConfigCallback.setup

    @functools.wraps(theirs)
    def setup(self: Any, *args: Any, **options: Any) -> None:
        self.overwrite = True
        theirs(self, *args, **options)

    if _attempt():
        module.SaveConfigCallback.setup = setup
