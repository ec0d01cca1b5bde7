"""Settings and faults of real sites that the usual test cluster can reproduce."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from snaplaunch.common import processes
from tests.backends.test_bad_nodes import finish
from tests.backends.test_chain import CHAIN, drain, outcomes, wrap
from tests.cluster import AT_SITE, as_root, as_user
from tests.harness import PLAIN, ROOT


def test_an_ordinary_user_runs_a_chain(project, new_site, tmp_path):
    if not AT_SITE:  # at a site, every test runs as that user
        shut = {top for path in (sys.base_prefix, ROOT) for top in _closed_above(Path(path))}
        (tmp_path / "empty").mkdir()
        opening = "".join(
            f"mount -t overlay -o lowerdir={tmp_path}/empty:{folder} o {folder}\n"
            for folder in shut
        )
        for folder in (tmp_path, *tmp_path.parents[:-2]):
            folder.chmod(0o755)
        as_root("chown", "-R", "nobody", project.path, project.control)
        user = ["sh", "-ec", f'{opening}exec "$@"', "sh", *as_user("nobody", *project.program)]
        project.program, project.env["HOME"] = ["unshare", "--mount", *user], str(project.control)
    cluster = new_site(on_nodes="" if AT_SITE else opening)
    project.set("hold")
    project.launch(PLAIN, "slurm=true", "num_nodes=2", "job_sequence_length=auto")
    run = project.run()
    run.wait_started(2)
    cluster.call("scancel", run.job_ids[0])
    run.wait_started(4)
    project.unset("hold")
    drain(cluster)
    assert (run.status["state"], len(run.job_ids)) == ("finished", 3)
    assert 0 not in {attempt["owner"]["uid"] for attempt in run.attempts}


def _closed_above(path):
    return [folder for folder in (path, *path.parents) if not folder.stat().st_mode & 0o001]


def test_a_job_of_another_cluster_is_unknown_and_its_twin_here_is_left_alone(project, new_site):
    first, second = new_site(), new_site(ClusterName="other")
    here = {"SLURM_CONF": str(second.config)}
    project.set("hold")
    project.launch(PLAIN, "slurm=true", env={"SLURM_CONF": str(first.config)})
    project.launch(PLAIN, "slurm=true", "exp_suffix=twin", env=here)
    run, twin = project.run(), project.run("twin")
    for started in (run, twin):
        started.wait_started()
    assert (run.job_ids, run.status["state"]) == (twin.job_ids, "unknown")
    assert "it is on the cluster snaplaunch" in project.call("status").out
    project.launch(f"resume={run.name}", code=2)
    project.call("cancel", "--force", run.name)
    project.unset("hold")
    drain(second)
    assert outcomes(twin) == ["finished"]


def test_an_id_that_has_come_again_is_not_taken_for_the_runs_job(project, new_site):
    new_site()
    project.launch(PLAIN, "slurm=true", "sbatch_args.begin=now+1hour")
    cluster = new_site()  # as after the controller has lost its state
    project.launch(PLAIN, "slurm=true", "sbatch_args.begin=now+1hour", "exp_suffix=twin")
    run = project.run()
    assert run.job_ids == project.run("twin").job_ids
    assert run.status["state"] == "interrupted"
    assert "Unless they were cancelled" in project.call("status", run.name).out
    project.call("cancel", run.name)
    assert list(cluster.queue()) == run.job_ids


def test_a_process_that_proc_hides_is_not_taken_for_dead(monkeypatch):
    owner = processes.this_process()
    monkeypatch.setattr(processes, "process_info", processes._probe_with_signal)
    assert processes.process_alive(owner) is None


def test_a_folder_that_the_nodes_do_not_share_is_named(project, cluster, tmp_path):
    (project.path / ".git/info/exclude").write_text("experiments")
    (project.path / "experiments").symlink_to(tempfile.mkdtemp(dir=cluster.local_disk))
    project.launch(*CHAIN)
    drain(cluster)
    run = project.run()
    text = project.call("status", run.name).out
    assert (run.status["state"], run.status["failure"]["kind"]) == ("failed", "setup")
    assert "read-only or missing there" in text
    assert ("experiments_dir=DIR" in text, "Continue it" in text) == (True, False)
    project.launch(*CHAIN, f"experiments_dir={tmp_path}/shared")
    drain(cluster)
    assert project.statuses(tmp_path / "shared")[0]["state"] == "finished"


def test_a_link_that_dies_before_its_runner_starts_shows_its_log(project, cluster):
    project.set("profile", 'echo "no licence for $0" >&2; exit 3')
    project.launch(*CHAIN, env=wrap(project, "sbatch", "export BASH_ENV=$TOY_CONTROL/profile"))
    drain(cluster)
    assert "no licence for" in project.run().status["failure"]["message"]


def test_set_up_commands_that_take_away_our_tools_reach_only_the_ranks(project, cluster):
    project.set("hold")
    commands = ["export PATH=/purged LD_PRELOAD=/purged.so", "unset SLURM_CONF LD_LIBRARY_PATH"]
    needs_its_module = project.control / "python"
    needs_its_module.write_text(
        f'#!/bin/sh\n[ "$LD_LIBRARY_PATH" ] && exec {sys.executable} "$@"\n'
    )
    needs_its_module.chmod(0o755)
    lines = (f"env.before_train_commands={commands}", f"env.python_bin={sys.executable}")
    lines += ("env.freeze_packages=false",)  # a clone would come first on the PATH
    lines += ("num_nodes=2", "job_sequence_length=auto", "sbatch_args.begin=now+1hour")
    project.launch(PLAIN, "slurm=true", *lines, env={"LD_LIBRARY_PATH": "/module/lib"})
    run = project.run()
    script = run.path / "training_cmd.sh"
    script.write_text(script.read_text().replace(f"={sys.executable}\n", f"={needs_its_module}\n"))
    for link in range(3):  # the third is queued by the second
        cluster.call("scontrol", "update", f"JobId={run.job_ids[link]}", "StartTime=now")
        run.wait_started(2 * link + 2)
        cluster.call("scancel", run.job_ids[link])
    names = ("PATH", "LD_PRELOAD", "LD_LIBRARY_PATH", "SLURM_CONF")
    seen = {tuple(map(seen["env"].get, names)) for seen in run.seen}
    assert seen == {("/purged", "/purged.so", None, None)}
    project.call("cancel", run.name)


@pytest.mark.parametrize("is_on_the_path", [True, False])
def test_the_advice_for_conda_activate_works_in_a_profile(project, is_on_the_path):
    """The fake conda behaves like the real one in a shell that has not read conda.sh."""
    base = project.control / "miniconda3"
    (base / "etc/profile.d").mkdir(parents=True)
    (base / "etc/profile.d/conda.sh").write_text("conda() { export CONDA_DEFAULT_ENV=$2; }")
    project.env |= {"HOME": str(project.control), "PATH": "/usr/bin:/bin"}
    if is_on_the_path:
        refusal = "echo \"CondaError: Run 'conda init' before 'conda activate'\" >&2; exit 1"
        project.env |= wrap(project, "conda", f"[[ $1 == info ]] && exec echo {base}; {refusal}")

    def write_profile(*commands):
        env = {"before_train_commands": commands, "python_bin": sys.executable}
        project.write("configs/env/mine.yaml", f"# @package _global_\nenv: {json.dumps(env)}")
        project.commit()

    write_profile("conda activate mine")
    project.launch(PLAIN, "env=mine", code=1)
    run = project.run()
    write_profile(run.status["failure"]["advice"].rpartition(": ")[2], "conda activate mine")
    said = project.follow(project.call("status", run.name).out).out
    assert ("changes env.before_train_commands" in said, "checkout differs" in said) == (
        True,
        False,
    )
    assert run.seen[0]["env"]["CONDA_DEFAULT_ENV"] == "mine"


def test_a_missing_module_names_the_python_that_the_set_up_left(project):
    project.write("needy.py", "import nowhere")
    project.commit()
    folder = os.path.dirname(sys.executable)
    setup = f"env.before_train_commands=['export PATH={folder}:$PATH']"
    assert (
        f"'nowhere' in {folder}/python, which"
        in project.launch("script=needy.py", setup, code=1).out
    )


def test_a_request_that_fits_only_nodes_out_of_service_is_queued_with_a_warning(project, cluster):
    cluster.set_node("node3", "drain")
    assert "no nodes in service" in project.launch(PLAIN, "slurm=true", "num_nodes=3").err
    cluster.set_node("node3", "resume")
    drain(cluster)
    assert outcomes(project.run()) == ["finished"]


def test_too_few_cores_for_a_nodes_ranks_get_a_warning(project, cluster):
    lines = ("procs_per_node=4", "sbatch_args.cpus_per_task=2", "print_only=true")
    assert "counts a whole node" in project.launch(PLAIN, "slurm=true", *lines).err


def test_labelled_output_holds_none_of_our_messages(project, cluster):
    project.launch(PLAIN, "slurm=true", "num_nodes=2", "srun_args.label=true")
    drain(cluster)
    said = [line for line in project.run().log.splitlines() if line[:1].isdigit()]
    assert sorted(said) == ["0: plain script says hello", "1: [rank 1] plain script says hello"]


def test_where_jobs_are_not_requeued_submitit_and_a_move_still_work(project, new_site):
    cluster = new_site(JobRequeue=0)
    project.set("broken_node1")
    project.launch(PLAIN, "slurm=true", "exp_suffix=moves")
    finish(cluster, project.run("moves"))
    assert outcomes(project.run("moves")) == ["failed", "finished"]
    project.unset("broken_node1")

    project.set("hold")
    project.launch(PLAIN, "slurm=true", "executor=submitit", "script_signal=TERM")
    run = project.run()
    run.wait_started()
    cluster.call("scancel", "--batch", "--signal=USR2", run.job_ids[0])
    run.wait_for(lambda: cluster.hasten() or len(run.seen) == 2, "it is back")
    lines = (
        PLAIN,
        "slurm=true",
        "executor=submitit",
        "exp_suffix=x",
        "sbatch_args.no_requeue=true",
    )
    assert "takes no sbatch_args.no_requeue" in project.refused(*lines)


def test_a_preemption_without_a_requeue_is_called_that_and_the_chain_grows(project, cluster):
    project.set("hold")
    project.launch(PLAIN, "slurm=true", "job_sequence_length=auto", "sbatch_args.no_requeue=true")
    run = project.run()
    run.wait_started()
    cluster.call("scancel", run.job_ids[1])
    cluster.preempt(run.job_ids[0])
    run.wait_started(2)
    assert run.attempts[0]["reason"] == "preempted or requeued"


def test_slurms_own_kill_for_memory_is_oom_and_is_not_retried(project, new_site):
    watching = {"JobAcctGatherType": "jobacct_gather/linux", "JobAcctGatherFrequency": "task=1"}
    cluster = new_site(JobAcctGatherParams="OverMemoryKill", **watching)
    project.write("hungry.py", "import time\nkept = b'x' * 300_000_000\ntime.sleep(600)")
    project.commit()
    project.launch(*CHAIN, "script=hungry.py", "sbatch_args.mem=150M")
    drain(cluster)
    (attempt,) = project.run().attempts
    assert (attempt["failure"]["kind"], attempt["action"]) == ("oom", "give up")


def test_the_manuals_profile_asks_for_its_resources(project, tmp_path):
    page = (ROOT / "docs/slurm.md").read_text()
    profile = page.partition("```yaml\n")[2].partition("```")[0]
    project.write("configs/env/mysite.yaml", profile)
    project.commit()
    lines = ("env=mysite", PLAIN, "print_only=true", f"experiments_dir={tmp_path}")
    words = project.launch(*lines, env={"USER": "someone"}).out.split()
    asked = "account=lab partition=gpu time=12:00:00 nodes=2 gres=gpu:a100:4 cpus-per-task=32"
    assert {f"--{option}" for option in asked.split()} <= set(words)
