"""How much of a chain's time goes into steps that are kept, when its links are killed."""

import json
import sys
import time
from collections.abc import Iterator

from benchmarks.measuring import LAUNCH, Bench
from tests.cluster import wait_until

STEPS, SECONDS_TO_A_KILL = 300, 100


def killed_chain(bench: Bench) -> Iterator[str]:
    """The bare loop runs meanwhile. Both mostly wait, so they hardly share the cores."""
    bare = bench.start([sys.executable, "-m", "peers.slow_loop", str(STEPS)])
    keys = ("model._target_=peers.slow_loop.slow_mlp", f"training.max_steps={STEPS}")
    keys += ("training.checkpoint_every=10", "training.val_every=null")
    start = time.time()
    bench.output([*LAUNCH, *keys, "slurm=true", "job_sequence_length=6"])
    due = start + SECONDS_TO_A_KILL

    def has_ended() -> bool:
        nonlocal due
        jobs = bench.cluster.queue()
        if time.time() > due:
            due += SECONDS_TO_A_KILL
            for job in (job for job, state in jobs.items() if state == "RUNNING"):
                bench.cluster.call("scancel", "--full", "--signal=KILL", job)
        return not jobs

    wait_until(has_ended, "the chain has ended", timeout=1000)
    took, alone = time.time() - start, float(bare.communicate()[0])
    (status,) = json.loads(bench.output([*LAUNCH[:-1], "status", "--json"]))
    assert (status["state"], status["step"]) == ("finished", STEPS)
    parts = status["seconds"] | {"between_links": took - sum(status["seconds"].values())}
    split = ", ".join(
        f"{name.replace('_', ' ')} {seconds / took:.1%}"
        for name, seconds in parts.items()
        if seconds
    )
    met = "yes" if alone / took >= 0.85 else "no"
    figures = f"{took:.0f} s: {split} | a bare loop {alone:.0f} s | {alone / took:.2f}"
    work = f"A chain that is killed {len(status['attempts']) - 1} times"
    yield f"| {work} | {figures} | at least 0.85 | {met} |"


CASES = (killed_chain,)
