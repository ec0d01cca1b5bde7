"""A run is not its path: it may be moved, deleted or copied, and its name launched again."""

import shutil
import subprocess

import pytest

from snaplaunch.common.paths import with_paths_moved
from tests.backends.test_chain import CHAIN, drain
from tests.cluster import wait_until
from tests.harness import PLAIN, RunFolder
from tests.launcher.stored import NO_CLONE, store

WRITER = """\
import os, signal, sys, time
def save(*_):
    with open(os.environ["SNAPLAUNCH_OUTPUT_DIR"] + "/weights", "a") as file:
        print(sys.argv[1], file=file)
signal.signal(signal.SIGTERM, save)
for _ in range(10 if sys.argv[1] == "new" else 100_000):
    try:
        save()
    except OSError:
        pass
    time.sleep(0.02)
"""


def copy_of(run):
    copy = run.path.with_name("copy")
    subprocess.run(["cp", "-a", run.path, copy], check=True)
    return RunFolder(run.project, copy)


@pytest.mark.unforked  # the runner counts on the time that a launch takes
@pytest.mark.parametrize(
    "where", ["slurm=false", pytest.param("slurm=true", marks=pytest.mark.slurm)]
)
@pytest.mark.parametrize("is_deleted", [False, True], ids=["renamed", "deleted"])
def test_an_attempt_whose_folder_is_gone_ends_and_spares_the_next_run_of_that_name(
    project, request, where, is_deleted
):
    on_slurm = where == "slurm=true" and request.getfixturevalue("cluster")
    project.write("writer.py", WRITER)
    project.commit()
    links = f"job_sequence_length={2 if on_slurm else 1}"
    launch = project.start("script=writer.py", "script_args=old", where, links)
    run = project.run()
    run.wait_for((run.output / "weights").exists, "it writes")
    moved = RunFolder(project, run.path.rename(run.path.with_name("moved")))
    if is_deleted:
        shutil.rmtree(moved.path)
    project.launch("script=writer.py", "script_args=new")
    wait_until(lambda: not project.processes(), "the old attempt has ended", 10)
    assert (run.output / "weights").read_text().split() == ["new"] * 10
    assert [each["outcome"] for each in run.attempts] == ["finished"]
    if on_slurm:
        drain(on_slurm)
        assert not list(run.path.glob("slurm_*.log"))
    else:
        assert "moved or deleted" in project.finish(launch, 1)
    assert is_deleted or moved.status["state"] == "interrupted"


def test_a_launcher_that_waits_does_not_start_another_run_of_its_name(project):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as gate:
        launch = project.start(PLAIN, f"wait_for={gate.pid}")
        shutil.rmtree(project.run().path)
        project.set("fail_x")
        project.launch(PLAIN, "script_args=x", code=1)
    assert "moved, deleted" in project.finish(launch, 2)
    assert len(project.run().seen) == 1


def test_a_copy_of_a_live_run_has_none_of_its_jobs(project, cluster):
    project.set("hold")
    project.launch(*CHAIN)
    run = project.run()
    run.wait_started()
    copy = copy_of(run)
    assert f"a copy of {run.path}" in project.call("status", "copy").out
    project.call("cancel", "copy")
    assert (copy.status["state"], run.status["state"]) == ("interrupted", "running")
    project.launch("resume=copy")
    copy.wait_started(2)
    project.call("cancel", "--force", "copy")
    wait_until(lambda: cluster.queue().keys() == set(run.job_ids), "only the copy's jobs are gone")
    project.unset("hold")
    drain(cluster)
    assert [each["outcome"] for each in run.attempts] == ["finished"]


@pytest.mark.parametrize("after_a_move", [False, True])
def test_a_copy_does_not_write_the_originals_output(project, plan, tmp_path, after_a_move):
    project.set("fail_x")
    lines = (PLAIN, NO_CLONE, "script_args=x", f"env.symlink_output={tmp_path}/scratch")
    run = store(project, plan(*lines))
    if after_a_move:
        run = RunFolder(project, run.path.rename(run.path.with_name("moved")))
    copy = copy_of(run)
    project.launch(f"resume={run.name}", code=1)
    project.unset("fail_x")
    by_hand = subprocess.run([copy.path / "training_cmd.sh"], env=project.env, check=False)
    assert by_hand.returncode == 1
    advice = project.refused("resume=copy").partition("then resume: ")[2]
    subprocess.run(advice, shell=True, check=True)
    project.launch("resume=copy")
    assert (len(run.seen), len(copy.seen)) == (1, 2)


@pytest.mark.parametrize("by_hand", [False, True])
def test_paths_into_the_run_folder_follow_a_copy(project, plan, by_hand):
    inside = ["script_args=[x,'--out=${project_release_dir}/output']"]
    inside.append("env.variables.LOGS=${project_release_dir}")
    copy = copy_of(store(project, plan(PLAIN, NO_CLONE, *inside)))
    if by_hand:
        subprocess.run([copy.path / "training_cmd.sh"], env=project.env, check=True)
    else:
        project.launch("resume=copy")
        assert copy.config["project_release_dir"] == str(copy.path)
    seen = copy.seen[-1]
    assert (seen["argv"][1], seen["env"]["LOGS"]) == (f"--out={copy.output}", str(copy.path))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/fast/ds", "/node"),
        ("--data=/fast/ds/train", "--data=/node/train"),
        ("-d/fast/ds", "-d/node"),
        ("[/fast/ds,/fast/ds/b]", "[/node,/node/b]"),
        ("file:///fast/ds", "file:///node"),
        ("--a /fast/ds --b", "--a /node --b"),
        ("/fast/ds_results", None),
        ("/fast/ds.tar", None),
        ("/fast/ds copy", None),
        ("/mnt/fast/ds", None),
    ],
)
def test_a_path_is_matched_whole(text, expected):
    assert with_paths_moved(text, {"/fast/ds": "/node"}) == (expected or text)
