import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.cluster import wait_until

pytestmark = pytest.mark.slow

TWO_RANKS = ("procs_per_node=2", "training.micro_batch_size=2", "training.num_workers=2")
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def failure_of(project, *lines):
    """Launch, expect a failure, and check that every place shows the same cause."""
    output = project.launch(*lines, code=1).out
    run = project.run()
    failure = run.status["failure"]
    texts = (output, run.log, project.call("status", run.name).out)
    (ending,) = {text[text.rindex("\nCause: ") :].strip() for text in texts}
    cause, advice, *way_on = ending.splitlines()
    assert cause.startswith(f"Cause: {failure['kind']}")
    assert advice == failure["advice"]
    assert all("snaplaunch fork" in line and line.endswith(run.name) for line in way_on)
    assert project.processes() == []
    return failure


@pytest.mark.parametrize(
    ("place", "kind", "lines"),
    [
        ("data", "data", ()),
        ("augmentation", "augmentation", ("training.num_workers=1",)),
        ("metric", "metric", ("training.metrics.index._target_=toy.mean_index",)),
        ("backward", "training", ()),
    ],
)
def test_the_built_in_loop_knows_which_phase_raised(project, place, kind, lines):
    project.fault(place, "raise KeyError('the real cause')", step=2)
    failure = failure_of(project, *lines)
    assert failure["kind"] == kind
    assert "the real cause" in failure["message"]
    assert "toy.py" in failure["traceback"]
    assert len(project.run().attempts) == 1


def test_the_first_cause_is_shown_and_not_its_echo_in_the_peers(project):
    project.fault("model", "raise ValueError('bad shape')", step=7, rank=1)
    failure = failure_of(project, *TWO_RANKS)
    assert (failure["kind"], failure["rank"], failure["host"]) == ("model", 1, os.uname().nodename)
    assert failure["message"] == "ValueError: bad shape"


def test_a_loss_that_is_not_finite_replaces_no_checkpoint(project):
    project.fault("model", "factor = float('nan')", step=10)
    assert failure_of(project)["kind"] == "diverged"
    assert project.run().checkpoints == [5]


def test_an_overflow_that_the_scaler_skips_is_no_divergence(project):
    project.fault("backward", "factor = float('inf')", step=4, once=True)
    project.launch("training.precision=fp16", "model.width=16")
    assert (project.control / "fired").exists()


def test_a_missing_package_is_a_setup_failure(project):
    project.fault("start", "import not_installed")
    assert failure_of(project)["kind"] == "setup"


def test_a_rank_that_returns_early_is_named(project):
    loop = (
        "import snaplaunch\nwith snaplaunch.Session() as session:\n"
        "    for step in session.steps():\n"
        "        if step == 3 and session.rank == 1:\n            break\n"
    )
    project.write("early.py", loop)
    project.commit()
    failure = failure_of(project, "script=early.py", "procs_per_node=2")
    assert (failure["kind"], failure["rank"]) == ("error", 1)
    assert "returned early at step 3" in failure["message"]


@pytest.mark.unforked
@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("import snaplaunch; raise snaplaunch.DataError('torn shard')", "data", "torn shard"),
        ("bytearray(1 << 50)", "oom", "MemoryError"),
        ("os.kill(os.getpid(), 9)", "node", "SIGKILL"),
    ],
)
def test_an_unchanged_script_is_judged_by_its_exit_and_not_restarted(project, code, kind, message):
    project.write(
        "bad.py", f"import os, time\nif os.environ['RANK'] == '0':\n    time.sleep(600)\n{code}"
    )
    project.commit()
    failure = failure_of(project, "script=bad.py", "procs_per_node=2")
    assert (failure["kind"], failure["rank"], len(project.run().attempts)) == (kind, 1, 1)
    assert message in failure["message"]


@pytest.mark.unforked
def test_a_script_is_restarted_if_its_user_opts_in(project):
    project.write(
        "once.py",
        "import os\nif not os.path.exists('output/tried'):\n"
        "    open('output/tried', 'w').close()\n    os.kill(os.getpid(), 9)",
    )
    project.commit()
    project.launch("script=once.py", "recovery.restart_scripts=true")
    assert [attempt["outcome"] for attempt in project.run().attempts] == ["failed", "finished"]


def test_a_killed_rank_is_restarted_in_place_and_the_run_stays_exact(project, unbroken):
    project.fault("backward", KILL, step=8, rank=1, once=True)
    assert "Restarting" in project.launch(*TWO_RANKS).out
    run = project.run()
    assert (run.attempts[0]["failure"]["kind"], run.attempts[0]["failure"]["rank"]) == ("node", 1)
    assert run.weights == unbroken(*TWO_RANKS).weights
    assert run.metrics == unbroken(*TWO_RANKS).metrics


def test_a_failure_that_repeats_with_no_progress_is_not_retried_again(project):
    project.fault("model", KILL, step=3)
    assert failure_of(project)["kind"] == "node"
    assert len(project.run().attempts) == 2
    project.launch("resume=latest", "recovery.enabled=false", code=1)
    assert len(project.run().attempts) == 3


def test_a_hang_gets_every_ranks_stack_and_a_restart_but_slow_validation_does_not(
    project, unbroken
):
    project.fault("validation", "time.sleep(7)", rank=0, once=True)
    (project.control / "fault.json").rename(project.control / "next")
    hang = "(CONTROL / 'next').rename(CONTROL / 'fault.json'); time.sleep(600)"
    project.fault("model", hang, step=8, rank=1, once=True)
    project.launch(*TWO_RANKS, "recovery.hang_seconds=5")
    assert "validation" in (project.control / "fired").read_text()
    run = project.run()
    first, _ = run.attempts
    assert (first["failure"]["kind"], first["failure"]["rank"]) == ("hang", 1)
    for part in ("Rank 0 on", "Rank 1 on", "in hook"):
        assert part in first["failure"]["details"]
    assert run.weights == unbroken(*TWO_RANKS).weights


def test_running_out_of_memory_can_shrink_the_micro_batch_for_good(project):
    failure = failure_of(project, "+model.hunger=5")
    assert (failure["kind"], "recovery.shrink_micro_batch=true" in failure["advice"]) == (
        "oom",
        True,
    )
    project.fault("model", "os.kill(os.getpid(), signal.SIGTERM)", step=7, once=True)
    project.launch("resume=latest", "recovery.shrink_micro_batch=true", code=143)
    project.launch("resume=latest")
    run = project.run()
    assert [attempt["micro_batch_size"] for attempt in run.attempts] == [None, None, 8, 4, 4]
    assert "finished (inexact)" in project.call("status").out


@pytest.fixture
def memory_limit(need):
    """Return the file through which a process enters a cgroup of 700 MB, inside our own."""
    groups = dict(
        line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    parent, limit = (
        (f"/memory{groups['memory']}", "memory.limit_in_bytes")
        if "memory" in groups
        else (groups[""], "memory.max")
    )
    group = Path(f"/sys/fs/cgroup{parent}", f"snaplaunch-test-{os.getpid()}")
    try:
        group.mkdir()
        (group / limit).write_text("700M")
    except OSError as error:
        if group.exists():
            group.rmdir()
        pytest.skip(f"this test needs to make a memory cgroup: {error}")
    yield group / "cgroup.procs"
    wait_until(lambda: not (group / "cgroup.procs").read_text(), "the cgroup is empty")
    group.rmdir()


def test_the_kernels_kill_under_a_real_memory_limit_is_oom(project, memory_limit):
    project.program[:0] = ["sh", "-c", f'echo $$ >{memory_limit} && exec "$@"', "sh"]
    project.fault("model", "hoard = [torch.ones(1 << 24) for _ in range(100)]", step=2)
    failure = failure_of(project)
    assert (failure["kind"], failure["message"]) == (
        "oom",
        "killed by the kernel for lack of memory",
    )


def test_a_full_disk_is_named_and_costs_no_checkpoint(project, small_disk, unbroken):
    (project.path / "experiments").symlink_to(small_disk)
    lines = ["ignore_uncommitted_changes=true"]
    output = project.launch(*lines, code=1).out
    run = project.run()
    assert run.status["failure"]["kind"] == "setup"
    assert "No space left on device" in run.status["failure"]["message"]
    assert "No space left on device" in output
    assert run.checkpoints[0] == 5
    subprocess.run(["mount", "-o", "remount,size=64m", small_disk], check=True)
    assert "resuming from step" in project.launch("resume=latest").out
    assert run.weights == unbroken().weights


@pytest.mark.unforked
@pytest.mark.parametrize("victim", ["runner", "agent"])
def test_no_process_outlives_a_sigkill_and_no_stranger_is_touched(project, victim):
    daemon = (
        "import subprocess\n"
        "subprocess.Popen(['sleep', '600'], start_new_session=True)\nimport plain"
    )
    project.write("messy.py", daemon)
    project.commit()
    project.set("hold")
    launch = project.start("script=messy.py", "procs_per_node=2")
    project.run().wait_started(2)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        runner = psutil.Process(launch.pid)
        (runner if victim == "runner" else runner.children()[0]).kill()
        wait_until(lambda: not project.processes(), "no process is left", 15)
        assert stranger.poll() is None
    assert project.run().status["state"] == ("interrupted" if victim == "runner" else "failed")


def test_a_misspelt_attribute_in_a_target_is_not_blamed_on_the_environment(project):
    assert failure_of(project, "model._target_=toy.Nte")["advice"].startswith("Correct the name")
