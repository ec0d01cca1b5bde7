"""A week with one run: fork, rehearse, gc, delete, and a profile that need not be typed."""

import json

import pytest

from tests.harness import PLAIN
from tests.job.test_scripts import script

EPOCHS = """
import argparse, os, time
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int)
parser.add_argument("--resume", default="_0")
parser.add_argument("--pause", type=float, default=0)
given = parser.parse_known_args()[0]
for epoch in range(int(given.resume.rpartition("_")[2]) + 1, given.epochs + 1):
    print("trained epoch", epoch)
    os.makedirs(f"out/at_{epoch}")
    with open(f"out/at_{epoch}/state", "w") as file:
        file.write("x")
    time.sleep(given.pause)
"""
OWN = "script_checkpoint=out/at_*", "script_resume_args=--resume {checkpoint}"


def epochs_in(result):
    return [int(line.split()[-1]) for line in result.out.splitlines() if line[:7] == "trained"]


def test_each_refusal_leads_to_a_fork_that_goes_on(project):
    line = script(project, EPOCHS)
    project.launch(line, *OWN, "--", "--epochs", "2", "--lr", "1")
    name = project.run().name
    assert "snaplaunch fork" in project.refused(line, f"init_from={name}", "exp_suffix=b")
    longer = project.follow(project.refused(f"resume={name}", "--", "--epochs", "4"))
    assert epochs_in(longer) == [3, 4]
    fork = project.run("default_fork")
    assert fork.config["script_args"] == ["--epochs", "4", "--lr", "1"]
    assert epochs_in(project.call("fork", fork.name, "args.epochs=5")) == [5]
    assert project.run("default_fork2").status["state"] == "finished"


def test_a_failure_leads_to_a_fork_on_the_fixed_code_from_any_folder(project):
    project.launch(
        script(project, f"{EPOCHS}    assert epoch < 2"), *OWN, "--", "--epochs", "3", code=1
    )
    advice = project.call("status", project.run().name).out
    script(project, EPOCHS)
    assert epochs_in(project.follow(advice, cwd=project.path / "configs")) == [3]


def test_a_fork_never_starts_over_in_silence(project):
    project.launch(script(project, EPOCHS), "--", "--epochs", "1")
    name = project.run().name
    refusal = project.call("fork", name, code=2).err
    assert epochs_in(project.call("fork", name, *OWN, "--", "--epochs", "2")) == [2]
    assert epochs_in(project.follow(refusal)) == [1]


def test_each_trial_of_a_sweep_is_forked_from_its_own_checkpoint(project):
    project.launch(script(project, EPOCHS), *OWN, "-m", "--", "--epochs", "1,2", "--lr", "5")
    project.call("fork", project.run("sweep").name, "--", "--epochs", "3")
    logs = [trial.log for trial in project.run("sweep_fork").trials]
    assert sorted(log.count("trained epoch") for log in logs) == [1, 2]


@pytest.mark.slow
def test_the_built_in_loop_is_forked_with_its_own_settings_and_exported(project):
    project.launch("training.max_steps=5")
    project.write(
        "configs/config.yaml",
        (project.path / "configs/config.yaml").read_text().replace("1e-2", "9"),
    )
    project.commit()
    said = project.call("fork", project.run().name, "training.max_steps=8", "training.batch_size=8")
    fork = project.run("default_fork")
    assert "keeps the run's training.lr" in said.err
    assert (fork.attempts[0]["start_step"], fork.status["step"], fork.config["training"]["lr"]) == (
        5,
        8,
        0.01,
    )
    project.call("export", fork.name, "-o", "weights.safetensors")
    from safetensors.torch import load, load_file

    exported, final = load_file(project.path / "weights.safetensors"), load(fork.weights)
    assert exported.keys() == final.keys()
    assert all(exported[name].equal(final[name]) for name in final)
    assert "exists" in project.call("export", fork.name, "-o", "weights.safetensors", code=2).err


@pytest.mark.parametrize(
    ("keys", "code", "message"),
    [
        (OWN, 0, "It goes on from its checkpoint"),
        (["script_checkpoint=out/at_*/state", "script_resume_args=--other"], 1, "FileExistsError"),
        (["script_checkpoint=out/*.pt"], 1, "matches nothing"),
        ([*OWN, "script_metrics=loss (?P<loss>.*)"], 1, "No line of the script's output"),
    ],
)
def test_a_rehearsal_tests_a_scripts_own_checkpoints(project, keys, code, message):
    words = "--", "--epochs", "9", "--pause", "0.5"
    assert (
        message in project.call("rehearse", script(project, EPOCHS), *keys, *words, code=code).out
    )


def test_a_rehearsal_sees_a_script_start_over(project):
    line = script(project, EPOCHS.replace('{epoch}")', '{epoch}", exist_ok=True)'))
    words = "--", "--epochs", "9", "--pause", "0.5"
    assert "It starts over" in project.call("rehearse", line, OWN[0], *words, code=1).out


def test_gc_offers_a_scripts_older_checkpoints_but_not_its_best(project):
    line = script(project, f"{EPOCHS}os.symlink('at_2', 'out/top')")
    project.launch(line, *OWN, "--", "--epochs", "4", "--pause", "0.02")
    project.call("gc", "--yes")
    assert sorted(path.name for path in project.run().path.glob("out/at_*")) == ["at_2", "at_4"]


def test_delete_moves_chosen_trials_to_the_trash_and_gc_spares_their_sweep(project):
    project.set("fail_b")
    project.launch(PLAIN, "-m", "--", "a,b", code=1)
    sweep = project.run("sweep")
    assert "add --yes" in project.call("delete", sweep.name, "--state", "failed", code=2).err
    project.call("delete", sweep.name, "--state", "failed", "--yes")
    (trashed,) = project.path.glob("experiments/.trash/*/trials/*")
    assert [status["state"] for status in project.statuses(trashed, sweep.name)] == [
        "failed",
        "finished",
    ]
    project.call("gc", "--yes")
    assert not list(project.path.glob("experiments/.trash/*"))
    project.call("verify", sweep.name)
    project.call("delete", sweep.name, "--yes")
    assert project.statuses() == []


def test_a_follow_up_gets_its_parents_folder_and_keeps_it_from_being_deleted(project):
    project.launch(PLAIN, "exp_suffix=parent")
    parent = project.run("parent")
    assert "after_run" in project.refused(PLAIN, "--", "{after_dir}")
    project.set("hold")
    launch = project.start(PLAIN, f"after_run={parent.name}", "--", "--in={after_dir}/output")
    run = project.run()
    run.wait_started()
    assert run.seen[0]["argv"] == [f"--in={parent.output}"]
    assert "is needed by" in project.call("delete", parent.name, "--yes", code=2).err
    assert "is running" in project.call("delete", run.name, "--yes", code=2).err
    project.unset("hold")
    project.finish(launch)
    project.call("delete", parent.name, run.name, "--yes")
    assert project.statuses() == []


def test_a_variable_names_the_profile_and_an_empty_folder_names_those_with_runs(project, tmp_path):
    project.write("configs/env/far.yaml", f"# @package _global_\nexperiments_dir: {tmp_path}/far")
    project.commit()
    far = {"SNAPLAUNCH_ENV": "far"}
    project.launch(PLAIN, env=far)
    assert "under env=far" in project.call("status").out
    (status,) = json.loads(project.call("status", "--json", env=far).out)
    assert status["path"].startswith(f"{tmp_path}/far/")
    assert "Already finished" in project.launch(f"resume={status['name']}", env=far).out
    project.launch(PLAIN, "env=local", env=far)
    assert len(project.statuses()) == 1
    assert "SNAPLAUNCH_ENV is near" in project.refused(PLAIN, env={"SNAPLAUNCH_ENV": "near"})


def test_a_fork_can_be_a_sweep(project):
    project.launch(script(project, EPOCHS), *OWN, "--", "--epochs", "1")
    project.call("fork", project.run().name, "-m", "--", "--epochs", "2,3")
    assert [trial.log.count("trained epoch") for trial in project.run("default_fork").trials] == [
        1,
        2,
    ]


@pytest.mark.slow
def test_a_sharded_run_is_exported_while_it_runs(project, unbroken):
    from safetensors.torch import load, load_file

    shape = "procs_per_node=2", "training.strategy=fsdp", "training.decay_steps=20"
    project.pause_in(7)
    launch = project.start(*shape)
    project.wait_paused()
    project.run().wait_for(lambda: project.run().checkpoints == [5], "it has saved")
    project.call("export", project.run().name, "-o", "model")
    project.go_on()
    project.finish(launch)
    exported = load_file(project.path / "model/model.safetensors")
    wanted = load(unbroken(*shape, "training.max_steps=5").weights)
    assert exported.keys() == wanted.keys()
    assert all(exported[name].equal(wanted[name]) for name in wanted)
