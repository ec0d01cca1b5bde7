"""Print the seconds that snaplaunch or Dora takes to check and freeze this repository."""

import sys
import tempfile
import time
from pathlib import Path

from dora.git_save import get_new_clone

from peers.dora_app import main as dora_app
from snaplaunch.config.schema import Settings
from snaplaunch.launcher.sources.contents import contents_of
from snaplaunch.release.freeze import freeze
from snaplaunch.runs.folder import Run

with tempfile.TemporaryDirectory(dir=Path.cwd().parent) as folder:
    start = time.perf_counter()
    if sys.argv[1] == "dora":
        dora_app.dora.dir = Path(folder).resolve()
        get_new_clone(dora_app)
    else:
        freeze(contents_of(Settings(), None), Run(Path(folder)))
    print(time.perf_counter() - start)
