import json
import signal
import struct
import venv
from contextlib import suppress
from shutil import rmtree
from unittest import mock

import psutil
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from wandb.proto.wandb_internal_pb2 import Record

from snaplaunch.job import trackers
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Outcome
from snaplaunch.runs.output import Output
from snaplaunch.tracking import to_wandb
from tests.harness import PLAIN
from tests.job.test_scripts import script

pytestmark = pytest.mark.slow


def wandb_records(path, *, whole=False):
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
    assert not whole or (at == len(data) > 7 and not pending), (
        "`wandb sync` would stop at this file"
    )


def of_kind(records, kind):
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def sent_rows(run):
    files = sorted(run.output.glob("wandb/offline-run-*/*.wandb"))
    with suppress(FileNotFoundError):  # a live tracker has just replaced a torn file
        return [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in row.item}
            for path in files
            for row in of_kind(wandb_records(path), "history")
        ]
    return []


def assert_wandb_has_each_row_once(run, name):
    for path in run.output.glob("wandb/offline-run-*/*.wandb"):
        assert of_kind(wandb_records(path, whole=True), "run")
    rows = sent_rows(run)
    assert [(row["step"], row[name]) for row in rows] == [
        (row["step"], row[name]) for row in run.metrics
    ]
    assert [row["_step"] for row in rows] == list(range(len(rows)))


def wait_for_journal(run, step):
    journal = Output(run.output).own / "wandb_journal.jsonl"
    run.wait_for(lambda: journal.exists() and f'"step": {step},' in journal.read_text(), "it has")


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def cores(project):
    return [process for process in project.processes() if "wandb-core" in process.name()]


def test_one_run_stays_one_tracker_run_across_a_hard_kill(project):
    ready = "while not os.path.exists('.snaplaunch/delivered_to_tensorboard'): time.sleep(0.2)"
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
    assert [(attempt["start_step"], attempt["outcome"]) for attempt in run.attempts] == [
        (0, "failed"),
        (10, "finished"),
    ]

    events = EventAccumulator(
        str(run.output / "tensorboard"), size_guidance={"tensors": 0}
    ).Reload()
    for name in ("train/loss", "train/lr", "val/loss"):
        shown = [
            (event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(name)
        ]
        assert shown == [
            (row["step"], pytest.approx(row[name])) for row in run.metrics if name in row
        ]

    files = sorted(run.output.glob("wandb/offline-run-*/*.wandb"))
    records = [record for path in files for record in wandb_records(path)]
    second = list(wandb_records(files[-1]))
    assert len({record.run_id for record in of_kind(records, "run")}) == 1
    assert "step" in {record.step_metric for record in of_kind(second, "metric")}
    assert_wandb_has_each_row_once(run, "train/lr")
    config = {
        item.key: json.loads(item.value_json)
        for record in of_kind(second, "config")
        for item in record.update
    }
    assert (config["training"]["lr"], config["token"], config["env"]["variables"]) == (
        0.01,
        "***",
        {"KEY": "***"},
    )
    assert [record.type for record in of_kind(second, "artifact")] == ["model"]
    assert [record.exit_code for record in of_kind(second, "exit")] == [0]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.sampled("15")
def test_wandb_loses_no_row_when_a_stop_reaches_its_own_process(project, number):
    """Under SIGKILL that process drops what it holds, as it does online under SIGTERM."""
    project.pause_in(12)
    launch = project.start("logger=wandb")
    project.wait_paused()
    run = project.run()
    wait_for_journal(run, 11)
    assert cores(project)
    signal_all(cores(project), number)
    signal_all(project.processes(), signal.SIGTERM)
    project.go_on()
    assert "warning" not in project.finish(launch, 143)
    assert len(run.metrics) == 12
    assert_wandb_has_each_row_once(run, "train/lr")
    project.launch("resume=latest")
    assert len(run.metrics) == 20
    assert_wandb_has_each_row_once(run, "train/lr")


COUNTS = """
import os, pathlib, time, snaplaunch
control, last = pathlib.Path(os.environ["TOY_CONTROL"]), int(os.environ["LAST"])
for step in range(last - 999, last + 1):
    snaplaunch.log({"loss": 1 / step}, step=step)
while (control / "hold").exists():
    time.sleep(0.05)
raise SystemExit(last < 3000)
"""


def test_a_script_without_a_session_sends_wandb_what_it_missed(project):
    """The first attempt's tracker dies with a part of its rows on disk, and its file torn."""
    project.write("counts.py", COUNTS)
    project.commit()
    project.set("hold")
    launch = project.start("script=counts.py", "logger=wandb", env={"LAST": "1000"})
    run = project.run()
    wait_for_journal(run, 1000)
    run.wait_for(lambda: sent_rows(run), "some rows are on disk")
    relays = [core.parent() for core in cores(project)]
    signal_all([*cores(project), *relays], signal.SIGKILL)
    project.unset("hold")
    project.finish(launch, 1)
    (torn,) = run.output.glob("wandb/offline-run-*/*.wandb")
    torn.write_bytes(torn.read_bytes()[:40_000])  # on a slow machine it is whole before the kill
    assert 0 < len(sent_rows(run)) < 1000

    project.set("hold")  # since a failed attempt gives its tracker only seconds to catch up
    launch = project.start("resume=latest", env={"LAST": "2000"})
    wait_for_journal(run, 2000)
    run.wait_for(lambda: len(sent_rows(run)) > 1500, "most rows are on disk")
    project.unset("hold")
    project.finish(launch, 1)
    assert len(run.metrics) == 2000
    assert_wandb_has_each_row_once(run, "loss")

    for synced in run.output.glob("wandb/offline-run-*"):
        rmtree(synced)
    project.launch("resume=latest", env={"LAST": "3000"})
    assert [row["_step"] for row in sent_rows(run)] == list(range(2000, 3000))


def test_a_long_offline_attempt_leaves_whole_folders_as_it_goes(project, monkeypatch):
    project.launch(PLAIN)
    run = project.run()
    for name in ("WANDB_MODE", "WANDB_ERROR_REPORTING"):
        monkeypatch.setenv(name, project.env[name])
    monkeypatch.setattr(to_wandb, "_ROWS_PER_FOLDER", 3)
    tracker = to_wandb.WeightsAndBiases(Run(run.path))
    for step in range(7):
        tracker.log({"step": step, "loss": 0})
    tracker.finish(Outcome.FINISHED)
    files = sorted(run.output.glob("wandb/offline-run-*/*.wandb"))
    assert [len(of_kind(wandb_records(path, whole=True), "history")) for path in files] == [3, 3, 1]
    assert sorted((row["_step"], row["step"]) for row in sent_rows(run)) == [
        (step, step) for step in range(7)
    ]


def test_online_the_server_says_where_to_go_on(project, monkeypatch):
    """A stand-in for the library, whose process dies with rows that the server never got."""
    project.launch(PLAIN)
    server, held = [], []

    def log(values, step=None, commit=None):
        if values.get("step") == 4 and len(held) == 3:
            server.append(held[0])
            held.clear()
            raise ConnectionResetError
        if commit:
            held.append((step, values["step"]))

    def init(**options):
        finish = lambda exit_code: server.extend(held)  # noqa: E731
        return mock.Mock(offline=False, step=len(server), log=log, finish=finish)

    monkeypatch.setattr(to_wandb, "wandb", mock.Mock(init=init))
    monkeypatch.setattr(to_wandb, "_let_core_end", lambda: None)
    tracker = to_wandb.WeightsAndBiases(Run(project.run().path))
    for step in range(1, 6):
        tracker.log({"step": step, "loss": 0})
    tracker.finish(Outcome.FINISHED)
    assert server == list(enumerate(range(1, 6)))


def test_the_journal_takes_each_value_once_also_where_a_step_has_several(tmp_path):
    history = [{"step": 1, "a": 1}, {"step": 2, "a": 2}, {"step": 2, "a": 3}]
    first = to_wandb.Journal(path := tmp_path / "journal.jsonl")
    assert [first.add(row)["_step"] for row in history] == [0, 1, 2]
    with path.open("a") as file:
        file.write('{"step": 2, "a')
    second = to_wandb.Journal(path)
    for row in (*history[:2], {"step": 2, "a": 3, "b": 4}, {"step": 2, "a": 5}):
        second.add(row)
    assert list(second.since(2)) == [
        {"step": 2, "a": 3, "_step": 2},
        {"step": 2, "b": 4, "_step": 3},
        {"step": 2, "a": 5, "_step": 4},
    ]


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


def shown(folder, name):
    events = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors(name)]


OWN_EVENTS = """
import glob, os, time, snaplaunch
from tensorboard.summary import Writer
snaplaunch.log({"loss": 1}, 1)
while WAITS and not glob.glob("output/tensorboard/*tfevents*"):
    time.sleep(0.05)
writer = Writer("output/tensorboard")
writer.add_scalar("loss", 7, 1)
writer.close()
snaplaunch.log({"loss": 2}, 2)
"""


@pytest.mark.parametrize("waits", [False, True], ids=["the script first", "we first"])
def test_our_events_keep_out_of_a_folder_with_the_scripts(project, waits):
    project.launch(script(project, f"WAITS = {waits}{OWN_EVENTS}"), "logger=tensorboard")
    folder = project.run().output / "tensorboard"
    assert shown(folder, "loss") == [(1, 7)]
    assert shown(folder / "snaplaunch", "loss") == [(1, 1), (2, 2)]


def test_tensorboard_gets_what_it_missed_of_a_script(project):
    code = "import os, snaplaunch\nn = int(os.environ['SNAPLAUNCH_ATTEMPT'])\n"
    line = script(project, code + "snaplaunch.log({'loss': n}, n)\nraise SystemExit(n < 2)")
    project.launch(line, "logger=tensorboard", code=1)
    project.launch(line, "resume=latest", "logger=null", code=1)
    project.launch(line, "resume=latest", "logger=[tensorboard]")
    assert shown(project.run().output / "tensorboard", "loss") == [(0, 0), (1, 1), (2, 2)]


IN_WANDB = ("metrics.jsonl", "rows_taken", "latest-run", "debug.log", "wandb-resume.json")


@pytest.mark.parametrize(
    "names", [["wandb", "tensorboard"], [f"wandb/{name}" for name in IN_WANDB]], ids=str
)
def test_a_scripts_files_with_the_trackers_names_are_left_alone(project, names):
    code = f"""
import pathlib, snaplaunch
for name in {names}:
    path = pathlib.Path("output", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
snaplaunch.log({{"loss": 1}}, 1)
"""
    result = project.launch(script(project, code), "logger=[tensorboard,wandb]")
    output = project.run().output
    assert "warning" not in result.out
    assert {(output / name).read_text() for name in names} == {"mine"}
    assert list(output.rglob("*.wandb"))
    assert list(output.rglob("*tfevents*"))


SLOW_WANDB = """
import os, subprocess, sys, time
from unittest import mock
def upload(path, **options):
    work = "f.write(bytes(2 << 20)); " if os.environ["SERVER"] == "slow" else ""
    code = "import os, time\\nf = open(os.devnull, 'wb')\\n"
    code += f"for _ in range(24): {work}time.sleep(0.5)"
    if os.environ["SERVER"] == "refusing":
        return mock.Mock(wait=mock.Mock(side_effect=ValueError))
    subprocess.run([sys.executable, "-c", code])
    return mock.Mock()
run = mock.Mock(offline=False, step=0, log_artifact=upload)
sys.modules["wandb"] = mock.Mock(init=lambda **options: run)
"""


@pytest.mark.parametrize("server", ["slow", "silent", "refusing"])
def test_an_upload_is_awaited_while_it_moves_and_named_if_it_does_not_arrive(
    project, tmp_path, monkeypatch, capfd, server
):
    project.launch(PLAIN, "logger=wandb", "tracker.upload_best=true")
    run = Run(project.run().path)
    best = Output(run.output).weights("best")
    best.write_bytes(b"weights")
    (tmp_path / "wandb.py").write_text(SLOW_WANDB)
    monkeypatch.setattr(trackers, "_STALL_TIMEOUT", 5)
    monkeypatch.setattr(trackers, "_GRACE", 0)
    environment = project.env | {"PYTHONPATH": str(tmp_path), "SERVER": server}
    feeds = trackers.Trackers(["wandb"], run, None, environment=environment)
    feeds.close(Outcome.FINISHED)
    for text in (capfd.readouterr().out, project.call("status", run.path).out):
        assert (f"{best} was not sent to W&B" in text) == (server != "slow")


def test_a_missing_extra_is_refused_at_launch(project, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    assert "bare/bin/python -m pip install wandb" in project.refused(
        PLAIN, "logger=wandb", f"env.python_bin={tmp_path}/bare/bin/python"
    )
