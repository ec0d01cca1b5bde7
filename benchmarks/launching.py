"""The launcher's speed: composing, freezing, submitting, starting and listing."""

import os
import random
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.measuring import LAUNCH, Bench, medians, row
from snaplaunch.release.own_code import shipped
from tests.cluster import wait_until
from tests.harness import git

HYDRA = [sys.executable, "peers/hydra_app.py"]
SUBMIT = [*LAUNCH, "slurm=true", "num_gpus=1", "sbatch_args.time=10"]


def print_only(bench: Bench) -> Iterator[str]:
    bare = [*HYDRA, f"--config-dir={shipped('configs')}", "hydra.output_subdir=null"]
    ours, theirs = medians(
        15, lambda: bench.seconds([*LAUNCH, "print_only=true"]), lambda: bench.seconds(bare)
    )
    yield row("`print_only`", ours, "a bare Hydra app", theirs, 1.3)


def submit_one(bench: Bench) -> Iterator[str]:
    dora = [sys.executable, "-m", "dora", "--package=peers", "--main_module=dora_app", "launch"]
    dora += ["--partition=main", "--gpus=1", "--no_tail"]
    ours, theirs = medians(7, lambda: _afresh(bench, SUBMIT), lambda: _afresh(bench, dora))
    yield row("Freeze and submit one job", ours, "Dora", theirs, 0.35)


def _afresh(bench: Bench, command: list[str]) -> float:
    bench.reset()
    return bench.seconds(command)


def _hydras_seconds(bench: Bench, trials: int) -> float:
    """Hydra's launcher waits for its jobs, so its clock stops when sbatch returns."""
    stamp, wrapper = bench.folder / "stamp", bench.folder / "bin" / "sbatch"
    wrapper.parent.mkdir(exist_ok=True)
    wrapper.write_text(f'#!/bin/sh\n{shutil.which("sbatch")} "$@" && date +%s.%N >{stamp}\n')
    wrapper.chmod(0o755)
    bench.reset()
    stamp.write_text("")
    command = [*HYDRA, f"--config-dir={shipped('configs')}", "hydra/launcher=submitit_slurm"]
    command += [f"++training.seed=range({trials})", "-m"]
    with (bench.folder / "hydra.log").open("w") as log:  # a pipe would fill up
        start = time.time()
        with bench.start(command, log, PATH=f"{wrapper.parent}:{bench.env['PATH']}") as process:
            wait_until(lambda: stamp.read_text() or process.poll(), "Hydra has submitted", 600)
            process.kill()
    assert stamp.read_text(), Path(log.name).read_text()
    return float(stamp.read_text()) - start


def submit_32(bench: Bench) -> Iterator[str]:
    sweep = [*SUBMIT, "-m", "training.seed=range(32)"]
    ours, theirs = medians(7, lambda: _afresh(bench, sweep), lambda: _hydras_seconds(bench, 32))
    yield row("Submit 32 trials", ours, "Hydra's submitit launcher", theirs, 0.3)


def submit_1000(bench: Bench) -> Iterator[str]:
    peaks = {}

    def submit(trials: int) -> float:
        bench.reset()
        start = time.perf_counter()
        process = bench.start([*SUBMIT, "-m", f"training.seed=range({trials})"])
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, process.communicate()[0]
        peaks[trials] = usage.ru_maxrss / 1024
        return time.perf_counter() - start

    few, many = medians(3, lambda: submit(100), lambda: submit(1000))
    theirs = _hydras_seconds(bench, 1000)
    yield row("Submit 1,000 trials", submit(1000), "Hydra's submitit launcher", theirs, 0.15)
    yield row("Submit 1,000 trials: time", many, "100 trials", few, 10)
    yield row("Submit 1,000 trials: memory", peaks[1000], "100 trials", peaks[100], 10, "MB")
    reads, calls, seconds = bench.output([sys.executable, "peers/count_status.py"]).split()
    met = "yes" if int(reads) <= 3000 and int(calls) <= 1 else "no"
    result = f"{int(reads) / 1000:g} reads a run, {calls} squeue call, {float(seconds):.2g} s"
    yield f"| `status` over 1,000 queued runs | {result} | | | 3 reads, 1 call | {met} |"


def write_large_project(bench: Bench) -> None:
    chance = random.Random(0)
    words = [chance.randbytes(4).hex() for _ in range(5000)]
    for number in range(5000):
        path = bench.project / f"package/part{number % 100}/module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(" ".join(chance.choices(words, k=1111)))
    time.sleep(1)  # git reads again any file that is as young as its index
    bench.commit()
    git(bench.project, "gc", "--quiet")  # as in any repository that was cloned


def freeze(bench: Bench) -> Iterator[str]:
    write_large_project(bench)

    def seconds(who: str) -> float:
        return float(bench.output([sys.executable, "-m", "peers.freeze", who]).split()[-1])

    ours, theirs = medians(7, lambda: seconds("snaplaunch"), lambda: seconds("dora"))
    yield row("Freeze 5,000 files, 50 MB", ours, "Dora's `git_save`", theirs, 1)


def first_step(bench: Bench) -> Iterator[str]:
    memory = {"runner": 0.0, "agent": 0.0}

    def seconds(command: list[str]) -> float:
        shutil.rmtree(bench.project / "experiments", ignore_errors=True)
        start = time.time()
        with bench.start(command, ANNOUNCE_STEP="1") as process:
            assert process.stdout
            stamp = next(line for line in process.stdout if "first step at" in line)
            if command[: len(LAUNCH)] == LAUNCH:
                runner = psutil.Process(process.pid)
                for role, each in {"runner": runner, "agent": runner.children()[0]}.items():
                    memory[role] = max(memory[role], _peak_megabytes(each.pid))
            process.communicate()
        return float(stamp.split()[-1]) - start

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "work.py"]
    launch = [*LAUNCH, "procs_per_node=2", "training.max_steps=50"]
    ours, theirs = medians(9, lambda: seconds(launch), lambda: seconds(torchrun))
    yield row("Launch to first step, 2 ranks", ours, "torchrun", theirs, 1)
    for role, size in memory.items():
        met = "yes" if size < 60 else "no"
        yield f"| Peak memory of the {role} | {size:.0f} MB | | | 60 MB | {met} |"


def _peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


CASES = (print_only, submit_one, submit_32, submit_1000, freeze, first_step)
