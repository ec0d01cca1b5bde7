"""List an interpreter's packages. It also runs as a script, in environments that lack snaplaunch.

It reads folder names and no metadata, which takes milliseconds where `importlib.metadata` takes
a second on a shared file system.
"""

from __future__ import annotations

import json
import os
import re
import sys
from typing import Any
from urllib.parse import unquote, urlparse


def scan() -> dict[str, Any]:
    versions: dict[str, str] = {}
    editable: dict[str, str] = {}
    for folder in filter(None, sys.path):
        for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
            stem, suffix = os.path.splitext(entry)
            name, _, version = stem.partition("-")
            if suffix in (".dist-info", ".egg-info") and version:
                versions.setdefault(canonical(name), version.partition("-py")[0])
            if source := _editable_source(os.path.join(folder, entry)):
                editable[canonical(stem if suffix == ".egg-link" else name)] = source
    return {"versions": versions, "editable": editable, "folders": sys.path}


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _editable_source(path: str) -> str | None:
    try:
        if path.endswith(".egg-link"):
            with open(path) as file:
                return os.path.realpath(os.path.join(*file.read().splitlines()))
        if path.endswith(".dist-info"):
            with open(os.path.join(path, "direct_url.json")) as file:
                origin = json.load(file)
            if origin["dir_info"]["editable"]:
                return os.path.realpath(unquote(urlparse(origin["url"]).path))
    except (OSError, ValueError, KeyError):
        pass
    return None


if __name__ == "__main__":
    print(json.dumps(scan()))
