"""The metrics of a script that has no session."""

import json
import signal
import subprocess
import sys
import venv

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from tests.job.test_scripts import script

ITER = r"iter (?P<step>\d+): loss (?P<loss>\S+)"
AGAIN_FROM_2 = """
import os, snaplaunch
attempt = int(os.environ["SNAPLAUNCH_ATTEMPT"])
for step in range(2, 6) if attempt else range(4):
    snaplaunch.log({"loss": attempt}, step)
    if step % 2:
        snaplaunch.log({"val": attempt}, step // 2)
raise SystemExit(not attempt)
"""


def curve(run, name):
    return [(row["step"], row[name]) for row in run.metrics if name in row]


def test_lines_of_rank_0_become_metrics_that_status_and_compare_show(project):
    code = """
import os, sys
rank = int(os.environ["RANK"])
for step in (10, 20):
    print(f"\\x1b[1miter {step}\\x1b[0m: loss {100 / step + rank}, time 3ms")
print("iter 30: loss nan")
sys.stdout.write("  5%|#  \\rheld out: 1,234.5%.")
"""
    patterns = f"script_metrics=['{ITER}','held out: (?P<val>.*)']"
    project.launch(script(project, code), patterns, "procs_per_node=2")
    run = project.run()
    assert run.metrics == [
        {"step": 10, "loss": 10},
        {"step": 20, "loss": 5},
        {"step": 30, "loss": None, "val": 1234.5},
    ]
    assert run.status["step"] == 30
    assert json.loads(project.call("compare", "--json", "--metric", "loss").out)[0]["best"] == 5


def test_a_pattern_is_taken_as_it_is_typed_and_a_useless_one_is_refused(project, plan):
    line = script(project, "")
    assert plan(line, f"script_metrics={ITER}").runs[0].spec.script.metrics == [ITER]
    assert "no regular expression" in project.refused(line, "script_metrics=loss (?P<x")
    assert "names no group" in project.refused(line, r"script_metrics=loss (\d+)")


def test_steps_that_are_taken_again_stand_once_also_in_an_interpreter_without_us(project, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    line = script(project, AGAIN_FROM_2)
    project.launch(line, f"env.python_bin={tmp_path}/bare/bin/python", code=1)
    project.launch(line, "resume=latest")
    assert curve(project.run(), "loss") == [(0, 0), (1, 0), (2, 1), (3, 1), (4, 1), (5, 1)]
    assert curve(project.run(), "val") == [(0, 0), (1, 1), (2, 1)]
    assert [(attempt["start_step"], attempt["step"]) for attempt in project.run().attempts] == [
        (0, 3),
        (2, 5),
    ]


def test_values_without_a_step_are_counted_across_attempts_and_may_come_from_a_child(project):
    child = "import snaplaunch; snaplaunch.log({'a': 1}); snaplaunch.log({'b': 2})"
    code = f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}])\n1 / 0"
    for _ in range(2):
        project.launch(script(project, code), "resume=latest", code=1)
    assert project.run().metrics == [{"step": step, "a": 1, "b": 2} for step in (0, 1)]


def test_outside_a_run_the_client_does_nothing(tmp_path):
    code = "import snaplaunch as s, sys; s.log({'a': 1}, 1)\n"
    code += "print(s.stop_requested(), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"False False\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sent_to", ["the launch", "every process"])
def test_a_script_that_asks_for_the_request_to_stop_gets_time_to_save(project, sent_to):
    code = """
import time, snaplaunch
while not snaplaunch.stop_requested():
    snaplaunch.log({"alive": 1}, 1)
    time.sleep(0.05)
time.sleep(0.5)
print("saved")
"""
    launch = project.start(script(project, code))
    run = project.run()
    run.wait_for(lambda: run.metrics, "it has asked")
    for process in project.processes() if sent_to == "every process" else [launch]:
        process.send_signal(signal.SIGTERM)
    project.finish(launch, None)
    run.wait_for(lambda: run.attempts[0]["outcome"], "it has ended")
    assert (run.status["state"], "saved" in run.log) == ("interrupted", True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_what_goes_to_tensorboard_or_wandb_is_copied(project, mode):
    code = """
import torch, wandb
from torch.utils.tensorboard import SummaryWriter
writer = SummaryWriter("theirs")
writer.add_scalar("loss", torch.ones(1, requires_grad=True), global_step=5)
writer.add_scalars("acc", {"top1": 0.5}, 5)
writer.close()
run = wandb.init()
wandb.log({"iter": 6, "val": {"loss": 3}, "text": "no", "many": torch.ones(2)})
run.log({"lr": 0.1}, step=7)
run.finish()
"""
    project.launch(script(project, code), env={"WANDB_MODE": mode})
    assert project.run().metrics == [
        {"step": 5, "loss": 1, "acc/top1": 0.5},
        {"step": 6, "val.loss": 3},
        {"step": 7, "lr": 0.1},
    ]
    assert list(project.run().path.glob("theirs/events.*"))


def test_a_logger_gets_each_of_a_scripts_steps_once_also_if_it_is_added_later(project):
    line = script(project, AGAIN_FROM_2)
    project.launch(line, code=1)
    project.launch(line, "resume=latest", "logger=tensorboard")
    events = EventAccumulator(str(project.run().output / "tensorboard")).Reload()
    assert [event.step for event in events.Tensors("loss")] == list(range(6))
