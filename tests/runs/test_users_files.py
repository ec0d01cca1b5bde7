"""A user's files are never deleted, cut or resumed from, whatever they are called."""

import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from snaplaunch.checkpoints import store
from snaplaunch.checkpoints.manifest import Manifest
from snaplaunch.runs.metrics.log import MetricLog
from snaplaunch.runs.output import Output
from tests import forks
from tests.harness import PLAIN, Project
from tests.job.test_scripts import script
from tests.launcher import stored

IN_OUTPUT = [
    *("metrics.jsonl", "final.safetensors", "best.safetensors", "final_at_8.safetensors"),
    *("checkpoints/step_1/state.pt", "checkpoints/step_1/manifest.json", "checkpoints/step_2/x"),
    *("checkpoints/step_6/state.pt", "checkpoints/step_6/rest.pt", "checkpoints/step_99/state.pt"),
    *("checkpoints/damaged-1-step_3/state.pt", "checkpoints/superseded-1-step_3/state.pt"),
    *("checkpoints/.partial-0/state.pt", ".partial-mine", "wandb/metrics.jsonl", "tensorboard/x"),
]
IN_RUN = [".git", "app_config.yaml", "local_1.log", "slurm_0.log", ".partial-mine", "trials.txt"]
IN_HOME = [
    *(".trash/mine/weights.pt", ".trash/notes.txt", ".trash/x-20260101-120000-abcd/state.pt"),
    *(".scratch/rehearsal-mine/x", ".scratch/.partial-mine", ".partial-mine/x", ".gitignore"),
    *(".snaplaunch-packages/mine/x", "report.html"),
]
NAMES = [*(f"run/output/{x}" for x in IN_OUTPUT), *(f"run/{x}" for x in IN_RUN), *IN_HOME]
CONTENTS = [b'{"step": 7, "mine": 1}\n', b"mine", b"PK\x03\x04 of mine"]
KEYS = ("training.checkpoint_every=2", "training.keep_checkpoints=2", "training.max_steps=8")


@pytest.mark.slow
@settings(
    max_examples=3, phases=[Phase.explicit, Phase.generate], suppress_health_check=HealthCheck
)
@example(dict.fromkeys(NAMES, CONTENTS[0]))
@given(st.dictionaries(st.sampled_from(NAMES), st.sampled_from(CONTENTS), min_size=8))
@pytest.mark.lengthy
def test_they_outlast_a_launch_a_resume_overwrite_and_gc(tmp_path, unbroken, files):
    project = Project(Path(tempfile.mkdtemp(dir=tmp_path)), server=forks.TORCH)
    project.write(".gitignore", "experiments\n")
    project.commit()
    home = project.path / "experiments"

    def places(run):
        named = {n: run / n[4:] if n.startswith("run/") else home / n for n in files}
        return {path: files[n] for n, path in named.items() if run != home or n in IN_HOME}

    def fill(run):
        for path, content in places(run).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            for each in (path, path.parent):
                os.utime(each, (0, 0))

    def check(run):
        assert {path: path.read_bytes() for path in places(run)} == places(run)

    fill(home)
    project.fault("model", "raise ValueError", step=5, once=True)
    project.launch(*KEYS, stored.NO_CLONE, code=1)
    check(home)
    run = project.run()
    fill(run.path)
    assert "resuming from step 4" in project.launch(*KEYS, "resume=latest").out
    ours, whole = Output(run.output), unbroken(*KEYS)
    assert ours.weights("final").read_bytes() == whole.weights
    assert list(ours.rows()) == whole.metrics
    project.launch(f"resume={run.name}", "training.max_steps=10")
    project.call("gc", "--yes")
    assert ours.checkpoint_steps() == [8, 10]
    check(run.path)
    project.launch(*KEYS, stored.NO_CLONE, "training.max_steps=1", "overwrite=true")
    (trashed,) = home.glob(f".trash/{run.name}-*")
    project.call("gc", "--yes")
    check(trashed)
    left = {path for path in trashed.rglob("*") if path.is_file()}
    assert left == {path for path in places(trashed) if path.is_relative_to(trashed)}


def writer_for(output, keep=1):
    output.path.mkdir(exist_ok=True)
    MetricLog(output, 0).close()
    writer = store.Writer(output, store.Retention(keep, None), lambda: None)
    return lambda step, x=0: writer.write(
        partial(store.in_one_file, {"x": x}), Manifest(step, 1, 1)
    )


def test_a_scripts_step_folders_stay_whether_they_come_before_ours_or_after(tmp_path):
    save, theirs = writer_for(output := Output(tmp_path)), []
    for step in range(1, 5):
        if step == 1:
            save(step)
        (folder := output.checkpoints / f"step_{step}").mkdir(exist_ok=True)
        theirs.append(folder / ("mine.pt" if step == 1 else "state.pt"))
        theirs[-1].write_text("mine")
        save(step)
    assert sorted(x for x in output.checkpoints.rglob("*") if x.is_file()) == theirs
    assert {x.read_text() for x in theirs} == {"mine"}
    assert (output.checkpoint_steps(), store.newest_intact(output, print)) == (
        [4],
        output.checkpoint(4),
    )


def test_a_step_that_is_saved_again_survives_a_kill_at_any_rename(tmp_path, monkeypatch):
    save, states, rename = writer_for(output := Output(tmp_path / "output")), [], Path.rename
    save(3, x=1)

    def copy_and_rename(path, target):
        states.append(shutil.copytree(output.path, tmp_path / str(len(states))))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copy_and_rename)
        save(3, x=2)
    found = [store.newest_intact(Output(each), pytest.fail) for each in (*states, output.path)]
    assert [torch.load(each / "state.pt")["x"] for each in found] == [1, 2, 2, 2]
    assert {each.parent.name for each in found} == {"checkpoints"}


@pytest.mark.parametrize("mode", ["w", "a"])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_scripts_own_metrics_file_and_the_runs_history_both_stay_whole(project, mode, is_first):
    text = f"""
import json, os, time, snaplaunch
def write():
    with open("output/metrics.jsonl", "{mode}") as file:
        print(json.dumps({{"epoch": 1}}), file=file)
{"write()" if is_first else ""}
snaplaunch.log({{"loss": 2}}, 1)
while not os.path.exists("output/metrics.jsonl"): time.sleep(0.01)
{"" if is_first else "write()"}
snaplaunch.log({{"loss": 1}}, 2)
"""
    project.launch(script(project, text))
    assert project.run().metrics == [{"epoch": 1}]
    (ranked,) = json.loads(project.call("compare", "--json").out)
    assert [row["loss"] for row in Output(project.run().output).rows()] == [2, ranked["last"]]


def test_the_copy_of_the_history_is_given_up_once_someone_else_writes_to_it(tmp_path):
    log = MetricLog(output := Output(tmp_path), 0)
    for step in (1, 2):
        log.add_apart(step, {"loss": step})
    with output.public_metrics.open("a") as file:
        file.write("mine\n")
    theirs = output.public_metrics.read_text()
    log.add_apart(2, {"more": 1})
    MetricLog(output, 1).add_apart(2, {"loss": 3})
    assert output.public_metrics.read_text() == theirs
    assert [row["loss"] for row in output.rows()] == [1, 3]


def test_a_report_replaces_only_a_report(project, plan):
    stored.store(project, plan(PLAIN))
    for _ in range(2):
        project.call("report")
    mine = project.write("experiments/report.html", "<html>mine</html>")
    assert "-o FILE" in project.call("report", code=2).err
    project.call("report", "-o", "other.html")
    assert mine.read_text() == "<html>mine</html>"


def test_a_follow_up_of_a_run_that_was_deleted_is_not_led_to_another(project, plan):
    project.launch(PLAIN)
    parent = project.run()
    project.set("fail_x")
    keys = (PLAIN, stored.NO_CLONE, "script_args=x", f"after_run={parent.name}", "exp_suffix=next")
    project.launch(*keys, code=1)
    shutil.rmtree(parent.path)
    stored.store(project, plan(PLAIN))
    project.launch(f"resume={project.run('next').name}", code=1)
    assert not os.path.exists(project.run("next").seen[-1]["env"]["SNAPLAUNCH_AFTER_DIR"])
