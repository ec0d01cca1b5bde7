"""What the session and the built-in loop add to a step and to a checkpoint."""

import json
import statistics
from collections.abc import Iterator

from benchmarks.measuring import LAUNCH, Bench, row
from snaplaunch.common.wording import count

_NOTHING_ELSE = ("training.checkpoint_every=null", "training.val_every=null")


def milliseconds(bench: Bench, script: str, *lines: str) -> dict[str, float]:
    """Run a script that takes turns between contenders, and give the median of each."""
    bench.output([*LAUNCH, f"script=peers.{script}", *_NOTHING_ELSE, *lines])
    times = json.loads(next(bench.project.glob("experiments/[!.]*/times.json")).read_text())
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def mlp_step(bench: Bench) -> Iterator[str]:
    times = milliseconds(bench, "steps", "training.max_steps=1000", "script_args=25")
    work = "A step of a 32-64-10 MLP"
    yield row(work, times["snaplaunch"], "a bare loop", times["bare"], 1.25, "ms")
    yield row(work, times["snaplaunch"], "Lightning", times["lightning"], None, "ms")


def own_data_step(bench: Bench) -> Iterator[str]:
    lines = ("dataset._target_=work.OwnNoise", "training.max_steps=1000", "script_args=15")
    times = milliseconds(bench, "steps", *lines)
    work = "The same with a data set class of the user's"
    yield row(work, times["snaplaunch"], "Lightning", times["lightning"], 0.9, "ms")
    yield row(work, times["snaplaunch"], "a bare loop", times["bare"], None, "ms")


def gpt_step(bench: Bench) -> Iterator[str]:
    lines = ["model=gpt", "dataset=pydoc", "model.name=reference", "dataset.name=text"]
    times = milliseconds(
        bench,
        "steps",
        *lines,
        "training.batch_size=16",
        "training.max_steps=1500",
        "script_args=by_step",
        "procs_per_node=2",
    )
    yield row(
        "A step of the reference GPT, 2 ranks",
        times["snaplaunch"],
        "a bare DDP loop",
        times["bare"],
        1.03,
        "ms",
    )


def checkpoint_pause(bench: Bench) -> Iterator[str]:
    times = milliseconds(bench, "pause")
    yield row(
        "Pause for a 500 MB checkpoint",
        times["later"],
        "a blocking save",
        times["blocking"],
        0.2,
        "ms",
    )
    yield row(
        "The same, an attempt's first",
        times["first"],
        "a blocking save",
        times["blocking"],
        0.2,
        "ms",
    )


def adapted_rows(bench: Bench, width: int, ranks: int, rounds: int, target: float) -> Iterator[str]:
    for framework in ("Lightning", "transformers"):
        words = f"script_args='{framework.lower()} {width} {rounds}'"
        times = milliseconds(bench, "adapted", words, f"procs_per_node={ranks}", "overwrite=true")
        work = f"An adapted step of {framework}: width {width}, {count(ranks, 'rank')}"
        yield row(work, times["adapted"], "the script alone", times["alone"], target, "ms")
        work = "The same, within 100 steps of a checkpoint"
        yield row(work, times["recorded"], "the script alone", times["alone"], target, "ms")


def adapted_tiny_step(bench: Bench) -> Iterator[str]:
    yield from adapted_rows(bench, width=64, ranks=1, rounds=100, target=1.03)


def adapted_checkpoint(bench: Bench) -> Iterator[str]:
    times = milliseconds(bench, "adapted_saves", "training.checkpoint_every=3", "script_args=pause")
    work, peer = "An adapter's pause for a 500 MB checkpoint", "Lightning's own save"
    yield row(work, times["adapter"], peer, times["lightning"], 0.15, "ms")

    launch = [*LAUNCH, "script=peers.adapted_saves", "script_args=memory", "exp_suffix=memory"]
    launch += ["procs_per_node=2", "training.checkpoint_every=2", "resume=latest"]
    bench.start(launch).communicate()  # it stops itself halfway
    bench.output(launch)
    (run,) = bench.project.glob("experiments/*_memory-*")
    first, resumed = (
        [int((run / f"memory_{attempt}_{rank}").read_text()) / 1e6 for rank in (0, 1)]
        for attempt in (0, 1)
    )
    added = max(after - before for before, after in zip(first, resumed, strict=True))
    size = next(run.glob("output/checkpoints/*/state.pt")).stat().st_size / 1e6
    work = "What an adapter's resume adds to a rank's peak"
    yield row(work, added, "the checkpoint", size, 0.1, "MB")


CASES = (mlp_step, own_data_step, gpt_step, adapted_tiny_step, checkpoint_pause, adapted_checkpoint)
