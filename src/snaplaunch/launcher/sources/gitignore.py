"""Keep our entries in a folder of runs out of git and releases, without hiding the user's."""

import os
import re
from contextlib import suppress
from pathlib import Path

from snaplaunch.common.records import PARTIAL, names_in, publishing
from snaplaunch.environments.clones import STORE
from snaplaunch.release.repository import checkout_root
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run

_HEADER = "# What snaplaunch has written here. Each launch adds its run."
_OWN_NAMES = (".gitignore", ".trash", ".scratch", STORE, "report.html")


def own_entries(folder: Path) -> list[str]:
    """Return the paths that we write in a folder of runs, apart from the runs."""
    is_ours = _own_lines(folder) is not None
    return [str(folder / name) for name in _OWN_NAMES if is_ours or name != ".gitignore"]


def add(run: Run) -> bytes | None:
    """Have git ignore a new run. Return what the .gitignore held, or None if it stays as it is."""
    if (text := _text_with(run)) is None:
        return None
    path = run.path.with_name(".gitignore")
    before = path.read_bytes() if path.exists() else b""
    _publish(path, os.fsencode(text))
    return before


def restore(folder: Path, before: bytes) -> None:
    with suppress(OSError):  # an extra line in a .gitignore does no harm
        _publish(folder / ".gitignore", before)


def _publish(path: Path, content: bytes) -> None:
    with publishing(path) as partial:
        partial.write_bytes(content)


def _text_with(run: Run) -> str | None:
    """Return the .gitignore for the folder of a new run, or None to leave that file as it is."""
    folder = run.path.parent
    names = {run.path.name, *(entry.path.name for entry in catalog.entries(folder))}
    others = (
        {name for name in names_in(folder) if not name.startswith(PARTIAL)} - names - {*_OWN_NAMES}
    )
    lines = _own_lines(folder)
    if lines is None or (others and checkout_root(folder) in (None, folder)):
        return None
    escaped = (re.sub(r"[][*?\\ ]", r"\\\g<0>", name) for name in sorted(names))
    wanted = [_HEADER, f"/{PARTIAL}*", *(f"/{name}" for name in (*_OWN_NAMES, *escaped))]
    return "".join(f"{line}\n" for line in dict.fromkeys([*lines, *wanted]))


def _own_lines(folder: Path) -> list[str] | None:
    """Return the lines of the folder's .gitignore, or None if that is someone else's."""
    path = folder / ".gitignore"
    try:
        lines = os.fsdecode(path.read_bytes()).splitlines()
        return lines if lines[:1] in ([], [_HEADER]) and path.stat().st_uid == os.getuid() else None
    except FileNotFoundError:
        return []
    except OSError:
        return None
