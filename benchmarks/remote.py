"""What `--on` adds to a command, over an open connection on loopback."""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.launching import write_large_project
from benchmarks.measuring import Bench, medians, row
from tests.sshd import ACTIVATE, LoginNode

SNAPLAUNCH = [str(Path(sys.executable).with_name("snaplaunch"))]


def on_remote(bench: Bench) -> Iterator[str]:
    write_large_project(bench)
    bench.reset()
    numbers, laptop = itertools.count(), bench.project
    with LoginNode({"SLURM_CONF": bench.env["SLURM_CONF"]}) as node:
        bench.env |= node.env
        bench.output([*SNAPLAUNCH, "remote", "add", "big", "bash:vit", "--activate", ACTIVATE])

        def seconds(is_remote: bool, *words: str) -> float:
            bench.project = laptop if is_remote else node.home() / "vit"
            return bench.seconds([*SNAPLAUNCH, *(["--on", "big"] if is_remote else []), *words])

        def launch(is_remote: bool) -> float:
            number = next(numbers)
            (laptop / "package/part0/module0.py").write_text(f"edit = {number}")
            keys = ("slurm=true", "ignore_uncommitted_changes=true", f"exp_suffix=run{number}")
            return seconds(is_remote, "launch", *keys)

        ours, typed = medians(7, lambda: launch(True), lambda: launch(False))
        yield row("`--on` launch, one edit in 5,000 files", ours, "typed there", typed, 1.5)
        ours, typed = medians(15, lambda: seconds(True, "status"), lambda: seconds(False, "status"))
        yield row("`--on` status, 16 runs", ours, "typed there", typed, 1.3)


CASES = (on_remote,)
