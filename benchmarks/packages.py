"""`env.freeze_packages`, on the environment that runs this, which has torch and the peers."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.launching import SUBMIT
from benchmarks.measuring import Bench, medians, row
from snaplaunch.environments.clones import STORE

_LIVE = "env.freeze_packages=false"


def freeze_packages(bench: Bench) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=Path(sys.prefix).parent, prefix=".bench-") as folder:
        venv, store, plain = (Path(folder, name) for name in ("venv", STORE, "plain"))
        bench.output(["cp", "-al", sys.prefix, str(venv)])
        launch = [*SUBMIT, f"env.python_bin={venv}/bin/python", "overwrite=true"]

        def seconds(*lines: str, cleared: Path | None = None) -> float:
            if cleared:
                shutil.rmtree(cleared, ignore_errors=True)
            bench.reset()
            return bench.seconds([*launch, *lines])

        def link() -> float:
            shutil.rmtree(plain, ignore_errors=True)
            bench.reset()
            return bench.seconds(["cp", "-al", str(venv), str(plain)])

        first, later, without, linking = medians(
            7, lambda: seconds(cleared=store), seconds, lambda: seconds(_LIVE), link
        )
        sizes = bench.output(["du", "-sm", str(venv), str(store)]).split()[::2]
    yield row("What the first freeze of packages adds", first - without, "`cp -al`", linking, 1.5)
    yield row("The disk that it takes", int(sizes[1]), "the environment", int(sizes[0]), None, "MB")
    met = "yes" if later - without <= 0.1 else "no"
    yield f"| What it adds to a later launch | {later - without:.2g} s | | | 0.1 s | {met} |"


CASES = (freeze_packages,)
