"""`status --watch`, `status --wait`, `launch --detach` and `env.notify_command`."""

import json
import os
import time

import pytest
from wcwidth import wcswidth

from snaplaunch.report.live import frame, sparkline
from snaplaunch.runs.folder import Run
from snaplaunch.slurm.observer import Observer, status_now
from tests.backends.test_chain import drain, wrap
from tests.cluster import wait_until
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE
from tests.remote.test_on import Terminal

SCRIPT = (PLAIN, NO_CLONE)
TOKEN = "T0-hunter2-hunter2"
NOTIFY = f"""\
env:
  notify_command: |
    echo "$SNAPLAUNCH_MESSAGE" >> "$TOY_CONTROL/messages" # {TOKEN}
    cat > "$TOY_CONTROL/status.json"
    bash "$TOY_CONTROL/then" {TOKEN}
"""


@pytest.fixture
def notified(project):
    """Gives the messages so far."""
    config = project.path / "configs/config.yaml"
    config.write_text(config.read_text() + NOTIFY)
    project.commit()
    project.set("messages")
    project.set("then")
    return lambda: (project.control / "messages").read_text().splitlines()


def test_a_curve_shows_the_trend_and_skips_what_is_not_finite():
    assert sparkline([128, 64, 32, 16, float("nan"), 8, 4, 2, 1]) == "█▇▆▅▄▃▂▁"
    assert (sparkline([1]), sparkline([-1, -1]), len(sparkline(range(999)))) == ("", "▁▁", 16)


@pytest.mark.slow
def test_the_table_fits_any_terminal(project):
    project.launch("-m", "training.lr=1e-3,1e-2,1e-1", "exp_suffix=with_a_rather_long_name")
    trials = Run(project.run("with_a_rather_long_name").path).trial_runs()
    statuses = list(map(status_now, trials))
    for width in range(10, 130):
        assert max(map(wcswidth, frame(statuses, Observer(), width, 24))) <= width
    tally, titles, row, *_, more = frame(statuses, Observer(), 120, 5)
    assert (tally, more) == ("3 trials: 3 finished", "... 1 more")
    assert titles.split() == ["RUN", "STATE", "PROGRESS", "STEP", "METRIC", "CURVE"]
    assert "██████████  20/20  val/loss" in row
    assert frame(statuses, Observer(), 40, 24)[1].split() == ["RUN", "STATE", "STEP"]


def test_watching_asks_slurm_rarely_and_sees_a_job_start_between_two_calls(project, cluster):
    project.set("hold")
    project.launch(*SCRIPT, "slurm=true", "sbatch_args.begin=now+1hour")
    calls = project.control / "calls"
    env = wrap(project, "squeue", f"date +%s.%N >> {calls}")
    watching = project.start("--watch", command="status", env=env)
    wait_until(lambda: "1 queued" in watching.log.read_text(), "it shows the run")
    cluster.call("scontrol", "update", f"JobId={project.run().job_ids[0]}", "StartTime=now")
    project.launch(*SCRIPT, "slurm=true", "exp_suffix=second")
    wait_until(lambda: "2 running" in watching.log.read_text(), "it shows both")
    project.unset("hold")
    shown = project.finish(watching)
    assert "2 finished" in shown
    assert "interrupted" not in shown
    times = list(map(float, calls.read_text().split()))[1:-1]  # the first and last are of no poll
    assert len(times) <= 1 + (time.time() - times[0]) / 30


def test_a_detached_sweep_outlives_its_terminal_and_can_be_waited_for(project):
    project.set("hold")
    project.set("fail_b")
    project.write("new.py")
    terminal = Terminal(project, "launch", "--detach", *SCRIPT, "-m", "script_args=a,b,c")
    terminal.type_after("[y/N]", b"y\r")
    assert terminal.finish() == 0
    terminal.close()
    assert {status["state"] for status in project.statuses()} <= {"running", "queued"}
    waiting = project.start("--wait", "--json", project.run("sweep").name, command="status")
    project.unset("hold")
    states = [status["state"] for status in json.loads(project.finish(waiting, 1))]
    assert states == ["finished", "failed", "finished"]
    project.call("status", "--wait", project.run("sweep").trials[0].path)


def test_a_detached_run_can_be_cancelled_and_a_refusal_still_shows(project):
    project.set("hold")
    told = project.launch("--detach", *SCRIPT).out
    project.run().wait_started()
    assert "already exists" in project.launch("--detach", *SCRIPT, code=2).err
    assert "cancelled" in project.follow(told.partition("\nWatch")[0]).out
    assert "1 cancelled" in project.follow(told, code=1).out


def test_a_chain_notifies_once_with_the_cause_as_data(project, cluster, notified):
    word = "$(touch pwned)"
    project.set("hold")
    project.set(f"fail_{word}")
    project.launch(*SCRIPT, "slurm=true", "job_sequence_length=3", "--", word)
    run = project.run()
    run.wait_started()
    cluster.call("scancel", run.job_ids[0])
    run.wait_started(2)
    project.unset("hold")
    drain(cluster)
    (message,) = notified()
    assert message.startswith(f"{run.name}: failed. error: ValueError: told to fail for ['{word}']")
    assert not (run.path / "pwned").exists()
    (sent,) = json.loads((project.control / "status.json").read_text())
    assert (sent["state"], sent["failure"]) == ("failed", run.status["failure"])


def test_a_chain_that_runs_out_of_links_notifies(project, cluster, notified):
    project.set("hold")
    project.launch(*SCRIPT, "slurm=true", "script_signal=TERM")
    project.run().wait_started()
    cluster.call("scancel", "--batch", "--signal=USR1", project.run().job_ids[0])
    drain(cluster)
    assert notified() == [f"{project.run().name}: interrupted."]


@pytest.mark.parametrize(
    "where", [(), ("slurm=true",), ("slurm=true", "sweep.per_job=2")], ids=["here", "array", "pack"]
)
def test_a_sweep_notifies_once_and_again_after_a_resume(project, request, notified, where):
    cluster = where and request.getfixturevalue("cluster")
    project.set("fail_b")
    project.launch(*SCRIPT, *where, "-m", "script_args=a,b,c,d", code=0 if where else 1)
    wait_until(lambda: not (cluster and cluster.queue()), "it has ended")
    (message,) = notified()
    assert "has ended: 3 finished, 1 failed. In script_args_b" in message
    project.unset("fail_b")
    project.launch(f"resume={project.run('sweep').name}")
    wait_until(lambda: not (cluster and cluster.queue()), "it has ended")
    assert notified()[1:] == [f"{project.run('sweep').name} has ended: 4 finished."]


def test_a_sweep_notifies_again_when_a_deleted_trial_has_been_replaced(project, notified):
    project.launch(*SCRIPT, "-m", "script_args=a,b")
    sweep = project.run("sweep")
    project.call("delete", sweep.trials[1].path, "--yes")
    project.launch(f"resume={sweep.name}", "-m", "script_args=a,b")
    assert notified() == [f"{sweep.name} has ended: 2 finished."] * 2


@pytest.mark.parametrize(
    ("then", "said"),
    [
        ("sleep 600", "was stopped after"),
        ('echo "no hook/$1" >&2; exit 6', "exited with 6: no ***"),
    ],
)
def test_a_command_that_fails_or_hangs_changes_nothing_and_stays_secret(
    project, notified, then, said
):
    project.set("then", then)
    shown = project.launch(*SCRIPT, env={"_SNAPLAUNCH_TIME_SCALE": "0.1"}).text
    run = project.run()
    assert f"warning: env.notify_command {said}" in shown
    assert run.status["state"] == "finished"
    wait_until(lambda: not project.processes(), "nothing is left", 30)
    project.launch(*SCRIPT, "exp_suffix=other", "env.notify_command=null")
    for command in (["logs", run.name], ["compare"], ["diff", run.name, "points_net_other"]):
        shown += project.call(*command).text
    with open(project.call("report").out.strip()) as page:
        assert TOKEN not in shown + run.log + page.read()
    assert os.stat(run.path / "experiment_config.yaml").st_mode & 0o077 == 0
