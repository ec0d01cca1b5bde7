import json
import os
import signal
from collections import defaultdict

import pytest

from tests.cluster import wait_until

pytestmark = pytest.mark.slow

HARD = ("training.micro_batch_size=2", "training.num_workers=2")
STOP = "os.kill(os.getpid(), signal.SIGTERM)"


def assert_same(run, reference):
    assert run.weights == reference.weights
    assert run.metrics == reference.metrics
    assert (run.output / "best.safetensors").read_bytes() == (
        reference.output / "best.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.unforked), 2, 4])
@pytest.mark.sampled("2")
def test_sigterm_and_sigkill_change_no_byte(project, unbroken, ranks):
    lines = (f"procs_per_node={ranks}", *HARD)
    project.pause_in(7, "backward")
    launch = project.start(*lines)
    project.wait_paused()
    for process in project.processes():  # as Slurm does: the workers too
        process.send_signal(signal.SIGTERM)
    project.go_on()
    project.finish(launch, 143)
    run = project.run()
    assert (run.checkpoints, run.status["state"]) == ([5, 7], "interrupted")

    project.pause_in(14, "backward")
    launch = project.start(*lines, "resume=latest")
    project.wait_paused()
    wait_until(lambda: 10 in run.checkpoints, "step 10 is saved")
    launch.kill()
    wait_until(lambda: not project.processes(), "no process is left", 20)
    assert run.status["state"] == "interrupted"

    assert "resuming from step 10" in project.launch(*lines, "resume=latest").out
    assert_same(run, unbroken(*lines))


def test_the_sample_order_holds_when_the_number_of_ranks_changes(project):
    def samples_by_step():
        steps = defaultdict(list)
        for step, _, indices in sorted(
            map(json.loads, (project.control / "trace").read_text().splitlines())
        ):
            steps[step] += indices
        project.set("trace")
        return steps

    project.set("trace")
    project.launch("exp_suffix=whole")
    expected = samples_by_step()
    project.fault("model", STOP, step=7, rank=0, once=True)
    project.launch("procs_per_node=2", code=143)
    project.fault("model", STOP, step=13, rank=0, once=True)
    assert "rounding differs" in project.launch("resume=latest", "procs_per_node=1", code=143).out
    project.launch("resume=latest", "procs_per_node=4")
    assert samples_by_step() == expected
    assert sorted([index for step in range(1, 8) for index in expected[step]][:100]) == list(
        range(100)
    )


def test_a_signal_to_one_slow_rank_and_one_in_validation_stop_all_at_one_step(project, unbroken):
    project.fault("model", f"time.sleep(1); {STOP}", step=3, rank=1, once=True)
    project.launch("procs_per_node=2", *HARD, code=143)
    run = project.run()
    assert [run.record(f"attempts/0/rank_{rank}.json")["step"] for rank in (0, 1)] == [3, 3]

    project.fault("validation", STOP, rank=1, once=True)
    project.launch("resume=latest", code=143)
    assert run.checkpoints[-1] == 10
    assert "val/loss" not in run.metrics[-1]
    project.launch("resume=latest")
    assert_same(run, unbroken("procs_per_node=2", *HARD))


def test_ctrl_c_saves_and_a_torch_scheduler_and_fp16_resume_exactly(project, unbroken):
    lines = (
        "training.schedule={_target_:torch.optim.lr_scheduler.MultiStepLR,milestones:[2,15]}",
        "training.precision=fp16",
        "model.width=16",
    )
    project.pause_in(3)
    launch = project.start(*lines)
    project.wait_paused()
    os.killpg(launch.pid, signal.SIGINT)
    project.run().wait_asked_to_stop()
    project.go_on()
    assert "is saved" in project.finish(launch, 130)
    project.launch("resume=latest")
    assert_same(project.run(), unbroken(*lines))
    assert project.run().metrics[-1]["train/lr"] == pytest.approx(1e-4)


@pytest.mark.unforked
def test_a_signal_during_start_up_stops_promptly(project):
    project.fault("start", "(CONTROL / 'there').touch(); time.sleep(600)")
    launch = project.start()
    wait_until((project.control / "there").exists, "it is loading its data")
    launch.terminate()
    project.finish(launch, 143)
    assert (project.run().status["state"], project.processes()) == ("interrupted", [])


def test_a_damaged_checkpoint_falls_back_loudly_and_never_to_step_zero(project, unbroken):
    project.fault("model", STOP, step=12, once=True)
    project.launch(code=143)
    run = project.run()
    states = sorted(run.output.glob("checkpoints/*/state.pt"), key=os.path.getmtime)
    saved = [path.read_bytes() for path in states]
    for path in states:
        os.truncate(path, 100)
    assert "Every checkpoint is damaged" in project.launch("resume=latest", code=1).out

    for path, content in zip(states[:2], saved[:2], strict=True):
        path.write_bytes(content)
    (run.output / "checkpoints/.partial-1.2.3.4-0123abcd").mkdir()  # what a kill in mid-save leaves
    output = project.launch("resume=latest", "quiet=true").out
    assert "step_12 is damaged" in output
    assert "Falling back to step 10" in output
    assert_same(run, unbroken())
    assert not list(run.output.glob("checkpoints/.partial-*"))


def test_a_loader_worker_that_hangs_at_its_fork_costs_no_sample(project, unbroken):
    hang_once = (
        "def hang():\n"
        "    if not (CONTROL / 'hung').exists():\n"
        "        (CONTROL / 'hung').touch()\n"
        "        time.sleep(600)\n"
        "os.register_at_fork(after_in_child=hang)"
    )
    project.fault("start", hang_once)
    project.launch("training.num_workers=2")
    assert (project.control / "hung").exists()
    assert_same(project.run(), unbroken())


def test_a_validation_that_is_redone_twice_has_one_row(project, unbroken):
    project.fault("validation", "os.kill(os.getpid(), signal.SIGTERM)", step=10, once=True)
    project.launch(code=143)
    project.fault("model", "os.kill(os.getpid(), signal.SIGKILL)", step=12, once=True)
    project.launch("resume=latest")
    run = project.run()
    assert [each["start_step"] for each in run.attempts] == [0, 10, 10]
    assert run.metrics == unbroken().metrics
