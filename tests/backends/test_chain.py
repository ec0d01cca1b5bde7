"""Chains on the real cluster, with a script that starts in milliseconds."""

import os
import shlex
import shutil
import signal
import subprocess

import pytest

from tests.cluster import AT_SITE, wait_until
from tests.harness import PLAIN, RunFolder

CHAIN = (PLAIN, "slurm=true", "job_sequence_length=4")


def drain(cluster):
    wait_until(lambda: not cluster.queue(), "the queue is empty")


def outcomes(run):
    return [attempt["outcome"] for attempt in run.attempts]


def wrap(project, program, body):
    """Wrap a Slurm command in a shell script, to inject faults that Slurm will not produce."""
    path = project.control / "bin" / program
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/bash\nreal={shutil.which(program)}\n{body}\nexec "$real" "$@"\n')
    path.chmod(0o755)
    return {"PATH": f"{path.parent}:{project.env['PATH']}"}


def test_success_in_the_first_link_cancels_the_rest_and_mails_once(project, cluster):
    mail = ["sbatch_args.mail_type='END,FAIL'", "sbatch_args.mail_user=someone"]
    output = project.launch(
        *CHAIN, "num_nodes=2", "num_gpus=2", "device=cpu", *mail, "srun_args.cpu_bind=none"
    ).out
    run = project.run()
    assert all(
        f"Job {job}: {run.path}/slurm_{n}.log" in output for n, job in enumerate(run.job_ids)
    )
    drain(cluster)
    assert [cluster.job(job)["JobState"] for job in run.job_ids] == ["COMPLETED"] + [
        "CANCELLED"
    ] * 3
    (message,) = wait_until(cluster.mails, "the mail is sent")
    assert f"Job_id={run.job_ids[0]} " in message
    assert (
        f"job {run.job_ids[0]} on node1,node2, 4 ranks, 8 cores and 2 GPUs per node, "
        "starting from step 0" in run.log.splitlines()[0]
    )

    names = (
        "RANK",
        "SLURM_PROCID",
        "LOCAL_RANK",
        "SLURM_LOCALID",
        "SLURM_NODEID",
        "SLURM_NTASKS",
        "SLURM_NTASKS_PER_NODE",
        "CUDA_VISIBLE_DEVICES",
        "MASTER_ADDR",
    )
    layout = sorted(
        " ".join([*(seen["env"][name] for name in names), seen["host"]]) for seen in run.seen
    )
    first = cluster.address_of("node1") if AT_SITE else "node1"  # there its name is its loopback
    assert layout == [
        f"{r} {r} {r % 2} {r % 2} {r // 2} 4 2 0,1 {first} node{r // 2 + 1}" for r in range(4)
    ]


def test_a_link_that_starts_after_the_end_changes_nothing(project, cluster):
    project.launch(*CHAIN, env=wrap(project, "scancel", "exit 1"))
    drain(cluster)
    run = project.run()
    assert (outcomes(run), len(run.seen)) == (["finished"], 1)
    assert "Already finished" in (run.path / "slurm_3.log").read_text()


@pytest.mark.parametrize("executor", ["job_sequence_length=4", "executor=submitit"])
def test_a_crash_ends_the_chain_and_is_failed_in_slurm(project, cluster, executor):
    project.set("fail_x")
    project.launch(PLAIN, "slurm=true", executor, "script_args=x", "num_nodes=2")
    drain(cluster)
    run = project.run()
    assert cluster.job(run.job_ids[0])["JobState"] == "FAILED"
    assert (run.status["state"], len(run.attempts)) == ("failed", 1)
    assert "ValueError: told to fail" in project.call("status").out


def test_every_link_runs_what_was_submitted_whichever_are_cancelled_by_hand(project, cluster):
    project.write("lazy.py", "WORD = 'frozen'")
    project.write("words.yaml", "frozen too")
    project.write("train.py", "import plain, lazy\nprint(lazy.WORD, open('words.yaml').read())")
    project.commit()
    project.set("hold")
    stamps = [
        "+stamp=${now:%f}",
        "+user=${oc.env:WHO}",
        "script_args=[${stamp},${user},${training.seed}]",
        "training.seed={_target_:random.getrandbits,_args_:[30]}",
    ]
    project.launch(*CHAIN, "script=train.py", "procs_per_node=2", *stamps, env={"WHO": "me"})
    run = project.run()
    run.wait_started(2)
    project.write("lazy.py", "broken(")
    project.write("words.yaml", "broken")
    first, second, third, _ = run.job_ids
    cluster.call("scancel", second)
    status = project.call("status", third).out
    assert f"job {first} running, time left" in status
    assert f"job {third} waits: Dependency" in status
    assert "nothing was started" in project.launch(f"resume={run.name}").out

    cluster.call("scancel", first)
    run.wait_started(4)
    project.unset("hold")
    logs = project.call("logs", "-f", run.name).out
    assert (
        logs.index("==> slurm_0.log")
        < logs.index("==> slurm_2.log")
        < logs.index("frozen frozen too")
        < logs.index("Finished")
    )
    assert [(attempt["owner"]["job_id"], attempt["reason"]) for attempt in run.attempts] == [
        (first, "scancel"),
        (third, ""),
    ]
    assert {tuple(seen["argv"]) for seen in run.seen} == {
        (run.config["stamp"], "me", str(run.config["training"]["seed"]))
    }


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("echo 'sbatch: warning: 1 node is down' >&2", 0),
        ('[[ $* == *slurm_2.log* ]] && { echo "sbatch: error: refused" >&2; exit 1; }', 2),
        ('[[ $* == *slurm_2.log* ]] && { "$real" "$@"; echo "Socket timed out" >&2; exit 1; }', 2),
    ],
    ids=["warns", "refuses link 3", "accepts link 3 and times out"],
)
def test_a_chain_is_submitted_whole_or_not_at_all(project, cluster, fault, code):
    project.set("hold")
    project.launch(*CHAIN, env=wrap(project, "sbatch", fault), code=code)
    assert (len(cluster.queue()), len(project.statuses())) == ((0, 0) if code else (4, 1))


def test_a_submission_that_slurm_refuses_leaves_the_old_run_as_it_was(project, cluster):
    project.set("fail_x")
    project.launch(PLAIN, "script_args=x", code=1)
    run = project.run()
    before = run.config, run.status
    refusing = wrap(project, "sbatch", "[[ $* == *--hold* ]] && exit 1")
    for way in ("resume=latest", "overwrite=true"):
        project.launch(*CHAIN, way, env=refusing, code=2)
        assert (run.config, run.status) == before
    project.unset("fail_x")
    project.launch(f"resume={run.name}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sbatch_args.partition=mian", "no partition mian"),
        ("sbatch_args.time=3-0", "over the limit of partition main"),
        ("num_gpus=8", "Slurm will not run"),
        ("num_nodes=4", "Slurm will not run"),
        ("sbatch_args.mem=9T", "Slurm will not run"),
        ("sbatch_args.constraint=h100", "Slurm will not run"),
    ],
)
def test_what_could_never_run_is_refused_before_queueing(project, cluster, line, message):
    assert message in project.refused(*CHAIN, line)
    assert cluster.queue() == {}


def test_an_automatic_chain_keeps_one_successor_and_those_who_wait_follow_it(project, cluster):
    project.set("hold_first")
    project.launch(
        PLAIN,
        "script_args=first",
        "slurm=true",
        "job_sequence_length=auto",
        "max_sequence_length=4",
    )
    run = project.run()
    project.launch(PLAIN, "slurm=true", "exp_suffix=next", f"wait_for={run.name}")
    for link in range(3):
        run.wait_started(link + 1)
        assert len(run.job_ids) == link + 2
        cluster.call("scancel", run.job_ids[link])
    run.wait_started(4)
    assert (len(run.job_ids), project.run("next").status["state"]) == (4, "queued")
    project.unset("hold_first")
    drain(cluster)
    assert project.run("next").seen[0]["started"] > float((run.output / "ended").read_text())


def test_links_that_make_no_progress_end_the_chain(project, cluster):
    project.write("stuck.py", "import os\nos.kill(os.getpid(), 9)")
    project.commit()
    project.launch("script=stuck.py", "slurm=true", "job_sequence_length=6")
    run = project.run()
    run.wait_for(lambda: cluster.hasten() or not cluster.queue(), "the chain has ended")
    assert run.status["state"] == "failed"
    first, second, third = (attempt["hosts"] for attempt in run.attempts)
    assert first == second != third  # the failure has followed it, so the node is not to blame


def test_a_script_gets_a_signal_before_the_limit_only_if_it_is_named(project, cluster):
    project.write(
        "catch.py",
        "import signal, sys\n"
        "signal.signal(signal.SIGUSR2, lambda *_: sys.exit(print('saved')))\n"
        "import plain",
    )
    project.commit()
    project.set("hold")
    project.launch("script=catch.py", "slurm=true", "exp_suffix=deaf")
    project.launch("script=catch.py", "slurm=true", "job_sequence_length=2", "script_signal=USR2")
    deaf, run = project.run("deaf"), project.run()
    for started in (deaf, run):
        started.wait_started()
        cluster.call("scancel", "--batch", "--signal=USR1", started.job_ids[0])
    run.wait_started(2)
    assert (run.attempts[0]["reason"], run.attempts[0]["progressed"], "saved" in run.log) == (
        "time limit",
        True,
        True,
    )
    project.unset("hold")
    drain(cluster)
    assert (outcomes(deaf), outcomes(run)) == (["finished"], ["interrupted", "finished"])


def test_a_script_that_requeues_its_own_job_has_one_writer_and_one_log(project, cluster):
    requeue = (
        "import os, time\nif 'SLURM_RESTART_COUNT' not in os.environ:\n"
        "    os.system('scontrol requeue $SLURM_JOB_ID')\n    time.sleep(600)\n"
        "import plain"
    )
    project.write("requeue.py", requeue)
    project.commit()
    project.launch(*CHAIN, "script=requeue.py")
    run = project.run()
    run.wait_for(lambda: cluster.hasten() or not cluster.queue(), "the job has come back and ended")
    assert outcomes(run) == ["interrupted", "finished"]
    assert (run.path / "slurm_0.log").read_text().count("snaplaunch: attempt") == 2


def test_cancel_stops_the_whole_chain_and_resume_moves_the_run_about(project, cluster):
    project.set("hold")
    project.launch(*CHAIN)
    run = project.run()
    run.wait_started()
    assert "cancelled" in project.call("cancel", run.name).out
    drain(cluster)
    launch = project.start(PLAIN, "resume=latest", "slurm=false")
    run.wait_started(2)
    project.call("cancel", run.name)
    project.finish(launch, 143)
    project.unset("hold")
    project.launch(PLAIN, "resume=latest", "slurm=true", "num_nodes=2")
    drain(cluster)
    assert [(attempt["log"], attempt["ranks"]) for attempt in run.attempts] == [
        ("slurm_0.log", 1),
        ("local_0.log", 1),
        ("slurm_4.log", 2),
    ]
    assert run.status["state"] == "finished"


def test_without_an_answer_from_squeue_a_run_is_unknown_until_it_is_freed(project, cluster):
    project.set("hold")
    project.launch(*CHAIN)
    project.launch(*CHAIN, "exp_suffix=other")
    run = project.run()
    run.wait_started()
    counting = wrap(
        project,
        "squeue",
        f"[[ -n $COUNT ]] && echo >>{project.control}/calls; [[ -n $DOWN ]] && exit 1",
    )
    assert (
        "running"
        in project.call("status", env=counting | {"COUNT": "1", "SQUEUE_STATES": "FAILED"}).out
    )
    assert (project.control / "calls").read_text() == "\n"

    down = counting | {"DOWN": "1"}
    assert project.call("status", env=down).out.count("unknown") == 2
    assert "cancel --force" in project.launch(PLAIN, "resume=latest", env=down, code=2).err
    project.call("cancel", "--force", run.name, env=down)
    assert run.status["state"] == "cancelled"
    wait_until(lambda: not cluster.queue().keys() & set(run.job_ids), "its jobs are gone")


def test_a_job_that_vanished_from_the_queue_is_not_shown_as_live(project, cluster):
    project.launch(*CHAIN, "sbatch_args.begin=now+1hour")
    run = project.run()
    wait_until(lambda: cluster.job(run.job_ids[0])["Reason"] != "None", "Slurm has looked at it")
    assert "waits: BeginTime" in project.call("status").out
    cluster.call("scancel", *run.job_ids[::-1])
    assert run.status["state"] == "interrupted"


def test_launching_from_inside_another_job_works(project, cluster):
    command = shlex.join([*project.program, "launch", *CHAIN, "num_nodes=2", "sbatch_args.mem=1G"])
    outer = [
        "sbatch",
        "--wait",
        "--ntasks=3",
        "--mem-per-cpu=100",
        "--output=/dev/null",
        f"--wrap={command}",
    ]
    subprocess.run(outer, cwd=project.path, env=project.env, check=True)
    drain(cluster)
    assert (outcomes(project.run()), len(project.run().seen)) == (["finished"], 2)


def test_data_is_staged_once_on_each_node(project, cluster, tmp_path):
    (tmp_path / "corpus").write_text("words")
    name = tmp_path.name
    lines = [
        f"dataset.path_for_slurm_job={tmp_path}/corpus",
        f"dataset.path=$DISK/{name}",
        "script_args=${dataset.path}",
    ]
    for suffix in ("first", "second"):
        project.launch(
            *CHAIN,
            "num_nodes=2",
            "procs_per_node=2",
            *lines,
            f"exp_suffix={suffix}",
            f"env.variables.DISK={cluster.local_disk}",
        )
        drain(cluster)
    assert [project.run(suffix).log.count(" staged ") for suffix in ("first", "second")] == [2, 0]
    assert {seen["argv"][0] for seen in project.run("second").seen} == {
        f"{cluster.local_disk}/{name}"
    }
    assert [path.read_text() for path in cluster.folder.glob(f"disk-*/{name}")] == ["words"] * 2


@pytest.mark.parametrize(
    "how",
    [("job_sequence_length=2",), ("-m", "training.seed=1,2"), ("executor=submitit",)],
    ids=["chain", "array", "submitit"],
)
def test_awkward_paths_and_values_stay_text_all_the_way(project, cluster, how):
    text = 'it\'s "50%", $HOME `id` é 数' + ("" if "executor=submitit" in how else " %j")
    project.path = project.path.rename(project.path.with_name(text))
    project.write(
        "awkward.yaml",
        f"script_args:\n  - >-\n    {text}\nenv.variables.WORDS: >-\n  {text}\n"
        f"exp_suffix: >-\n  {text}\n",
    )
    project.commit()
    project.launch(PLAIN, "slurm=true", "config_file=awkward.yaml", *how)
    drain(cluster)
    for status in project.statuses():
        run = RunFolder(
            project, project.path / "experiments" / status["name"].replace("/", "/trials/")
        )
        assert (status["state"], run.seen[0]["argv"], run.seen[0]["env"]["WORDS"]) == (
            "finished",
            [text],
            text,
        )
        assert "Finished" in (run.path / "slurm_0.log").read_text()


def test_a_node_that_keeps_failing_the_run_is_avoided(project, cluster):
    project.set("hold")
    project.launch(*CHAIN, "sbatch_args.no_requeue=true")
    run = project.run()
    for attempt in range(2):
        run.wait_started(attempt + 1)
        assert run.seen[-1]["host"] == "node1"
        cluster.call("scontrol", "hold", run.job_ids[attempt + 1])
        cluster.set_node("node1", "down")
        run.wait_for(lambda: not project.processes(), "the link has ended")
        cluster.set_node("node1", "resume")
        wait_until(
            lambda: cluster.call("sinfo", "-h", "-n", "node1", "-p", "main", "-o", "%T") == "idle",
            "node1 is back",
        )
        cluster.call("scontrol", "release", run.job_ids[attempt + 1])
    run.wait_started(3)
    assert [attempt["failure"]["kind"] for attempt in run.attempts[:2]] == ["node", "node"]
    assert run.seen[-1]["host"] != "node1"


def test_an_avoided_node_is_used_again_when_the_others_do_not_suffice(project, cluster):
    project.set("hold")
    project.launch(*CHAIN, "num_nodes=2", "sbatch_args.no_requeue=true")
    run = project.run()
    for attempt in range(2):
        run.wait_started(2 * attempt + 2)
        os.kill(run.wait_for(lambda at=attempt: run.ranks(at), "it reports")[0], signal.SIGKILL)
    run.wait_started(6)
    assert [attempt["hosts"] for attempt in run.attempts] == [["node1", "node2"]] * 2 + [
        ["node2", "node3"]
    ]

    project.call("cancel", run.name)
    project.launch("resume=latest")
    run.wait_started(8)
    assert run.attempts[-1]["hosts"] == ["node2", "node3"]

    cluster.set_node("node3", "down")
    run.wait_started(10)
    assert run.attempts[-1]["hosts"] == ["node1", "node2"]


COUNTER = """
import os, pathlib, time, snaplaunch
saved = pathlib.Path(f"output/saved_{os.environ['RANK']}")
step = int(saved.read_text()) if saved.exists() else 0
while os.environ["SNAPLAUNCH_ATTEMPT"] < "2" and not snaplaunch.stop_requested():
    snaplaunch.log({"attempt": int(os.environ["SNAPLAUNCH_ATTEMPT"])}, step := step + 1)
    time.sleep(0.2)
saved.write_text(str(step))
"""


def test_submitit_requeues_itself_and_repeats_no_step(project, cluster):
    project.write("counter.py", COUNTER)
    project.commit()
    lines = ("executor=submitit", "num_nodes=2", "sbatch_args.time=10")
    project.launch("script=counter.py", "slurm=true", *lines)
    run = project.run()
    (job,) = run.job_ids
    run.wait_training(0)
    cluster.bring_the_limit_near(job)
    run.wait_for(lambda: cluster.queue().get(job) == "PENDING", "it has requeued itself")
    cluster.call("scontrol", "update", f"JobId={job}", "TimeLimit=10", "StartTime=now+2")
    run.wait_training(1)
    cluster.preempt(job)
    run.wait_for(lambda: cluster.hasten() or not cluster.queue(), "the run has ended")
    reasons = [attempt["reason"] for attempt in run.attempts]
    assert reasons == ["time limit", "preempted or requeued", ""]
    assert run.status["state"] == "finished"
    assert {row["attempt"] for row in run.metrics} == {0, 1}
    last = int((run.output / "saved_0").read_text())
    assert [row["step"] for row in run.metrics] == list(range(1, last + 1))
