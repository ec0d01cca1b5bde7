"""Run sessions and the built-in loop without the launcher: in this process, or on a few ranks."""

import importlib
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch.distributed as dist
import yaml

from snaplaunch import Session
from snaplaunch.config.schema import defaults
from snaplaunch.runs import variables
from snaplaunch.training.builtin.loop import train
from snaplaunch.training.session import Stopped
from tests import forks
from tests.harness import ROOT


def stop():
    signal.raise_signal(signal.SIGTERM)


def attempts(script, folder, stops=()):
    """Run `script(session, steps)` to its end, with a stop in each of these steps."""
    for last in (*stops, None):
        with suppress(Stopped), Session(output_dir=folder) as session:

            def steps(*arguments, last=last, **options):
                for step in session.steps(*arguments, **options):
                    yield step
                    if step == last:
                        stop()

            result = script(session, steps)
            assert last is None, f"it did not stop at step {last}"
    return result


def assert_resumes_exactly(script, folder, stops):
    """The script returns its model."""

    def saving(session, steps):
        session.save_weights(script(session, steps))
        session.group.barrier()
        return (session.output_dir / "final.safetensors").read_bytes()

    assert attempts(saving, folder / "broken", stops) == attempts(saving, folder / "unbroken")


def target(thing, **keys):
    return {"_target_": f"{thing.__module__}.{thing.__qualname__}", **keys}


def built_in(folder, model, dataset, **training):
    """Train with the built-in loop, and give the final weights and the rows of metrics."""
    config = defaults()
    config["model"] |= model
    config["dataset"] |= dataset
    plain = {
        "max_steps": 2,
        "lr": 0.5,
        "log_every": 1,
        "optimizer": {"_target_": "torch.optim.SGD"},
    }
    config["training"] |= plain | training
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"config_{os.getpid()}.yaml"
    path.write_text(yaml.safe_dump(config))
    with (
        mock.patch.dict(os.environ, {variables.CONFIG: str(path)}),
        Session(output_dir=folder) as session,
    ):
        train(session)
        session.group.barrier()
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return safetensors.torch.load_file(folder / "final.safetensors"), rows


def on_ranks(count, function, folder):
    """Call `function(folder)` on each of `count` new processes, which share a process group."""
    arguments = ["-m", __name__, function.__module__, function.__name__, str(folder)]
    shared = {"WORLD_SIZE": count, "OMP_NUM_THREADS": 1}
    ranks = [
        forks.Fork(
            forks.TORCH,
            folder,
            arguments,
            cwd=ROOT,
            env=shared | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=sys.__stderr__,
            stderr=sys.__stderr__,
        )
        for rank in range(count)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    module, name, folder = sys.argv[1:]
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=size)
    getattr(importlib.import_module(module), name)(Path(folder))
    dist.barrier()
    os._exit(0)
