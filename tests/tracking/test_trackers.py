import json
import struct
import venv

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from wandb.proto.wandb_internal_pb2 import Record

from tests.harness import PLAIN

pytestmark = pytest.mark.slow


def wandb_records(path):
    """What an attempt would send to W&B. Its offline file is a LevelDB log with a 7-byte head."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := -at % 32768) in range(1, 7):  # too little of a block for a header
            at += room
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(data):  # a whole record, or its last part
            yield Record.FromString(pending)
            pending = b""


def of_kind(records, kind):
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def test_one_run_stays_one_tracker_run_across_a_hard_kill(project):
    ready = "while not os.path.exists('.snaplaunch/delivered_to_wandb'): time.sleep(0.2)"
    project.set("pace", 0.6)
    project.fault(
        "model",
        f"{ready}\n(CONTROL / 'pace').unlink(); os.kill(os.getpid(), 9)",
        step=19,
        once=True,
    )
    lines = [
        "logger=[tensorboard,wandb]",
        "tracker.upload_best=true",
        "training.checkpoint_every=10",
    ]
    project.launch(
        *lines, "+token=${oc.env:TOKEN}", "env.variables.KEY=swordfish", env={"TOKEN": "hunter2"}
    )
    run = project.run()
    assert [(each["start_step"], each["outcome"]) for each in run.attempts] == [
        (0, "failed"),
        (10, "finished"),
    ]

    events = EventAccumulator(
        str(run.output / "tensorboard"), size_guidance={"tensors": 0}
    ).Reload()
    for name in ("train/loss", "train/lr", "val/loss"):
        shown = [
            (each.step, make_ndarray(each.tensor_proto).item()) for each in events.Tensors(name)
        ]
        assert shown == [
            (row["step"], pytest.approx(row[name])) for row in run.metrics if name in row
        ]

    files = sorted(run.output.glob("wandb/offline-run-*/*.wandb"))
    first, second = (list(wandb_records(path)) for path in files)
    records = [*first, *second]
    assert len({each.run_id for each in of_kind(records, "run")}) == 1
    assert "step" in {each.step_metric for each in of_kind(second, "metric")}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.item}
        for each in of_kind(records, "history")
    ]
    assert [(row["step"], row["train/lr"]) for row in rows] == [
        (row["step"], row["train/lr"]) for row in run.metrics
    ]
    config = {
        item.key: json.loads(item.value_json)
        for each in of_kind(second, "config")
        for item in each.update
    }
    assert (config["training"]["lr"], config["token"], config["env"]["variables"]) == (
        0.01,
        "***",
        {"KEY": "***"},
    )
    assert [each.type for each in of_kind(second, "artifact")] == ["model"]
    assert [each.exit_code for each in of_kind(second, "exit")] == [0]


def test_a_tracker_that_fails_or_stalls_never_stops_training(project, tmp_path):
    broken = tmp_path / "broken"
    broken.mkdir()
    (broken / "wandb.py").write_text("import time\ntime.sleep(600)")
    (broken / "tensorboard.py").write_text("raise OSError('no route')")
    project.fault("model", "os.kill(os.getpid(), signal.SIGTERM)", step=15)
    output = project.launch(
        "logger=[tensorboard,wandb]", env={"PYTHONPATH": str(broken)}, code=143
    ).out
    assert "tensorboard failed, and training goes on" in output
    assert "wandb stalled" in output
    assert (len(project.run().metrics), project.processes()) == (15, [])


def test_a_missing_extra_is_refused_at_launch(project, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    assert "bare/bin/python -m pip install wandb" in project.refused(
        PLAIN, "logger=wandb", f"env.python_bin={tmp_path}/bare/bin/python"
    )
