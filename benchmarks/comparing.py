"""The speed of `compare`, on one long run and on a large sweep."""

import json
import random
import resource
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.measuring import LAUNCH, Bench, medians, row
from snaplaunch.common.records import write_record
from snaplaunch.runs import catalog
from snaplaunch.runs.folder import Run
from snaplaunch.runs.output import Output

SNAPLAUNCH = [sys.executable, "-m", "snaplaunch"]
PARSE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def compare_long_run(bench: Bench) -> Iterator[str]:
    metrics = Output(_finished(bench).output).metrics
    _write_metrics(metrics, 1_000_000)
    ours, theirs = medians(
        3,
        lambda: _cpu_seconds(bench, [*SNAPLAUNCH, "compare"]),
        lambda: _cpu_seconds(bench, [sys.executable, "-c", PARSE, str(metrics)]),
    )
    yield row("`compare`, 1,000,000 rows: CPU time", ours, "`json.loads` of each", theirs, 1.5)


def compare_sweep(bench: Bench) -> Iterator[str]:
    """One trial is trained, and the others are copies with their own seeds and metrics."""
    sweep = _finished(bench, "-m", "training.seed=range(700000,700001)")
    [first] = sweep.trial_runs()
    _write_metrics(Output(first.output).metrics, 100)
    identity, config = first.identity(), first.config.read_text()
    for seed in range(700_001, 702_000):
        trial = Run(first.path.with_name(f"seed={seed}"))
        shutil.copytree(first.path, trial.path, symlinks=True)
        write_record(
            trial.identity_file, replace(identity, swept={"training.seed": seed}), durable=False
        )
        trial.config.write_text(config.replace("700000", str(seed)))
        _write_metrics(Output(trial.output).metrics, 100, seed)
    ours, theirs = medians(
        3,
        lambda: _cpu_seconds(bench, [*SNAPLAUNCH, "compare", sweep.path.name]),
        lambda: _cpu_seconds(bench, [*SNAPLAUNCH, "status", sweep.path.name]),
    )
    yield row("`compare`, 2,000 trials: CPU time", ours, "`status`", theirs, 1.3)


def _finished(bench: Bench, *overrides: str) -> Run:
    """Train for one step, and return the run or sweep with an empty output folder."""
    bench.output([*LAUNCH, "training.max_steps=1", *overrides])
    [entry] = catalog.entries(bench.project / "experiments")
    for run in catalog.runs_in(entry):
        shutil.rmtree(run.output)
        run.output.mkdir()
    return entry


def _write_metrics(path: Path, steps: int, seed: int = 0) -> None:
    chance = random.Random(seed)
    with path.open("w") as file:
        for step in range(1, steps + 1):
            values = {name: chance.random() for name in ("train/loss", "lr", "grad_norm")}
            validation = {} if step % 50 else {"val/loss": chance.random()}
            print(json.dumps({"step": step, **values, **validation}), file=file)


def _cpu_seconds(bench: Bench, command: list[str]) -> float:
    """Return a command's user and system time, which other load on the machine affects little."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    bench.output(command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


CASES = (compare_long_run, compare_sweep)
