"""What an exact resume costs an adapted script: in a step, in a save, and on the way back."""

import importlib.util
import random
import re
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.measuring import LAUNCH, Bench, medians, row
from benchmarks.training import adapted_rows, milliseconds

_ROUNDS = 3  # of the cases that start a script again and again
_OWN_LOOP = [*LAUNCH, "script=peers/own_loop.py", "overwrite=true"]


def adapted_step(bench: Bench) -> Iterator[str]:
    yield from adapted_rows(bench, width=1280, ranks=2, rounds=24, target=1.02)


def captured_save(bench: Bench) -> Iterator[str]:
    every_step, peer = "training.checkpoint_every=1", "without capture and digests"
    times = milliseconds(bench, "captured_saves", "script_args=pause", every_step)
    work = "An adapter's pause, 25M parameters and 1.28M samples"
    yield row(work, times["captured"], peer, times["bare"], 1.3, "ms")

    def peak(name: str) -> float:
        lines = ["script=peers.captured_saves", f"script_args={name}", "overwrite=true"]
        return _number_after("peak of", bench.output([*LAUNCH, *lines, every_step])) / 1e6

    work = "An adapted rank's peak, 25M parameters and 1.28M samples"
    yield row(work, peak("captured"), peer, peak("bare"), 1.1, "MB")


def late_resume(bench: Bench) -> Iterator[str]:
    def seconds(batch: int) -> float:
        lines = [f"script_args='stop {batch}'", f"exp_suffix=at{batch}", "resume=latest"]
        start = time.time()
        output = bench.start([*LAUNCH, "script=peers.interrupted", *lines]).communicate()[0]
        return _number_after("took a step at", output) - start

    # The round that warms up is the one that gets to the batch. Each other one goes a batch on.
    late, early = medians(_ROUNDS, partial(seconds, 100_000), partial(seconds, 100))
    yield row("Resume to first step, at batch 100,000", late, "at batch 100", early, 1.2)


def killed_rank(bench: Bench) -> Iterator[str]:
    launch = [*LAUNCH, "script=peers.interrupted", "script_args='kill 5'", "overwrite=true"]
    launch += ["procs_per_node=2", "training.checkpoint_every=2"]
    rounds = []
    for _ in range(_ROUNDS):
        start, output = time.time(), bench.output(launch)
        first, again = (_number_after(f"attempt {n} took a step at", output) for n in "01")
        rounds.append((again - _number_after("killed at", output), first - start))
    restart, launched = map(statistics.median, zip(*rounds, strict=True))
    work = "From a killed rank to the next step, Lightning, 2 ranks"
    yield row(work, restart, "launch to first step", launched, 1.1)


def own_loop_step(bench: Bench) -> Iterator[str]:
    def seconds(start: list[str], *size: int) -> float:
        return _number_after("median of", bench.output([*start, *map(str, size)]))

    def steps(*size: int) -> list[float]:
        starts = [*_OWN_LOOP, "script_adapter=loop", "--"], [sys.executable, "peers/own_loop.py"]
        return [1000 * at for at in medians(9, *(partial(seconds, s, *size) for s in starts))]

    ours, alone = steps(1536, 100)
    yield row("A hand-written loop's step", ours, "the script alone", alone, 1.03, "ms")
    ours, alone = steps(8, 4000)
    yield row("What it adds to a trivial step", 1000 * (ours - alone), "the limit", 100, 1, "µs")


def own_loop_start(bench: Bench) -> Iterator[str]:
    """The project is a thousand files of transformers, of which the script imports none."""
    library = Path(str(importlib.util.find_spec("transformers").origin)).parent
    files = sorted(library.rglob("*.py"))
    (bench.project / "large").mkdir()
    for number, file in enumerate(random.Random(0).sample(files, 1000)):
        shutil.copy(file, bench.project / "large" / f"module_{number}.py")
    bench.commit()

    def seconds(adapter: str) -> float:
        start, line = time.time(), f"script_adapter={adapter}"
        return _number_after("step at", bench.output([*_OWN_LOOP, line, "--", "8", "4"])) - start

    ours, without = medians(9, partial(seconds, "loop"), partial(seconds, "null"))
    yield row("Launch to first step, 1,000 files", ours, "script_adapter=null", without, 1.05)


def _number_after(words: str, output: str) -> float:
    found = re.search(rf"{words} ([\d.e-]+)", output)
    assert found, output
    return float(found[1])


CASES = (adapted_step, captured_save, late_resume, killed_rank, own_loop_step, own_loop_start)
