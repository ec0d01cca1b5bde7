"""What sites set up, and what an ordinary user then meets."""

import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

from tests.backends.test_bad_nodes import finish
from tests.backends.test_chain import CHAIN, drain, outcomes
from tests.cluster import as_root, as_user, wait_until
from tests.harness import PLAIN, Project

pytestmark = pytest.mark.site

ONE_THREAD = "env.variables.OMP_NUM_THREADS=1"
PICKS_PARTITION = """
function slurm_job_submit(job)
  if job.partition == nil and job.time_limit <= 60 then job.partition = "urgent" end
  if job.partition == nil then job.partition = "long" end
  return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""


@pytest.fixture
def colleague(project):
    """The same project, with another user at the keyboard."""
    for folder in project.path.parents[:-2]:
        folder.chmod(0o755)
    project.write(".gitignore", "experiments\n")
    project.commit()
    as_root("git", "-C", "/", "config", "--system", "safe.directory", "*")

    def call(*arguments, **options):
        own, project.program = project.program, as_user("colleague", *project.program)
        try:
            return project.call(*arguments, env={"HOME": "/home/colleague"}, **options)
        finally:
            project.program = own

    return call


def test_a_colleague_who_cannot_see_a_job_cannot_displace_it(project, cluster, colleague):
    project.set("hold")
    project.launch(*CHAIN)
    run = project.run()
    run.wait_started()
    as_root("chmod", "-R", "a+w", run.path / ".snaplaunch")
    assert re.search("unknown .*hides other users' jobs", colleague("status").out)
    assert "nothing was started" in colleague("launch", f"resume={run.name}", code=2).err
    as_root("chmod", "-R", "o-w", run.path / ".snaplaunch")
    for result in (
        colleague("status", run.name),
        colleague("launch", f"resume={run.name}", code=2),
    ):
        assert ("snaplaunch fork" in result.text, "--force" in result.text) == (True, False)
    project.unset("hold")
    drain(cluster)
    assert outcomes(run) == ["finished"]
    assert "finished" in colleague("status").out


def test_a_run_that_is_closed_to_a_colleague_spoils_no_other(project, colleague):
    project.launch(PLAIN, "exp_suffix=open")
    (project.run("open").output / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\n')
    project.program = ["sh", "-c", 'umask 077; exec "$@"', "sh", *project.program]
    project.launch(PLAIN, "exp_suffix=closed")
    project.launch(PLAIN, "-m", "training.seed=1,2")
    project.program = project.program[4:]
    closed = project.run("closed").name
    listing = colleague("status").out
    assert (listing.count(" unknown "), listing.count(" finished")) == (2, 1)
    assert "Permission denied" in colleague("status", closed).out
    for command in (["compare"], ["report", "-o", "/home/colleague/page.html"], ["logs"]):
        colleague(*command)
    for command in (["cancel"], ["cancel", "--force"], ["verify"], ["diff"], ["logs"]):
        for run in (closed, project.run("open").name)[: 1 + (command[0] == "cancel")]:
            result = colleague(*command, run, code=None)
            assert (result.code > 0, "Traceback" in result.text) == (True, False), result.text
            assert command[0] != "cancel" or len(result.text.splitlines()) == 1
    colleague("launch", PLAIN, "exp_suffix=open", "resume=latest")


def test_a_home_that_nodes_cannot_write_is_named_even_when_the_queue_has_forgotten(
    new_site, tmp_path
):
    cluster = new_site(MinJobAge=2)
    project = Project(Path(tempfile.mkdtemp(dir=Path.home())))
    project.env |= {"SLURM_CONF": str(cluster.config)}
    project.launch(*CHAIN)
    run = project.run()
    wait_until(lambda: not cluster.call("squeue", "-h", "-t", "all"), "the queue has forgotten")
    failure = run.status["failure"]
    assert (failure["kind"], failure["host"]) == ("setup", "node1")
    assert "read-only or missing" in project.call("status").out
    assert "experiments_dir=DIR" in failure["advice"]
    project.launch(*CHAIN, f"experiments_dir={tmp_path}/runs")
    drain(cluster)
    assert [each["state"] for each in project.statuses(f"{tmp_path}/runs")] == ["finished"]


def test_lmod_is_found_by_following_the_advice_and_purge_is_for_the_ranks(project, cluster):
    module = project.control / "modules" / "tool" / "1.lua"
    module.parent.mkdir(parents=True)
    module.write_text('setenv("TOOL", "1")\nprepend_path("LD_LIBRARY_PATH", "/tool/lib")\n')
    commands = ["module purge", f"module use {module.parents[1]}", "module load tool"]
    project.launch(*CHAIN, f"env.before_train_commands={commands}")
    drain(cluster)
    run = project.run()
    advised = run.status["failure"]["advice"].rpartition(": ")[2]
    project.launch(f"resume={run.name}", f"env.before_train_commands={[advised, *commands]}")
    drain(cluster)
    assert "env.python_bin=PATH" in run.status["failure"]["advice"]
    project.launch(f"resume={run.name}", f"env.python_bin={sys.executable}")
    drain(cluster)
    (seen,) = run.seen
    assert (seen["env"]["TOOL"], seen["env"]["LD_LIBRARY_PATH"]) == ("1", "/tool/lib")


def test_a_qos_may_lift_the_partitions_limit(project, new_site):
    cluster = new_site()
    too_long = (PLAIN, "slurm=true", "sbatch_args.time=3-0")
    assert "over the limit" in project.refused(*too_long)
    cluster.manage("add", "qos", "long", "Flags=PartitionTimeLimit", "MaxWall=5-0")
    cluster.manage("modify", "user", "owner", "set", "qos+=long")
    assert "over the limit" in project.refused(*too_long, "sbatch_args.qos=normal")
    assert project.launch(*too_long, "sbatch_args.qos=long").err == ""
    cluster.manage("modify", "user", "owner", "set", "DefaultQOS=long")
    assert "warning: " in project.launch(*too_long, "exp_suffix=by_default").err
    drain(cluster)
    assert [each["state"] for each in project.statuses()] == ["finished"] * 2


def test_a_plugin_may_pick_the_partition(project, new_site):
    cluster = new_site(JobSubmitPlugins="lua", files={"job_submit.lua": PICKS_PARTITION})
    cluster.call("scontrol", "create", "PartitionName=long", "Nodes=ALL", "MaxTime=9-0")
    assert project.launch(PLAIN, "slurm=true", "sbatch_args.time=3-0").err == ""
    drain(cluster)
    assert cluster.job(project.run().job_ids[0])["Partition"] == "long"


def test_hidden_partitions_and_nodes_stop_neither_a_launch_nor_a_move(project, new_site):
    cluster = new_site(PrivateData="jobs,partitions,nodes")
    assert "invalid partition" in project.refused(*CHAIN, "sbatch_args.partition=mian")
    project.set("broken_node1")
    project.launch(*CHAIN, "sbatch_args.time=10")
    finish(cluster, project.run())
    assert outcomes(project.run()) == ["failed", "finished"]


def test_a_real_submit_limit_takes_a_chain_back_and_splits_a_sweep(project, new_site):
    cluster = new_site()
    cluster.manage("modify", "qos", "normal", "set", "MaxSubmitJobsPerUser=3")
    project.set("hold")
    assert "QOSMaxSubmitJobPerUserLimit" in project.launch(*CHAIN, code=2).err
    drain(cluster)
    result = project.launch(PLAIN, "slurm=true", "-m", "training.seed=range(5)", code=1)
    assert re.search("Only [23] of 5 trials", result.err)
    project.unset("hold")
    drain(cluster)
    project.follow(result.err)
    drain(cluster)
    assert [each["state"] for each in project.statuses()] == ["finished"] * 5


def test_ranks_of_an_exclusive_job_get_the_nodes_cores_despite_a_default_binding(project, new_site):
    cores = len(os.sched_getaffinity(0))
    cluster = new_site(cpus=cores, TaskPlugin="task/affinity", TaskPluginParam="cores")
    project.write("cores.py", "import os\nprint('has', len(os.sched_getaffinity(0)))")
    project.commit()
    project.launch("script=cores.py", "slurm=true", "sbatch_args.exclusive=true")
    drain(cluster)
    first, second, *_ = project.run().log.splitlines()
    assert (f" {cores} cores and " in first, second) == (True, f"has {cores}")


@pytest.mark.slow
def test_two_nodes_train_exactly_on_a_file_system_that_caches(
    project, new_site, unbroken, tmp_path
):
    shared = tmp_path / "shared"
    shared.mkdir()
    stale = "attr_timeout=10,entry_timeout=10,negative_timeout=10"
    cluster = new_site(on_nodes=f"bindfs -o {stale} {shared} {shared}")
    project.keep_runs_on(shared)
    project.set("pace", 1)
    project.launch("slurm=true", "num_nodes=2", "job_sequence_length=2", ONE_THREAD)
    run = project.run()
    run.wait_for(lambda: run.checkpoints, "it has saved")
    cluster.call("scancel", "--batch", "--signal=USR1", run.job_ids[0])
    run.wait_for(lambda: run.attempts[0]["outcome"], "it has stopped")
    project.unset("pace")
    drain(cluster)
    assert outcomes(run) == ["interrupted", "finished"], run.log
    assert run.weights == unbroken("procs_per_node=2", ONE_THREAD).weights


def test_ranks_meet_at_the_address_that_routes_and_not_at_the_hosts_own(project, cluster):
    project.launch(PLAIN, "slurm=true", "num_nodes=2")
    project.launch(*CHAIN, "num_nodes=2", "exp_suffix=own", "env.variables.GLOO_SOCKET_IFNAME=ib0")
    drain(cluster)

    def seen(suffix, name):
        return [each["env"][name] for each in project.run(suffix).seen]

    first = project.run().attempts[0]["hosts"][0]
    assert seen("default", "MASTER_ADDR") == [cluster.address_of(first)] * 2
    assert seen("default", "GLOO_SOCKET_IFNAME") == ["eth0"] * 2
    assert seen("own", "GLOO_SOCKET_IFNAME") == ["ib0"] * 2


def test_freeing_a_colleagues_run_cancels_no_job_of_ones_own_with_its_id(
    project, new_site, colleague
):
    new_site()
    project.launch(PLAIN, "slurm=true", "sbatch_args.begin=now+1hour")
    run, cluster = project.run(), new_site()  # as after the controller has lost its state
    as_root("chmod", "-R", "a+w", run.path / ".snaplaunch")
    own = as_user("colleague", "sbatch", "--hold", "--output=/dev/null", "--wrap=true")
    while run.job_ids[0] not in cluster.queue():
        cluster.call(*own)
    colleague("cancel", "--force", run.name)
    assert run.job_ids[0] in cluster.queue()
