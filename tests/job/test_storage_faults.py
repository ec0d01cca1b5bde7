"""A file system that fails for a while. The errors are the kernel's own."""

import errno
import functools
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from snaplaunch.checkpoints.manifest import damage
from snaplaunch.common.backoff import SCALE_VARIABLE
from snaplaunch.common.records import read_if_whole
from snaplaunch.common.retrying import with_retries
from snaplaunch.job.exchange import Exchange
from snaplaunch.job.runner import preflight
from snaplaunch.release.manifest import changed_files
from snaplaunch.release.own_code import freeze_own_code
from snaplaunch.runs.attempts import RankRecord, record_name
from snaplaunch.runs.failures import Failure, FailureKind
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import History, Outcome
from snaplaunch.runs.output import Output
from snaplaunch.runs.spec import JobSpec, SlurmSpec
from snaplaunch.slurm.srun import srun_command
from tests.backends.test_chain import CHAIN, drain, outcomes
from tests.cluster import as_user, filled, obstacle, wait_until
from tests.harness import PLAIN
from tests.job.test_scripts import script
from tests.outage import out_of_order

ONE_THREAD = "env.variables.OMP_NUM_THREADS=1"


@pytest.fixture
def outage(need):
    need(obstacle())
    return functools.partial(out_of_order, as_root=functools.partial(as_user, "root"))


@pytest.mark.parametrize("error", ["EIO", "ESTALE"])
def test_a_fault_is_not_taken_for_a_file_that_is_missing_or_damaged(tmp_path, outage, error):
    readers = [
        lambda: damage(tmp_path),
        lambda: read_if_whole(tmp_path / "history.json", History),
        lambda: changed_files(tmp_path, {"train.py": ""}),
        lambda: list(Output(tmp_path).rows()),
        Output(tmp_path).checkpoint_steps,
    ]
    with outage(tmp_path, error):
        for read in readers:
            with pytest.raises(OSError, match=os.strerror(getattr(errno, error))):
                read()


def test_a_fault_under_our_frozen_code_is_not_blamed_on_the_interpreter(tmp_path, outage):
    freeze_own_code(run := Run(tmp_path))
    code = (
        "import sys; from snaplaunch.environments import packages\n"
        "print(flush=True); input(); packages.installed(sys.executable, {})"
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, env = [sys.executable, "-S", "-c", code], {"PYTHONPATH": str(run.own_code)}
    with subprocess.Popen(command, env=env, text=True, **streams) as runner:
        runner.stdout.readline()
        with outage(tmp_path, "ESTALE"):
            *_, error = runner.communicate("\n")[1].splitlines()
    assert Failure(FailureKind.SETUP, error).is_of_storage, error


def test_records_that_have_no_file_arrive_though_srun_tears_them(tmp_path, monkeypatch):
    monkeypatch.setenv(SCALE_VARIABLE, "1e-9")
    folder, lock = tmp_path / "missing", SimpleNamespace(in_place=lambda: True)
    to_agents, to_runner = [], [[], []]
    runner = Exchange(folder, lock, to_agents.append)
    agents = [Exchange(folder, lock, sent.append) for sent in to_runner]
    records = {rank: RankRecord(Outcome.FAILED, 34, rank) for rank in range(2)}
    for rank, agent in enumerate(agents):
        agent.write_file(record_name("rank", rank), records[rank])
    first, second = (sent.pop() for sent in to_runner)
    runner.receive(first[:40] + second + first[40:], pass_on=True)
    assert (runner.rank_records(), to_agents) == ({}, [])
    for agent, sent in zip(agents, to_runner, strict=True):
        agent.receive(b"".join(to_agents))  # the other's receipt
        assert not agent.is_delivered
        agent.repeat_if_due()
        runner.receive(sent.pop(), pass_on=True)
        agent.receive(to_agents[-1])
        agent.repeat_if_due()
        assert (agent.is_delivered, sent) == (True, [])
    assert runner.rank_records() == records


def test_retries_have_their_bounds():
    def fail(number):
        tries.append(number)
        raise OSError(number, "")

    for number, options, least, most in [
        (errno.EIO, {"seconds": 0.5}, 3, 5),
        (errno.EIO, {"is_wanted": lambda: False}, 5, 7),
        (errno.ENOENT, {}, 1, 1),
    ]:
        tries = []
        with pytest.raises(OSError, match=f"Errno {number}"):
            with_retries(functools.partial(fail, number), **options)
        assert least <= len(tries) <= most


@pytest.mark.parametrize("error", ["EIO", "ESTALE"])
def test_polls_that_fail_do_not_end_an_attempt_and_a_stop_still_arrives(project, outage, error):
    project.set("hold")
    launch = project.start(PLAIN, "procs_per_node=2")
    run = project.run()
    run.wait_started(2)
    ranks = run.wait_for(lambda: run.ranks(0), "it reports").values()
    with outage(run.path.parent, error):
        time.sleep(3)
        assert all(Path(f"/proc/{pid}").exists() for pid in ranks)
        launch.send_signal(15)
        run.wait_for(lambda: not any(Path(f"/proc/{pid}").exists() for pid in ranks), "they stop")
    project.finish(launch, 143)
    assert outcomes(run) == ["interrupted"]


def test_a_hang_is_noticed_while_records_come_and_go(project, outage):
    lines = script(project, "import time\nprint('working')\ntime.sleep(600)")
    launch = project.start(lines, "recovery.hang_seconds=4", "recovery.enabled=false")
    run = project.run()
    run.wait_for(lambda: "working" in run.log, "it has started")
    for _ in range(40):
        if launch.poll() is None:
            with outage(run.path / ".snaplaunch/attempts", "ESTALE"):
                time.sleep(0.7)
            time.sleep(0.7)
    assert launch.poll() == 1
    assert run.status["failure"]["kind"] == "hang"


@pytest.mark.slow
def test_a_checkpoint_waits_in_memory_for_the_file_system(project, outage, unbroken):
    project.pause_in(9)
    launch = project.start()
    run = project.run()
    project.wait_paused()
    run.wait_for(lambda: run.checkpoints, "it has saved")
    with outage(run.output / "checkpoints", "EIO"):
        project.go_on()
        run.wait_for(lambda: run.metrics[-1]["step"] > 10, "it has gone past the save")
        time.sleep(1)
    project.finish(launch)
    assert (outcomes(run), run.weights) == (["finished"], unbroken().weights)


@pytest.mark.slow
def test_a_rank_that_meets_a_fault_starts_again(project, unbroken):
    project.fault("data", "raise OSError(5, os.strerror(5), 'sample.jpg')", step=7, once=True)
    project.launch()
    run = project.run()
    assert (outcomes(run), run.weights) == (["failed", "finished"], unbroken().weights)


@pytest.mark.slow
def test_a_chain_waits_for_room_on_a_full_disk(project, cluster, unbroken):
    project.keep_runs_on(cluster.small_disk)
    project.pause_in(8)
    project.launch("slurm=true", ONE_THREAD)
    run = project.run()
    project.wait_paused()
    run.wait_for(lambda: run.checkpoints, "it has saved")
    agent = run.record("attempts/0/node_0.json")["pid"]
    with filled(cluster.small_disk):
        project.go_on()
        run.wait_for(lambda: not Path(f"/proc/{agent}").exists(), "the attempt has failed")
        time.sleep(2)
        assert "is full" in project.call("status", run.name).out
    drain(cluster)
    assert "No space left" in run.attempts[0]["failure"]["message"]
    assert (outcomes(run), run.weights) == (["failed", "finished"], unbroken(ONE_THREAD).weights)


def test_a_link_that_starts_on_a_full_disk_is_not_spent(project, cluster):
    project.keep_runs_on(cluster.small_disk)
    project.launch(*CHAIN, "sbatch_args.begin=now+1hour")
    run = project.run()
    with filled(cluster.small_disk):
        for job in run.job_ids:
            cluster.call("scontrol", "update", f"JobId={job}", "StartTime=now")
        run.wait_for((run.path / "slurm_0.log").exists, "it has started")
        time.sleep(4)
    drain(cluster)
    assert [(attempt["outcome"], attempt["log"]) for attempt in run.attempts] == [
        ("finished", "slurm_0.log")
    ]


def test_a_restart_waits_for_the_mount_of_another_node(project, cluster):
    project.keep_runs_on(cluster.small_disk)
    with cluster.outage("node2", cluster.small_disk, "EIO"):
        project.launch(*CHAIN, "num_nodes=2", "recovery.restart_scripts=true")
        run = project.run()
        run.wait_for(lambda: "Restarting" in run.log, "it has failed")
        time.sleep(6)
    drain(cluster)
    assert [attempt["hosts"] for attempt in run.attempts] == [["node1", "node2"]] * 2


def test_a_node_whose_mount_stays_broken_is_left(project, cluster):
    project.env[SCALE_VARIABLE] = "0.1"
    project.keep_runs_on(cluster.small_disk)
    with cluster.outage("node2", cluster.small_disk, "ESTALE"):
        project.launch(*CHAIN, "num_nodes=2", "recovery.restart_scripts=true")
        run = project.run()
        run.wait_for(lambda: cluster.hasten() or not cluster.queue(), "the chain has ended")
    assert (run.status["state"], run.attempts[-1]["hosts"]) == ("finished", ["node1", "node3"])


def test_a_look_at_the_nodes_that_is_cut_short_holds_up_no_attempt(tmp_path, cluster, monkeypatch):
    options = ["--parsable", "--nodes=2", "--output=/dev/null", "--wrap=sleep 1h"]
    monkeypatch.setenv("SLURM_CONF", str(cluster.config))
    job = subprocess.check_output(["sbatch", *options], cwd=tmp_path, text=True).strip()
    wait_until(lambda: cluster.queue()[job] == "RUNNING", "the job runs")
    monkeypatch.setenv("SLURM_JOB_ID", job)
    slurm = SlurmSpec({}, {}, 1, 1, "sbatch", 0)
    spec = JobSpec("python", [], False, 2, 1, 0, "cpu", 9, 1, None, slurm=slurm)
    for milliseconds in range(1, 40):  # some end between the step's creation and its start
        monkeypatch.setenv(SCALE_VARIABLE, str(milliseconds / 120_000))
        preflight.wait_for_nodes(Run(tmp_path), spec, lambda: True)
    subprocess.run([*srun_command(spec), "true"], input=b"", timeout=60, check=True)


@pytest.mark.slow
def test_a_scripts_own_torch_save_on_a_full_disk_is_named(project, small_disk):
    text = f"import torch\ntorch.save(torch.zeros(1 << 23), '{small_disk}/model.pt')"
    assert "The disk or your quota is full" in project.launch(script(project, text), code=1).out


LOGS_ON_AND_ON = """\
import os, pathlib, time, snaplaunch
control = pathlib.Path(os.environ["TOY_CONTROL"])
for step in range(1, 1001):
    snaplaunch.log({"loss": 1 / step})
    if step in (10, 900):
        (control / f"at_{step}").touch()
        while (control / f"at_{step}").exists():
            time.sleep(0.02)
"""


def test_a_scripts_metrics_outlast_a_full_disk(project, small_disk):
    lines = (script(project, LOGS_ON_AND_ON), f"env.symlink_output={small_disk}")
    launch, run = project.start(*lines), project.run()
    run.wait_for(lambda: len(run.metrics) == 10 and (project.control / "at_10").exists(), "it logs")
    with filled(small_disk):
        project.unset("at_10")
        run.wait_for((project.control / "at_900").exists, "it has logged more")
        run.wait_for(lambda: "kept in memory" in run.log, "the disk has refused")
    project.unset("at_900")
    project.finish(launch)
    assert run.metrics == [{"step": step, "loss": 1 / (step + 1)} for step in range(1000)]
