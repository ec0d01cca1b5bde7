import re
import subprocess
import sys

import pytest

from tests import faults, sshd
from tests.backends.test_chain import wrap
from tests.chaos import FAULTS, PASSING, campaign
from tests.cluster import AT_SITE, obstacle
from tests.harness import PLAIN, ROOT


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_run_survives_one_fault_of_each_kind(project, cluster):
    tally = campaign(project, cluster, seed=1, count=len(FAULTS))
    assert {fault for fault, _ in tally.faults} == set(FAULTS)
    assert tally.attempts > len(FAULTS) - len(PASSING)


@pytest.mark.slow
@pytest.mark.slurm
@pytest.mark.lengthy
def test_commands_survive_a_sample_of_their_interruptions(need):
    need(obstacle() or (not AT_SITE and sshd.obstacle()))
    command = [sys.executable, "-m", "tests.interruptions", "--sample=80", "--workers=3"]
    command += ["--only=^(?!fetch)"] if AT_SITE else []  # it has no sshd
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"Tried (\d+) interruptions, and 0 failed", done.stdout)[1]) > 60


def test_a_resume_that_cannot_release_its_lock_queues_no_job_to_wait_for_it(project, cluster):
    project.write("once.py", "import os\nassert os.environ['SNAPLAUNCH_ATTEMPT'] != '0'")
    project.commit()
    project.launch("script=once.py", "exp_suffix=x", code=1)
    run = project.run("x")
    resume = ("launch", f"resume={run.name}", "slurm=true")
    release = faults.alike(f"os.rename /{run.name}/.snaplaunch/claims/1/released")
    point = faults.Point("change", release, 1)
    outcome = faults.call(project, *resume, watch=True, target=point, fault="EIO")
    assert (outcome.code, outcome.points, cluster.queue()) == (2, [point], {}), outcome
    assert "Input/output error" in outcome.err
    project.call(*resume)
    run.wait_for(lambda: not cluster.queue(), "no job is left")
    assert run.status["state"] == "finished"


def test_an_outage_just_before_srun_starts_no_rank_until_the_controller_is_back(project, new_site):
    cluster = new_site(MessageTimeout=3)
    wait = "touch $TOY_CONTROL/gate; while [ ! -e $TOY_CONTROL/go ]; do sleep 0.1; done"
    project.env |= wrap(project, "srun", wait)
    project.launch(PLAIN, "slurm=true", "recovery.restart_scripts=true")
    run = project.run()
    run.wait_for((project.control / "gate").exists, "it calls srun")
    with cluster.controller_down():
        project.set("go")
        run.wait_for(lambda: "waiting for Slurm's controller" in run.log, "it has noticed")
        assert run.seen == []
    run.wait_for(lambda: not cluster.queue(), "no job is left")
    assert (run.status["state"], len(run.seen)) == ("finished", 1)
