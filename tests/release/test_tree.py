"""A run's programs get a working tree of their own, and the launch's git state."""

import os
import shutil
import subprocess

import pytest

from snaplaunch.release import workdir
from snaplaunch.runs.folder import Run
from tests.harness import PLAIN, git
from tests.launcher.stored import queue
from tests.runs.test_old_formats import unpack

WRITER = """\
import pathlib, sys
import pkg
here = pathlib.Path(__file__).resolve().parent
for folder in (pathlib.Path("checkpoints"), here, pathlib.Path(pkg.__file__).resolve().parent):
    with (folder / "mine").open("a") as file:
        file.write(sys.argv[1])
"""
ASKER = """\
import os, subprocess, git
def ask(*words):
    return subprocess.run(["git", *words], capture_output=True, text=True).stdout.strip()
def read(folder):
    return open(f"{folder}/value.txt").read() if folder else "nothing"
print("pwd", read(os.environ["PWD"]), "submit", read(os.environ["SLURM_SUBMIT_DIR"]))
print("top", read(ask("rev-parse", "--show-toplevel")))
print("describe", ask("describe", "--tags", "--dirty") or ask("describe", "--tags"))
print("branch", ask("rev-parse", "--abbrev-ref", "HEAD"), ask("log", "-1", "--format=%H"))
print("library", git.Repo(search_parent_directories=True).head.commit)
"""


def test_trials_share_no_file_that_they_write(project):
    project.write("checkpoints/.gitkeep")
    project.write("pkg/__init__.py")
    project.write("scripts/train.py", WRITER)
    project.write("setup.sh", "echo set-up >>checkpoints/notes")
    project.commit()
    setup = "env.before_train_commands='source setup.sh'"
    lines = ("script=scripts/train.py", "script_args=a,b", setup)
    project.launch("-m", *lines, env={"PATH": project.path_with_python})
    sweep = project.run("sweep")
    for trial, word in zip(sweep.trials, "ab", strict=True):
        assert [path.read_text() for path in trial.path.glob("*/mine")] == [word] * 3
        assert (trial.path / "checkpoints/notes").read_text() == "set-up\n"
    assert not list(sweep.path.glob("*/mine"))


def test_a_trial_that_changes_a_released_file_reaches_no_other_and_verify_names_it(project):
    project.write("job.py", "import sys\nif sys.argv[1] == 'a': open('toy.py', 'w').close()")
    project.commit()
    project.launch("-m", "script=job.py", "script_args=a,b", "sweep.max_parallel=1", code=None)
    first, second = project.run("sweep").trials
    assert second.status["state"] == "finished"
    if os.getuid() == 0:  # anyone else is stopped by the file's mode
        found = project.call("verify", project.run("sweep").name, code=1).out
        assert f"trials/{first.name}/toy.py (changed)" in found


def test_a_tree_is_built_at_the_first_start_from_links_to_what_cannot_be_written(
    project, plan, monkeypatch
):
    sweep = queue(project, plan("-m", PLAIN, "script_args=a,b"))
    trial = sweep.trials[0]
    assert not (trial.path / "toy.py").exists()
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # as for an ordinary user
    workdir.prepare(Run(trial.path))
    assert (trial.path / "toy.py").samefile(sweep.path / "toy.py")
    assert not (trial.path / "configs").samefile(sweep.path / "configs")


def test_a_trial_that_joins_an_old_sweep_has_its_own_tree_too(project):
    unpack(project, "format_1_sweep")
    sweep = project.run("sweep")
    project.launch(f"resume={sweep.name}", "-m", "script_args=choice(e)")
    assert (sweep.trials[-1].path / "short.py").resolve().parent == sweep.trials[-1].path


def test_a_sweep_keeps_one_copy_of_init_from_which_later_trials_get_too(project, tmp_path):
    (tmp_path / "start.bin").write_text("weights")
    (tmp_path / "start.bin").chmod(0o600)
    project.launch("-m", PLAIN, "script_args=a,b", f"init_from={tmp_path}/start.bin")
    sweep = project.run("sweep")
    (tmp_path / "start.bin").unlink()
    project.launch(f"resume={sweep.name}", "-m", "script_args=choice(c)")
    given = [trial.seen[0]["env"]["SNAPLAUNCH_INIT_FROM"] for trial in sweep.trials]
    (copy,) = set(map(os.path.realpath, given))
    assert (len(given), os.stat(copy).st_mode & 0o777) == (3, 0o400)


@pytest.mark.parametrize(
    ("lines", "top"),
    [
        ((), "old"),
        (("-m", "script_args=choice(a)"), "old"),
        (("env.objects_to_copy=[ask.py,value.txt]",), "nothing"),
    ],
    ids=["run", "trial", "part of a checkout"],
)
def test_git_and_the_variables_tell_of_the_launch_and_not_of_today(project, lines, top):
    project.write("value.txt", "old")
    project.write("ask.py", ASKER)
    project.commit()
    git(project.path, "switch", "-qc", "work")
    git(project.path, "tag", "v1")
    commit = git(project.path, "rev-parse", "HEAD")
    leads = dict.fromkeys(["PWD", "SLURM_SUBMIT_DIR"], str(project.path))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as gate:
        lines = ("script=ask.py", "exp_suffix=asks", f"wait_for={gate.pid}", *lines)
        launch = project.start(*lines, env=leads)
        run = project.run("asks")
        project.write("value.txt", "new")
        project.commit()
        git(project.path, "tag", "-f", "v1")
    project.finish(launch)
    run = (run.trials or [run])[0]
    assert run.log.splitlines()[1:6] == [
        "pwd old submit old",
        f"top {top}",
        "describe v1",
        f"branch work {commit}",
        f"library {commit}",
    ]
    assert not (run.path / ".git").exists()


def test_with_no_commit_git_finds_nothing(project):
    shutil.rmtree(project.path / ".git")
    git(project.path, "init")
    project.write("ask.py", "import os\nassert os.system('git rev-parse --show-toplevel')")
    project.launch("script=ask.py")
    assert "not a git repository" in project.run().log
