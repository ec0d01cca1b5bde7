"""`env.freeze_packages`, with real installers."""

import os
import pty
import shutil
import subprocess
import sys

import pytest

from snaplaunch.common.errors import Refusal
from snaplaunch.environments import clones
from snaplaunch.runs.spec import Clone
from tests.backends.test_chain import drain
from tests.release.environments import USES_IT, Environment, versions_seen

FREEZE = "env.freeze_packages=true"


@pytest.fixture
def venv(project, tmp_path):
    project.write("uses.py", USES_IT)
    project.commit()
    (tmp_path / "envs").mkdir()
    return Environment(tmp_path / "envs" / "ml")


@pytest.fixture
def keys(venv):
    return ["script=uses.py", f"env.python_bin={venv.python}"]


def stored(venv):
    return sorted(venv.path.parent.glob(f"{clones.STORE}/[!.]*"))


LIVE = ("env.freeze_packages=false", "training.on_mismatch=continue")


def failed_once(project, *keys):
    project.set("fail_x")
    project.launch(*keys, "script_args=x", code=1)
    project.unset("fail_x")
    return project.run()


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_held_chain_trains_on_the_old_version(project, cluster, venv, keys, installer):
    held = [*keys, "slurm=true", "job_sequence_length=2", "sbatch_args.begin=now+1hour"]
    project.launch(*held, FREEZE, "env.variables.TOOL=probe-tool")
    project.launch(*held, "exp_suffix=live", *LIVE)
    venv.install(2, installer)
    frozen, live = project.run(), project.run("live")
    for job in (*frozen.job_ids, *live.job_ids):
        cluster.call("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
    drain(cluster)
    assert (versions_seen(frozen), versions_seen(live)) == (["1 1"], ["2"])
    assert frozen.status["changed_packages"] == []
    assert live.status["changed_packages"] == ["probe-lib 1.0 -> 2.0"]
    for command in (["status"], ["status", live.name], ["compare"]):
        shown = project.call(*command).out
        assert shown.count("finished (inexact, packages changed)") == 1
        assert FREEZE in shown
    assert "frozen packages are intact" in project.call("verify", frozen.name).out


def test_runs_share_one_clone_for_each_state_and_it_is_made_of_links(project, venv, keys):
    assert "linked into" in project.launch(*keys, FREEZE, "print_only=true").out
    assert stored(venv) == []
    mode = venv.module.stat().st_mode
    racing = [project.start(*keys, FREEZE, f"exp_suffix=r{n}") for n in range(3)]
    for launch in racing:
        project.finish(launch)
    (clone,) = stored(venv)
    assert (clone / venv.module.relative_to(venv.path)).samefile(venv.module)
    assert venv.module.stat().st_mode == mode
    subprocess.run([venv.python, "-c", "import probe_lib"], check=True)  # which leaves a cache
    assert "frozen already" in project.launch(*keys, FREEZE).out
    assert project.run().seen[0]["python"] == str(clone / "bin/python")
    venv.install(2)
    project.launch(*keys, FREEZE, "exp_suffix=new")
    assert (len(stored(venv)), versions_seen(project.run("new"))) == (2, ["2"])


@pytest.mark.parametrize("in_place", [True, False])
def test_an_edit_by_hand_is_for_later_launches_alone(project, venv, keys, in_place):
    run = failed_once(project, *keys, FREEZE)
    if not in_place:
        venv.module.unlink()
    venv.module.write_text("VERSION = 'edited'\n")
    project.launch(*keys, FREEZE, "exp_suffix=later")
    assert versions_seen(project.run("later")) == ["edited"]
    project.call("verify", project.run("later").name)
    if in_place:  # it has reached the clone
        assert "probe_lib.py (changed)" in project.call("verify", run.name, code=1).out
        assert "allow_changed_release=true" in project.refused(f"resume={run.name}")
    project.launch(f"resume={run.name}", f"allow_changed_release={in_place}")
    assert versions_seen(run) == ["1", "edited" if in_place else "1"]


def test_a_clone_that_is_gone_is_made_again_or_the_way_on_is_named(project, venv, keys):
    run = failed_once(project, *keys, FREEZE)
    shutil.rmtree(*stored(venv))
    assert "frozen packages are gone" in project.call("verify", run.name, code=1).out
    project.set("fail_x")
    assert "made again" in project.launch(f"resume={run.name}", code=1).out
    project.unset("fail_x")
    shutil.rmtree(*stored(venv))
    venv.install(2)
    assert "env.freeze_packages=false" in project.refused(f"resume={run.name}")
    project.launch(f"resume={run.name}", "env.freeze_packages=false")
    assert versions_seen(run) == ["1", "1", "2"]
    assert run.status["changed_packages"]


def test_a_queued_job_says_that_its_clone_is_gone(project, cluster, venv, keys):
    project.launch(*keys, FREEZE, "slurm=true", "sbatch_args.begin=now+1hour")
    run = project.run()
    shutil.rmtree(*stored(venv))
    cluster.call("scontrol", "update", f"JobId={run.job_ids[0]}", "StartTime=now")
    drain(cluster)
    shown = project.call("status", run.name).out
    assert "frozen packages are gone" in shown
    assert "env.freeze_packages=false" in shown


def test_an_environment_in_the_project_may_be_deleted(project):
    project.write("uses.py", USES_IT)
    project.write(".gitignore", "envs\n")
    project.commit()
    (project.path / "envs").mkdir()
    venv = Environment(project.path / "envs/ml")
    activate = f"env.before_train_commands='. {venv.path}/bin/activate'"
    assert "env.python_bin=" in project.refused("script=uses.py", activate, FREEZE)
    lines = [f"env.python_bin={venv.python}", "env.variables.TOOL=probe-tool"]
    run = failed_once(project, "script=uses.py", activate, FREEZE, *lines)
    assert run.seen[0]["env"]["VIRTUAL_ENV"].startswith(
        f"{project.path}/experiments/{clones.STORE}"
    )
    shutil.rmtree(project.path / "envs")
    project.launch(f"resume={run.name}", "env.before_train_commands=[]")
    assert versions_seen(run) == ["1 1", "1 1"]


def test_where_links_are_impossible_it_says_what_the_copy_costs(project, small_disk):
    project.write("uses.py", USES_IT)
    project.commit()
    (small_disk / "envs").mkdir()
    venv = Environment(small_disk / "envs/ml")
    (project.path / "ml").symlink_to(venv.path)
    (venv.path.parent / clones.STORE).symlink_to(project.control)  # on another file system
    keys = [
        "script=uses.py",
        f"env.python_bin={venv.python}",
        FREEZE,
        "ignore_uncommitted_changes=true",
    ]
    assert "copied into" in project.launch(*keys, "print_only=true").out
    project.set("fail_x")
    said = project.launch(*keys, "script_args=x", code=1).err
    assert "cannot be linked (Invalid cross-device link), so they are copied. That takes" in said
    venv.module.write_text("VERSION = 'edited'\n")
    project.unset("fail_x")
    project.launch("resume=latest", *keys)
    project.launch(*keys, "exp_suffix=later")
    assert versions_seen(project.run()) + versions_seen(project.run("later")) == [
        "1",
        "1",
        "edited",
    ]


def test_an_install_at_the_same_moment_leaves_no_clone(project, venv, keys, tmp_path):
    (aside := venv.module.with_name("~robe_lib")).mkdir()
    assert "Launch again when the install has ended" in project.refused(*keys, FREEZE)
    aside.rmdir()
    clone = clones.plan(str(venv.python), project.path, tmp_path)
    venv.install(2)
    with pytest.raises(Refusal, match="Something is changing the packages"):
        clones.provide(clone, print)
    assert os.listdir(venv.path.parent / clones.STORE) == [".gitignore"]


def test_only_an_environment_can_be_frozen(project):
    outside = os.path.realpath(sys.executable)
    said = project.refused("script=plain.py", f"env.python_bin={outside}", FREEZE)
    assert "needs a virtual or conda environment" in said


@pytest.mark.parametrize("name", ["short", "with space", "it's" + "x" * 130])
def test_a_tool_of_the_clone_starts_the_clones_python(tmp_path, name):
    (python := tmp_path / name / "bin/python").parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    clone, tool = Clone("/old/env", str(tmp_path / name), 0), tmp_path / "tool"
    tool.write_text(
        clones.moved_script("#!/old/env/bin/python\nimport sys; print(sys.executable)", clone)
    )
    tool.chmod(0o755)
    assert subprocess.check_output([tool], text=True).strip() == str(python)


def test_slow_work_shows_a_bar_on_a_terminal():
    code = "import time; from snaplaunch.common.terminal import with_progress as p\n"
    code += "for _ in p(range(4), 'Work'): time.sleep(0.3)"
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", code], stderr=theirs, check=True)
    assert b"Work [############            ] 2/4" in os.read(ours, 999)


def test_exec_keeps_the_clone_whole_and_does_without_one_if_told_to(project, venv, keys):
    project.launch(*keys, FREEZE)
    show = [project.run().name, "--", "probe-tool"]
    assert "would change" in project.call("exec", *show[:2], "pip", "install", "x", code=2).err
    shutil.rmtree(*stored(venv))
    assert project.call("exec", *show).out == "1\n"
    venv.install(2)
    assert project.call("exec", *show).out == "1\n"
    shutil.rmtree(*stored(venv))
    assert "add --as-is" in project.call("exec", *show, code=2).err
    assert project.call("exec", "--as-is", *show).out == "2\n"
