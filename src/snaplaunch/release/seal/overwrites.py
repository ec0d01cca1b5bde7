"""Move a script's checkpoint aside just before the script writes over it, at no cost.

This runs in the user's interpreter, and must stay valid for Python 3.8.
"""

from __future__ import annotations

import contextlib
import fnmatch
import os
import stat
from urllib.parse import quote

rule: list[str] = []
"""The folder that the script starts in, `script_checkpoint`, and the folder to move files to."""


def keep_previous(path: str) -> None:
    if not rule:
        return
    start, pattern, target = rule
    name = os.path.relpath(path, start)
    pattern = os.path.relpath(os.path.join(start, pattern), start)
    if fnmatch.fnmatchcase(name, pattern) and name.count("/") == pattern.count("/"):
        with contextlib.suppress(OSError):  # across file systems, rely on the agent's copy
            info = os.lstat(path)
            if stat.S_ISREG(info.st_mode) and info.st_size:
                os.makedirs(target, exist_ok=True)
                os.rename(path, os.path.join(target, quote(os.fsencode(name), safe="")))
