"""Records are durable before anything relies on them, and a damaged run can be recovered."""

import os
import re
import shutil
import subprocess
import time

import numpy as np
import pytest
import safetensors.numpy

from snaplaunch.common.processes import this_process
from snaplaunch.runs.folder import Run
from snaplaunch.runs.lock import seize
from tests.backends.test_chain import drain
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE, store


@pytest.fixture
def stopped(project, plan):
    return store(project, plan(PLAIN, NO_CLONE, "script_args=x"))


@pytest.mark.parametrize("lines", [(), ("-m", "script_args=a,b")], ids=["chain", "array"])
def test_every_file_and_folder_is_synced_before_a_job_is_released(project, cluster, need, lines):
    need(not shutil.which("strace") and "this test needs strace")
    trace = project.control / "trace"
    calls = "trace=fsync,execve,rename,renameat,renameat2"
    project.program[:0] = ["strace", "-f", "-y", "-s", "999", "-o", trace, "-e", calls]
    project.launch(PLAIN, "exp_suffix=x", "slurm=true", "sbatch_args.begin=now+1hour", *lines)
    synced = set()
    for line in trace.read_text().partition('"scontrol", "release"')[0].splitlines():
        if match := re.search(r"fsync\(\d+<(.*?)>", line):
            synced.add(match[1])
        elif match := re.search(r'rename\w*\(.*?"(.*?)".*"(.*?)"', line):
            old, new = match.groups()
            synced -= {new, os.path.dirname(new)}
            synced = {re.sub(f"^{re.escape(old)}(?=/|$)", new, path) for path in synced}
    top = project.path / "experiments"
    needed = {str(path) for path in (top, *top.rglob("*")) if not path.is_symlink()}
    assert needed - synced == set()
    project.call("cancel", project.run("x").name)
    drain(cluster)


@pytest.mark.parametrize("name", ["training_cmd.sh", ".snaplaunch/job.json"])
@pytest.mark.parametrize("size", [0, 300])
def test_verify_finds_a_lost_file_that_a_resume_writes_anew(project, stopped, name, size):
    os.truncate(stopped.path / name, size)
    found = project.call("verify", stopped.name, code=1).out
    assert f"{name} is damaged" in found
    project.follow(found)
    assert (stopped.status["state"], stopped.seen[-1]["argv"]) == ("finished", ["x"])
    project.call("verify", stopped.name)


@pytest.mark.parametrize(
    "name",
    ["identity.json", "history.json", "launch.json", "release.json", "../experiment_config.yaml"],
)
def test_a_record_that_is_lost_for_good_has_a_way_on_that_keeps_the_output(
    project, plan, stopped, name
):
    os.truncate(stopped.path / ".snaplaunch" / name, 1000 if "yaml" in name else 0)
    assert (
        f"{os.path.basename(name)} is damaged" in project.call("verify", stopped.name, code=1).out
    )
    refusal = project.refused(PLAIN, "script_args=x", "resume=latest")
    assert ("overwrite=true" in refusal, "resume=latest" in refusal) == (True, False)
    (stopped.output / "seen.jsonl").touch()
    store(project, plan(PLAIN, "script_args=x", "overwrite=true"))
    assert len(list(project.path.glob("experiments/.trash/*/output/seen.jsonl"))) == 1


def test_latest_does_not_pass_over_a_damaged_run_of_another_commit(project, stopped):
    os.truncate(stopped.path / ".snaplaunch/identity.json", 0)
    project.commit()
    assert "identity.json is damaged" in project.refused(PLAIN, "resume=latest")


@pytest.mark.slow
def test_the_way_on_keeps_a_checkpoint(project, unbroken):
    project.fault("model", "os.kill(os.getpid(), signal.SIGTERM)", step=7, once=True)
    project.launch(code=143)
    run = project.run()
    os.truncate(run.path / ".snaplaunch/history.json", 0)
    (init_from,) = re.findall(r"init_from=\S+", project.call("status", run.name).out)
    project.launch("overwrite=true", init_from)
    assert (run.metrics[0]["step"], run.weights) == (8, unbroken().weights)


def test_a_damaged_trial_is_replaced_as_advised(project):
    lines = ("-m", PLAIN, "script_args=a,b")
    project.launch(*lines)
    trial = project.run("sweep").trials[0]
    os.truncate(trial.path / ".snaplaunch/launch.json", 0)
    assert "Move this trial out of its sweep" in project.launch(*lines, "resume=latest").err
    trial.path.rename(project.control / "damaged")
    project.launch(*lines, "resume=latest")
    assert [len(trial.seen) for trial in project.run("sweep").trials] == [1, 1]


def test_a_lock_that_a_power_cut_emptied_holds_nothing(project, stopped):
    lock = seize(Run(stopped.path).locks, this_process())
    os.truncate(lock.token.with_name("owner.json"), 0)
    project.launch("resume=latest")


def test_leftovers_go_when_their_maker_has_ended_or_they_are_old(project, stopped):
    make = (
        "import pathlib, sys; from snaplaunch.common.records import hidden_twin\n"
        "for folder in sys.argv[1:]: hidden_twin(pathlib.Path(folder, 'x')).mkdir()\n"
        "print(flush=True); input()"
    )
    places = [stopped.path.parent, stopped.path / ".snaplaunch"]
    foreign = [stopped.path.parent / f".partial-1.2.3.{pid}-0123abcd" for pid in (4, 5)]
    for folder, age in zip(foreign, (2 * 24 * 3600, 0), strict=True):
        folder.mkdir()
        os.utime(folder, (time.time() - age,) * 2)
    command = [project.program[0], "-c", make, *places]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as maker:
        maker.stdout.readline()
        project.launch(PLAIN, "exp_suffix=other")
        assert len(list(project.path.rglob(".partial-*"))) == 3
        maker.communicate(b"\n")
    project.launch("resume=latest")
    assert list(project.path.rglob(".partial-*")) == foreign[1:]


@pytest.mark.parametrize("size", [0, 20, 90])
def test_verify_finds_weights_that_were_cut_short(project, stopped, size):
    path = stopped.output / "final.safetensors"
    safetensors.numpy.save_file({"weight": np.ones(100)}, path)
    project.call("verify", stopped.name)
    os.truncate(path, size)
    assert "final.safetensors is damaged" in project.call("verify", stopped.name, code=1).out
