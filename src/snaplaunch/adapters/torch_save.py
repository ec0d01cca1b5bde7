"""Notice a file before torch or safetensors overwrites it, as they bypass Python's `open`.

This file must stay valid for Python 3.8.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from snaplaunch.release.seal import overwrites


def adapt(module: Any) -> None:
    theirs = module.save

    @functools.wraps(theirs)
    def save(obj: Any, f: Any, *args: Any, **options: Any) -> Any:
        if isinstance(f, (str, os.PathLike)):
            overwrites.keep_previous(os.fsdecode(f))
        return theirs(obj, f, *args, **options)

    if overwrites.rule:
        module.save = vars(sys.modules["torch"])["save"] = save


def adapt_safetensors(module: Any) -> None:
    if files := sys.modules.get("snaplaunch.adapters.loops.files"):
        files.watch_writer(module, "serialize_file")
