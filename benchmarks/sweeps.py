"""What packing, TPE and pruning save."""

import itertools
import shutil
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

import optuna
from optuna.trial import TrialState

import snaplaunch
from benchmarks.measuring import LAUNCH, Bench, medians, row
from snaplaunch.common.records import write_record
from snaplaunch.config.sweeps import draws, point_at, read_axis, wheels_of
from snaplaunch.launcher.sweeps.tpe import Result, Search, Space
from snaplaunch.runs.folder import Run
from tests.cluster import Cluster, wait_until

GRID = (
    *("training.lr=2.5e-4,5e-4,1e-3,2e-3,4e-3,8e-3", "model.width=32,64,96,128"),
    *("training.val_every=100", "sweep.prune=halving", "sweep.max_parallel=2"),
)
SHORT = "script=peers/short_trial.py"
SEARCH = (
    *(SHORT, "sweep.sampler=tpe", "training.monitor=loss"),
    r"script_metrics=step (?P<step>\d+) loss (?P<loss>\S+)",
)
SPACE = ("--", *(f"--{key}=interval(-5,5)" for key in "wxyz"))


def _trials(bench: Bench) -> list[Run]:
    (sweep,) = (bench.project / "experiments").glob("[!.]*")
    return Run(sweep).trial_runs()


def _clear(bench: Bench) -> None:
    shutil.rmtree(bench.project / "experiments", ignore_errors=True)


def _idle_seconds(trials: list[Run]) -> float:
    """The median time from one attempt's end to the next one's start, in a single slot."""
    attempts = sorted((t.history().attempts[0] for t in trials), key=lambda own: own.started)
    return statistics.median(b.started - a.ended for a, b in itertools.pairwise(attempts))


def packing(bench: Bench) -> Iterator[str]:
    """Twelve cores in all, so twelve trials run at a time either way."""
    lengths = ",".join(f"{0.5 + 2.5 * (17 * n % 48) / 47:.2f}" for n in range(48))

    def seconds(*lines: str) -> float:
        _clear(bench)
        start = time.perf_counter()
        bench.output([*LAUNCH, SHORT, "slurm=true", *lines, "-m", "--", "--seconds", lengths])
        wait_until(lambda: not cluster.queue(), "the sweep has ended")
        took = time.perf_counter() - start
        assert all(trial.history().attempts[-1].outcome == "finished" for trial in _trials(bench))
        return took

    with Cluster(cpus=4, MaxArraySize=1001) as cluster:
        bench.env["SLURM_CONF"] = str(cluster.config)
        packed, alone = medians(3, lambda: seconds("sweep.per_job=4"), seconds)
    yield row("48 short trials, packed 4 to a job", packed, "one job each", alone, 0.8)


def idle_slot(bench: Bench) -> Iterator[str]:
    def in_one_slot(*lines: str) -> None:
        bench.output([*LAUNCH, "slurm=true", "sweep.per_job=1", "sweep.max_parallel=1", *lines])
        wait_until(lambda: not bench.cluster.queue(), "the sweep has ended")

    def told(work: str, seconds: float, target: int) -> str:
        met = "yes" if seconds <= target else "no"
        return f"| {work} | {seconds:.2f} s | | | {target} s | {met} |"

    in_one_slot(SHORT, "-m", "--", "--x", "range(9)")
    yield told("A slot between two trials", _idle_seconds(_trials(bench)), 1)

    _clear(bench)
    bench.output([*LAUNCH, *SEARCH, "sweep.trials=1", *SPACE])
    (first,) = _trials(bench)
    wheels = wheels_of([read_axis(line, list) for line in SPACE[1:]], [])
    for number, point in zip(range(1, 1000), draws(wheels, 1), strict=False):
        copy = Run(first.path.with_name(f"trial_{number:04}"))
        copy.output.mkdir(parents=True)
        shutil.copytree(first.meta, copy.meta, symlinks=True)
        shutil.copy(first.config, copy.config)
        swept = point_at(wheels, point).values
        write_record(copy.identity_file, replace(first.identity(), swept=swept))
        loss = sum(value**2 for value in point)
        (copy.output / "metrics.jsonl").write_text(f'{{"step": 1, "loss": {loss}}}\n')
    in_one_slot(f"resume={first.release_root().path}", "sweep.trials=1009")
    yield told("The same with TPE, after 1,000 trials", _idle_seconds(_trials(bench)[1000:]), 4)


def tpe_bowl(bench: Bench) -> Iterator[str]:
    """The sphere function in 4 dimensions. Each draw sees three trials that are still running."""
    wheels = wheels_of([read_axis(f"{key}=interval(-5,5)", list) for key in "wxyz"], [])
    space = Space(wheels)

    def score(values: dict[str, float]) -> float:
        return sum((value - 1) ** 2 for value in values.values())

    def ours(seed: int) -> float:
        search, points = Search(space, "loss", "min", seed), []
        for number in range(48):
            ended = [Result(at, TrialState.COMPLETE, score(at)) for at in points[:-3]]
            running = [Result(at, TrialState.RUNNING) for at in points[-3:]]
            points.append(search.draw(number, [*ended, *running]).values)
        return min(map(score, points))

    def optunas(seed: int) -> float:
        study, asked = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)), []
        for _ in range(48):
            for trial in asked[-4:-3]:
                study.tell(trial, score(trial.params))
            asked.append(study.ask(space.distributions))
        return min(score(trial.params) for trial in asked)

    def at_random(seed: int) -> float:
        rows = itertools.islice(draws(wheels, seed), 48)
        return min(score(point_at(wheels, point).values) for point in rows)

    found = {way: sorted(map(way, range(10))) for way in (ours, optunas, at_random)}
    best, work = statistics.median(found[ours]), "TPE's best value after 48 trials"
    yield row(work, best, "random search", statistics.median(found[at_random]), 0.5, "")
    peer = f"Optuna's own loop ({found[optunas][2]:.2g} to {found[optunas][7]:.2g})"
    yield row(work, best, peer, statistics.median(found[optunas]), None, "")


def pruning(bench: Bench) -> Iterator[str]:
    """The full sweep is a pruned one resumed, since a trial goes on to the same bytes."""
    shutil.rmtree(bench.project / "configs")
    bench.commit()

    def results(*lines: str) -> list[tuple[float, float, int, float]]:
        """Each trial's start and end, its steps and its best loss."""
        bench.output([*LAUNCH, *lines])
        found = []
        for run in snaplaunch.load_runs(experiments_dir=bench.project / "experiments"):
            losses = filter(None, (each.get("val/loss") for each in run.metrics()))
            attempt = Run(run.path).history().attempts[0]
            found.append((attempt.started, attempt.ended, run.summary()["step"], min(losses)))
        return found

    searched = results("sweep.sampler=tpe", "sweep.trials=24", *GRID)
    full = results("resume=pydoc_gpt_sweep", "sweep.prune=null")
    all_steps, all_best = sum(each[2] for each in full), min(each[3] for each in full)
    reached = min((end for _, end, _, best in searched if best <= 1.01 * all_best), default=1e99)
    steps = sum(taken for start, _, taken, _ in searched if start < reached)
    work = "Steps to come within 1% of the best, with TPE and halving"
    yield row(work, steps, "the full sweep", all_steps, 0.25, "steps")

    _clear(bench)
    pruned = results("-m", *GRID)
    steps, best = sum(each[2] for each in pruned), min(each[3] for each in pruned)
    yield row("24 trials with halving: steps", steps, "the full sweep", all_steps, 0.5, "steps")
    yield row("The same: best `val/loss`", best, "the full sweep", all_best, 1.01, "nats")


CASES = (packing, idle_slot, tpe_bowl, pruning)
