"""`snaplaunch gc`."""

import os
import shutil

import pytest

from snaplaunch.environments import clones
from snaplaunch.manage import garbage
from tests.harness import PLAIN, flip_a_bit
from tests.release.environments import Environment

KEEPING = ("training.keep_checkpoints=9", "training.checkpoint_every=2", "training.max_steps=10")


@pytest.mark.slow
def test_old_checkpoints_go_only_after_a_yes_and_if_nothing_needs_them(project):
    project.launch(*KEEPING, "training.milestone_every=4")
    run = project.run()
    project.launch(f"resume={run.name}", "training.max_steps=14", "training.milestone_every=null")
    before = project.listing()
    shown = project.call("gc").out
    assert ("old checkpoints" in shown, project.listing()) == (True, before)

    project.set("hold")
    for needs in (f"after_run={run.name}", f"script_args={run.output}/checkpoints/step_2"):
        reader = project.start(PLAIN, needs, f"exp_suffix={needs[:3]}")
        project.run(needs[:3]).wait_started()
        assert "old checkpoints" not in project.call("gc", "--yes").out
        assert run.checkpoints == [2, 4, 6, 8, 10, 12, 14]
        project.call("cancel", project.run(needs[:3]).name)
        project.finish(reader, None)

    flip_a_bit(last := run.output / "checkpoints/step_14/state.pt")
    assert "last checkpoint is damaged" in project.call("gc", "--yes", code=1).err
    flip_a_bit(last)
    assert "Freed" in project.call("gc", run.name, "--yes").out
    assert run.checkpoints == [4, 8, 10, 12, 14]  # milestones, its first end and its last
    weights = sorted(file.name for file in run.output.glob("*.safetensors"))
    assert weights == ["best.safetensors", "final.safetensors", "final_at_10.safetensors"]
    project.call("verify", run.name)


@pytest.mark.slow
def test_a_run_that_may_go_on_keeps_its_checkpoints(project):
    project.fault("model", "raise ValueError", step=9)
    project.launch(*KEEPING, code=1)
    before = project.listing()
    project.call("gc", "--yes")  # which also sees clones that earlier tests left by this Python
    assert (project.listing(), project.run().checkpoints) == (before, [2, 4, 6, 8])


def test_what_another_gc_has_just_deleted_is_no_error(tmp_path):
    (left := tmp_path / "left").mkdir()
    garbage.remove(garbage.Garbage("leftovers", tmp_path, (tmp_path / "gone", left)))
    assert not left.exists()


def test_trash_leftovers_and_unused_clones_go(project, tmp_path):
    (tmp_path / "envs").mkdir()
    venv = Environment(tmp_path / "envs/ml")
    keys = (PLAIN, f"env.python_bin={venv.python}", "env.freeze_packages=true", "overwrite=true")
    project.launch(*keys)
    venv.install(2)
    project.launch(*keys, f"experiments_dir={tmp_path}/elsewhere")
    venv.install(3)
    project.launch(*keys)
    (leftover := project.run().output / ".partial-1.2.3.4-0123abcd").write_text("x")
    os.utime(leftover, (0, 0))
    store = venv.path.parent / clones.STORE
    assert "unused packages" not in project.call("gc").out  # a launch may be about to use it
    for users in store.glob("*/.snaplaunch/users"):
        os.utime(users, (0, 0))
    shown = project.call("gc", "--yes").out
    assert [
        shown.count(f"  {kind}  ") for kind in ("run in the trash", "leftovers", "unused packages")
    ] == [
        1,
        1,
        1,
    ]
    assert (os.listdir(project.path / "experiments/.trash"), leftover.exists()) == ([], False)
    project.call("verify", project.run().name, tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "elsewhere")
    project.call("gc", "--yes")
    assert len(list(store.glob("[!.]*"))) == 1
