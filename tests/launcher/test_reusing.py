"""`exec` and `code_from`: a run's frozen code, after the checkout has changed or gone."""

import json
import shlex
import shutil
import signal

import pytest

from snaplaunch.config.overrides import Override
from snaplaunch.config.shown import NAMING
from snaplaunch.config.tree import differences
from snaplaunch.launcher.request import read_request
from snaplaunch.launcher.reuse.inheritance import Inheritance
from snaplaunch.release.repository import commit_of
from snaplaunch.runs.folder import Run
from tests.backends.test_chain import drain
from tests.harness import PLAIN, RunFolder
from tests.launcher.stored import NO_CLONE, store

SAMPLE = "import os, lib; print(lib.WORD, os.environ.get('COLOUR'), os.getcwd())"


def away(project):
    """Edit the checkout's code and configs. The runs are kept beside it."""
    project.write("lib.py", "WORD = 'new'")
    project.write("toy.py", "raise SystemExit('this is the checkout')")
    project.write("configs/model/net.yaml", "broken: [")
    project.commit()


def found(project, pattern, home="experiments"):
    (path,) = (project.path / home).resolve().glob(pattern)
    return RunFolder(project, path)


def arguments(run):
    return run.record("job.json")["arguments"][1:]


@pytest.fixture
def library(project):
    project.write("lib.py", "WORD = 'old'")
    project.write("sample.py", SAMPLE)
    project.commit()


@pytest.mark.slow
@pytest.mark.unforked
def test_both_use_the_old_code_once_the_checkout_is_edited_and_deleted(
    project, cluster, library, tmp_path
):
    home = tmp_path / "runs"
    lines = ["slurm=true", "training.seed=${oc.env:SEED}", "env.variables.OMP_NUM_THREADS=1"]
    project.launch(*lines, f"experiments_dir={home}", env={"SEED": "7"})
    away(project)
    drain(cluster)
    run = found(project, "*_default-*", home)
    assert project.call("exec", run.path, "--", "python", "sample.py").out.startswith("old ")
    project.launch(f"code_from={run.path}", "exp_suffix=edited", env={"SEED": "8"})
    shutil.rmtree(project.path)
    project.path.mkdir()
    assert project.call("exec", run.path, "--", "python", "sample.py").out.startswith("old ")
    project.launch(f"code_from={run.path}")
    original = run.weights
    shutil.rmtree(run.path)  # the new ones stand alone
    drain(cluster)
    for again in (found(project, name, home) for name in ("*_edited-*", "*_default_rerun-*")):
        assert again.weights == original
        assert again.status["code_from"] == str(run.path)
        project.call("verify", again.path)


def test_exec_has_the_runs_surroundings_and_the_commands_status(project, library):
    project.set("hold")
    setup = "env.before_train_commands='export FROM_SETUP=yes; echo noise'"
    live = project.start(
        PLAIN, "env.variables.COLOUR=red", setup, env={"PATH": project.path_with_python}
    )
    run = project.run()
    run.wait_started()
    away(project)
    project.write("later.py", SAMPLE)
    project.env["PATH"] = project.path_with_python

    def call(*words, code=0):
        return project.call("exec", run.name, "--", *words, code=code)

    assert call("python", "sample.py").out == f"old red {run.path}\n"
    assert call("python", project.path / "later.py").out == f"old red {run.path}\n"
    assert f"write {project.path}/later.py" in call("python", "later.py", code=2).err
    assert call("sh", "-c", "echo $FROM_SETUP $SNAPLAUNCH_OUTPUT_DIR").out == f"yes {run.output}\n"
    call("sh", "-c", "exit 7", code=7)
    call("sh", "-c", "kill -PIPE $$", code=-signal.SIGPIPE)
    assert "Cannot run nothing" in call("nothing", code=127).err
    assert "after --" in project.call("exec", run.name, code=2).err
    project.unset("hold")
    project.finish(live)
    assert len(run.attempts) == 1


@pytest.mark.slow
@pytest.mark.unforked
def test_a_session_under_exec_has_the_last_checkpoint_and_leaves_the_run_alone(project):
    project.launch()
    run = project.run()
    before = {k: v for k, v in project.listing().items() if k.is_relative_to(run.output)}
    code = "import snaplaunch\nwith snaplaunch.Session() as s: s.log({'x': 1}); print('at', s.step)"
    assert "at 20" in project.call("exec", run.name, "--", "python", "-c", code).out
    assert {k: v for k, v in project.listing().items() if k.is_relative_to(run.output)} == before
    assert len(list(run.path.glob(".snaplaunch/claims/*"))) == 1


def test_overrides_apply_and_what_was_computed_from_them_follows(project, plan, monkeypatch):
    words = "script_args='a ${training.seed} ${training.log_every} ${own}'"
    monkeypatch.setenv("MY_TOKEN", "hush-hush")
    run = store(project, plan(PLAIN, NO_CLONE, words, "+own=${oc.env:MY_TOKEN}"))
    monkeypatch.delenv("MY_TOKEN")
    store(project, plan(f"resume={run.name}", "training.log_every=5", "sbatch_args.mem=1G"))
    away(project)
    shown = project.launch(f"code_from={run.name}", "-m", "training.seed=1,2", "print_only=true")
    assert "hush-hush" not in shown.text
    sweep = store(project, plan(f"code_from={run.name}", "-m", "training.seed=1,2"))
    store(project, plan(f"resume={sweep.name}", "-m", "training.seed=3,4"))
    assert list(map(arguments, sweep.trials)) == [["a", n, "5", "hush-hush"] for n in "1234"]
    assert sweep.trials[0].config["sbatch_args"] == {"mem": "1G"}
    assert (
        "hush-hush"
        not in project.call("compare", run.name, sweep.name).out
        + project.call("diff", run.name, sweep.trials[0].path).out
    )


def test_each_trial_of_a_sweep_is_crossed_with_new_values(project, plan):
    words = "script_args='${lr} ${training.seed}'"
    old = store(project, plan(PLAIN, NO_CLONE, "-m", "+lr=1,2", words))
    away(project)
    command = [f"code_from={old.name}", "-m", "training.seed=5,6"]
    new = store(project, plan(*command))
    assert sorted(map(arguments, new.trials)) == [["1", "5"], ["1", "6"], ["2", "5"], ["2", "6"]]
    assert [planned.new for planned in plan(*command, "resume=latest").runs] == [None] * 4
    project.launch(f"code_from={old.trials[1].path}", "exp_suffix=one", "lr=9")
    assert project.run("one").seen[0]["argv"] == ["9", "0"]


def test_another_program_keeps_the_config_but_not_the_arguments(project, plan, library):
    project.write("start.txt", "weights")
    project.write("other.py", (project.path / "plain.py").read_text())
    project.commit()
    run = store(project, plan(PLAIN, NO_CLONE, "init_from=start.txt", "--", "--epochs", "3"))
    (project.path / "start.txt").unlink()
    project.write("later.py", SAMPLE)
    project.launch(f"code_from={run.name}")
    (seen,) = project.run("rerun").seen
    assert seen["argv"] == ["--epochs", "3"]
    assert seen["env"]["SNAPLAUNCH_INIT_FROM"].startswith(str(project.run("rerun").path))
    other = store(project, plan(f"code_from={run.name}", "script=other.py"))
    assert "_other-" in other.name
    assert (arguments(other), other.config["init_from"]) == ([], None)
    advised = project.refused(f"code_from={run.name}", "script=later.py")
    assert project.follow(advised).out.startswith("old ")


def test_what_cannot_be_the_same_is_refused(project, plan, library):
    run = store(project, plan(PLAIN, NO_CLONE))
    base = f"code_from={run.name}"
    assert "another exp_suffix" in project.refused(base, "exp_suffix=default", "overwrite=true")
    assert "cannot change" in project.refused(base, "env.objects_to_copy=[plain.py]")
    (run.path / "lib.py").unlink()
    (run.path / "lib.py").write_text("WORD = 'patched'")
    assert "lib.py" in project.refused(base)
    assert "lib.py" in project.call("exec", run.name, "--", "true", code=2).err
    store(project, plan(base, "allow_changed_release=true"))
    assert project.call(
        "exec", project.run("rerun").name, "--", "python", "sample.py"
    ).out.startswith("patched")


@pytest.mark.slow
def test_the_whole_history_leads_through_init_from(project):
    project.launch("training.max_steps=10", "exp_suffix=first")
    first = project.run("first")
    project.launch(f"init_from={first.name}", "training.max_steps=15", "exp_suffix=second")
    project.launch(f"init_from={project.run('second').name}", "training.lr=3")
    losses = [
        row["train/loss"]
        for name in ("first", "second", "default")
        for row in project.run(name).metrics
    ]
    shutil.rmtree(first.path)

    def best(*flags):
        words = [project.run().name, "--metric=train/loss", "--json", *flags]
        return json.loads(project.call("compare", *words).out)[0]["best"]

    assert (len(losses), best(), best("--whole-history")) == (20, min(losses[15:]), min(losses))
    project.call("report", project.run().name, "--whole-history")
    assert f'"x": {list(range(1, 21))}' in (project.path / "experiments/report.html").read_text()


def test_a_scripts_arguments_add_up_and_its_own_checkpoints_stay_behind(project, plan):
    own = ("script_checkpoint=ckpt", "script_resume_args=on")
    run = store(project, plan(PLAIN, NO_CLONE, *own, "--", "-a"))
    (run.path / "ckpt").write_text("x")
    base = f"code_from={run.name}"
    project.launch(base, "--", "--seed=2")
    assert project.run("rerun").seen[0]["argv"] == ["-a", "--seed=2"]
    assert plan(base, "script_args=new").runs[0].spec.arguments == ["plain.py", "new"]
    (warning,) = plan(base, "training.seed=2").warnings
    assert "arguments stay the same" in warning
    assert plan(base, "training.seed=2", "--", "--seed=2").warnings == []


def test_a_hydra_application_hands_its_overrides_on(project, plan):
    app = "import hydra, json, os\n@hydra.main(version_base=None)\ndef main(c):\n"
    app += "    print(json.dumps(dict(c)), file=open('output/seen.jsonl', 'w'))\nmain()"
    for name in ("train.py", "test.py"):
        project.write(name, app)
    shutil.rmtree(project.path / "configs")
    project.commit()
    words = ("+width=1,2", "+seed=0", "+spare=0")
    old = store(project, plan("hydra_app=train.py", NO_CLONE, "-m", "--", *words))
    base = f"code_from={old.name}"
    project.launch(base, "hydra_app=test.py", "--", "seed=5", "~spare")
    seen = [trial.seen[0] for trial in project.run("test").trials]
    assert seen == [{"width": 1, "seed": 5}, {"width": 2, "seed": 5}]
    assert "would not reach the application" in project.refused(base, "-m", "training.seed=1,2")


def test_a_rerun_says_that_a_variable_has_changed_and_how_to_take_todays(
    project, plan, monkeypatch
):
    monkeypatch.setenv("ROOT", "old")
    run = store(project, plan(PLAIN, NO_CLONE, "env.variables.D=${oc.env:ROOT}"))
    again = f"code_from={run.name}"
    assert plan(again).warnings == []
    monkeypatch.setenv("ROOT", "new")
    kept = plan(again)
    assert kept.runs[0].spec.variables == {"D": "old"}
    (advised,) = shlex.split(kept.warnings[0].partition("For today's, add: ")[2])
    today = plan(again, advised)
    assert (today.runs[0].spec.variables, today.warnings) == ({"D": "new"}, [])


def test_a_runs_settings_can_be_composed_on_todays_configs(project, plan):
    lines = ("training.seed=3", "+samples=${training.batch_size}", "--", "-a")
    run = store(project, plan(PLAIN, *lines))
    project.write("configs/model/net.yaml", "name: net\n_target_: toy.Net\nwidth: 1")
    commit, typed = project.commit(), [Override("training.batch_size", 4)]
    commit_of.cache_clear()
    composer = read_request([], False).composer
    inheritance = Inheritance.of(Run(run.path), composer, typed, [], project.path, pytest.fail)
    changes = differences(run.config, inheritance.compose(typed).config().tree)
    assert {key: new for key, (_, new) in changes.items() if key not in NAMING} == {
        "training.batch_size": 4,
        "samples": 4,
        "git_hash": commit,
        "training.monitor_mode": None,  # which planning decides
    }
