"""The variables that put the import seal on a process."""

import json
import os
from collections.abc import Mapping

from snaplaunch.release.manifest import read_release
from snaplaunch.runs import variables
from snaplaunch.runs.folder import Run


def seal_variables(run: Run, environment: Mapping[str, str]) -> dict[str, str]:
    imports = read_release(run).imports
    root, tree = run.release_root(), run.tree_root()

    def inside(path: str) -> str:
        return os.path.normpath(tree.path.resolve() / path)

    rules = {
        "frozen": {live: inside(copy) for live, copy in imports.frozen.items()},
        "exempt": [
            os.path.realpath(each) for each in (str(root.path), str(run.output), *imports.linked)
        ],
        "first": list(map(inside, imports.first)),
        "last": list(map(inside, imports.last)),
    }
    ours = [str(root.code / "snaplaunch" / "release" / "seal"), str(root.code)]
    theirs = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return {variables.SEAL: json.dumps(rules), "PYTHONPATH": os.pathsep.join([*ours, *theirs])}
