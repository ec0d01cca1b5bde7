"""Run folders that earlier releases wrote. See docs/development.md before touching a fixture."""

import json
import shutil
import subprocess
import tarfile

import pytest
import safetensors.torch
import torch

import snaplaunch
from tests.cluster import AT_SITE, wait_until
from tests.harness import FRAMEWORK_SCRIPTS, ROOT


def unpack(project, name):
    """Put a fixture among the project's runs, try every command that reads it, and list it."""
    experiments = project.path / "experiments"
    experiments.mkdir()
    archive = ROOT / "tests" / "fixtures" / f"{name}.tar.gz"
    subprocess.run(["tar", "-xzf", archive], cwd=experiments, check=True)
    return opened(project)


def unpack_release(project, *suffixes, version="0.2.0"):
    """The same for runs of the one archive of a release, in which they share their code."""
    with tarfile.open(ROOT / "tests" / "fixtures" / f"release_{version}.tar.xz") as archive:
        tops = tuple(f"points_net_{suffix}-" for suffix in suffixes)
        members = [member for member in archive if member.name.startswith(tops)]
        archive.extractall(project.path / "experiments", members, filter="tar")
    project.env |= {"PATH": project.path_with_python, "OMP_NUM_THREADS": "1"}
    return opened(project)


def opened(project):
    statuses = project.statuses()
    for command in ("status", "logs", "verify", "compare", "report"):
        project.call(command, statuses[0]["name"])
    return statuses


def starts(run):
    return (run.output / "starts.txt").read_text().split()


def assert_ends_as_unbroken(run, fixture, *noisy):
    """Another processor rounds differently, and Adam scales that up in the `noisy` tensors."""
    ours = safetensors.torch.load_file(run.output / "final.safetensors")
    unbroken = safetensors.torch.load_file(fixture.output / "unbroken.safetensors")
    for name in noisy:
        del ours[name], unbroken[name]
    torch.testing.assert_close(ours, unbroken)


def assert_resumes_at_step_7(project, status, suffix):
    assert (status["state"], status["step"], status["max_steps"]) == ("interrupted", 7, 12)
    assert "resuming from step 7" in project.launch(f"resume={status['name']}").out
    run = project.run(suffix)
    assert [row["step"] for row in run.metrics] == list(range(1, 13))
    # The bias before a batch norm has no gradient but rounding, and the running mean follows it.
    assert_ends_as_unbroken(run, run, "0.bias", "1.running_mean")
    return run


@pytest.mark.slow
def test_a_run_of_the_built_in_loop_resumes_and_serves_as_init_from(project):
    run = assert_resumes_at_step_7(project, *unpack(project, "format_1"), "fixture")
    longer = (f"resume={run.name}", "training.max_steps=20")
    assert "lacks training.strategy" in project.refused(*longer, "training.strategy=fsdp")
    project.launch(f"init_from={run.output}/checkpoints/step_7", "model.width=8", "exp_suffix=heir")
    assert project.run("heir").metrics[0]["step"] == 8


@pytest.mark.slow
def test_a_sharded_run_resumes_and_serves_as_init_from(project):
    run = assert_resumes_at_step_7(project, *unpack(project, "format_2"), "sharded")
    project.launch(f"init_from={run.output}/checkpoints/step_7", "model.width=8", "exp_suffix=heir")
    assert project.run("heir").metrics[0]["step"] == 8


@pytest.mark.slow
def test_a_sessions_run_resumes(project):
    assert_resumes_at_step_7(project, *unpack(project, "format_1_session"), "session")


def test_a_scripts_run_resumes(project):
    (status,) = unpack(project, "format_1_script")
    assert status["state"] == "interrupted"
    project.launch(f"resume={status['name']}", env={"PATH": project.path_with_python})
    run = project.run("script")
    assert (run.status["state"], starts(run)) == ("finished", ["c", "c"])


def test_a_run_under_submitit_resumes_on_slurm(project, cluster):
    (status,) = unpack(project, "format_1_submitit")
    # The fixture's job was root's, which a site hides from the ordinary user.
    assert (status["state"], status["job_ids"]) == ("unknown" if AT_SITE else "interrupted", ["2"])
    if AT_SITE:
        project.call("cancel", "--force", status["name"])
    project.env["PATH"] = project.path_with_python
    project.launch(f"resume={status['name']}")
    wait_until(lambda: not cluster.queue(), "the queue is empty")
    run = project.run("submitit")
    assert (run.status["state"], starts(run)) == ("finished", ["c", "c"])


@pytest.mark.parametrize("on_slurm", [False, pytest.param(True, marks=pytest.mark.slurm)])
def test_a_sweep_resumes_its_unfinished_trials_and_gains_one(project, request, on_slurm):
    cluster = on_slurm and request.getfixturevalue("cluster")
    states = [each["state"] for each in unpack(project, "format_1_sweep")]
    assert states == ["finished", "failed", "interrupted", "unknown"]  # it waited on another host
    sweep, project.env["PATH"] = project.run("sweep"), project.path_with_python
    project.call("cancel", "--force", sweep.trials[-1].path)
    project.launch(f"resume={sweep.name}", "-m", "script_args=a,b,c,d,e", f"slurm={on_slurm}")
    wait_until(lambda: not cluster or not cluster.queue(), "the queue is empty")
    assert [each["state"] for each in project.statuses()] == ["finished"] * 5
    assert ["".join(starts(each)) for each in sweep.trials] == ["a", "bb", "cc", "d", "e"]


# A unit that is active for a whole batch has the same trouble as above, in spite of the ReLU.
NOISY = ("first.bias", "middle.0.running_mean")
ADAPTED = {
    "lightning": "script=lit.py",
    "transformers": "script=hf.py",
    "hydra": "script=lit.py",  # the application calls its functions
}


@pytest.mark.slow
@pytest.mark.unforked
@pytest.mark.parametrize("suffix", ADAPTED)
def test_an_adapted_run_resumes_in_mid_epoch(project, suffix):
    (status,) = unpack_release(project, suffix)
    assert (status["state"], status["step"], status["max_steps"]) == ("interrupted", 4, 9)
    project.launch(f"resume={status['name']}")
    run = project.run(suffix)
    assert [each["start_step"] for each in run.attempts] == [0, 4]
    assert (run.status["state"], run.status["inexact"]) == ("finished", False)
    assert_ends_as_unbroken(run, run, *NOISY)
    if suffix == "hydra":
        (loaded,) = snaplaunch.load_runs(run.path)
        assert loaded.config["app"] == {"epochs": 3, "seed": 1}
        assert run.record("return_value.json") == 3


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "script"), ADAPTED.items())
def test_todays_adapter_goes_on_from_an_old_checkpoint(project, suffix, script):
    shutil.copytree(FRAMEWORK_SCRIPTS, project.path, dirs_exist_ok=True)
    project.commit()
    (status,) = unpack_release(project, suffix)
    project.launch(script, f"init_from={status['name']}", "exp_suffix=heir")
    heir = project.run("heir")
    assert [(each["start_step"], each["step"]) for each in heir.attempts] == [(4, 9)]
    assert_ends_as_unbroken(heir, project.run(suffix), *NOISY)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["lightning", "hydra"])
def test_an_adapted_run_serves_as_code_from(project, suffix):
    (status,) = unpack_release(project, suffix)
    project.launch(f"code_from={status['name']}", "exp_suffix=again")
    assert_ends_as_unbroken(project.run("again"), project.run(suffix), *NOISY)


@pytest.mark.slow
def test_a_pruned_sweep_is_ranked_and_its_pruned_trial_goes_on(project):
    statuses = unpack_release(project, "pruned")
    assert [each["state"] for each in statuses] == ["finished", "finished", "pruned"]
    assert (statuses[-1]["pruned"]["step"], statuses[-1]["pruned"]["metric"]) == (4, "val/loss")
    sweep, pruned = project.run("pruned"), statuses[-1]["name"]
    best, *_ = json.loads(project.call("compare", sweep.name, "--json").out)
    assert (best["settings"], best["mode"]) == ({"training.lr": 0.03}, "min")

    project.launch(f"init_from={pruned}", "model.width=8", "exp_suffix=heir")
    assert project.run("heir").metrics[0]["step"] == 10
    project.launch(f"resume={sweep.name}", "sweep.prune=null")
    assert [each["state"] for each in project.statuses(sweep.name)] == ["finished"] * 3
    for trial in sweep.trials:
        assert [row["step"] for row in trial.metrics] == list(range(1, 13))


@pytest.mark.slow
def test_an_old_sweep_prunes_a_trial_that_it_gains(project):
    unpack_release(project, "pruned")
    sweep = project.run("pruned")
    project.set("pace", 0.5)
    project.launch(f"resume={sweep.name}", "-m", "training.lr=0.000001,0.00001")
    states = [each["state"] for each in project.statuses(sweep.name)]
    assert states == ["finished", "finished", "pruned", "pruned"]


@pytest.mark.slow
def test_a_follow_up_resumes_beside_its_parent_and_both_serve_again(project):
    status, parent = unpack_release(project, "parent", "follower")
    note = "(CONTROL / 'after').write_text(os.environ['SNAPLAUNCH_AFTER_DIR'])"
    project.fault("model", note, once=True)
    run = assert_resumes_at_step_7(project, status, "follower")
    assert (project.control / "after").read_text() == parent["path"]
    rows = {each["name"]: each for each in json.loads(project.call("compare", "--json").out)}
    assert "points_net_follower:val/loss" in rows[parent["name"]]["follow_ups"]

    project.launch(f"init_from={run.output}/checkpoints/step_7", "model.width=8", "exp_suffix=heir")
    assert project.run("heir").metrics[0]["step"] == 8
    source = [f"{key}={parent['name']}" for key in ("code_from", "after_run", "init_from")]
    project.launch(*source, "init_weights_only=true", "exp_suffix=again")
    assert_ends_as_unbroken(project.run("again"), run, "0.bias", "1.running_mean")


OF_0_3 = {
    "lightning": (4, NOISY),
    "transformers": (4, NOISY),
    "loop": (6, ("0.bias", "1.running_mean")),
}


@pytest.mark.slow
@pytest.mark.unforked
@pytest.mark.parametrize("suffix", OF_0_3)
def test_a_run_of_0_3_resumes_without_its_clone_and_is_forked(project, suffix):
    (status,), (step, noisy) = unpack_release(project, suffix, version="0.3.0"), OF_0_3[suffix]
    run = project.run(suffix)
    for script in run.path.glob("*.py"):
        project.write(script.name, script.read_text())
    project.commit()
    project.call("fork", run.name, "exp_suffix=heir")
    # The installed packages move on from those that it was stored with.
    project.launch(f"resume={status['name']}", "training.on_mismatch=continue")
    assert run.status["resume_check"] in ("matched", "close"), run.log
    for ended in (run, project.run("heir")):
        assert (ended.status["state"], ended.attempts[-1]["start_step"]) == ("finished", step)
        assert_ends_as_unbroken(ended, run, *noisy)


@pytest.mark.parametrize("on_slurm", [False, pytest.param(True, marks=pytest.mark.slurm)])
def test_a_packed_search_of_0_3_draws_its_last_points(project, request, on_slurm):
    cluster = on_slurm and request.getfixturevalue("cluster")
    statuses = unpack_release(project, "search", version="0.3.0")
    assert [each["state"] for each in statuses][:2] == ["finished"] * 2
    sweep = project.run("search")
    project.call("cancel", "--force", sweep.name)
    project.launch(f"resume={sweep.name}", f"slurm={on_slurm}", "sweep.trials=7")
    wait_until(lambda: not cluster or not cluster.queue(), "the queue is empty")
    runs = snaplaunch.load_runs(sweep.path)
    assert [run.state for run in runs] == ["finished"] * 7
    for run in runs:
        assert run.summary()["loss"] == pytest.approx((run.settings["args.x"] - 0.3) ** 2)
