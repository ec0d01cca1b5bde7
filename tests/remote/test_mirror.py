"""The mirror's two ends over local pipes, through many shapes of a checkout."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from snaplaunch.remote import mirror
from snaplaunch.remote.channel import Channel
from tests.harness import git

SHAPES = ("absent", "file", "folder", "folder with rules", "link")


@pytest.fixture
def places(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    (here / "lib").mkdir(parents=True)
    there.mkdir()
    (here / "lib/a.py").write_text("same")
    git(here, "init", "-q")
    commit(here)
    return here, there


def commit(here):
    git(here, "add", "-A")
    git(here, "commit", "-q", "--allow-empty", "-m", "work")


def sync(here, there):
    command = [sys.executable, "-m", "snaplaunch", "remote", "receive"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=there, **pipes) as other:
        with suppress(EOFError):
            mirror.send(here, Channel(other.stdout, other.stdin))
        return other.communicate()[1].decode()


def give_shape(path, shape):
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    if shape == "file":
        path.write_text("same")
    elif shape == "link":
        path.symlink_to("lib")
    elif shape != "absent":
        path.mkdir()
        (path / ("a.py" if shape == "folder" else ".gitignore")).write_text("same")


def contents(top):
    paths = (path for path in top.rglob("*") if not {".git", "__pycache__"} & {*path.parts})
    return {
        path.relative_to(top): os.readlink(path) if path.is_symlink() else path.read_text()
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def test_a_name_may_change_from_any_kind_of_thing_to_any_other(places):
    here, there = places
    chance = random.Random(0)
    pairs = {f"{a} to {b}": (a, b) for a in SHAPES for b in SHAPES}
    for turn in (0, 1, 0, 0):
        for name, shapes in pairs.items():
            give_shape(here / name, shapes[turn])
            if (there / name / "a.py").exists() and not (there / name).is_symlink():
                (there / name / "__pycache__").mkdir(exist_ok=True)
                (there / name / "__pycache__/a.pyc").touch()
        if chance.random() < 0.8:
            commit(here)
        assert sync(here, there) == ""
        assert contents(there) == contents(here)
        assert git(there, "diff", "--cached", "--name-only") == ""


@pytest.mark.parametrize(
    ("theirs", "ours"), [("data/big.bin", "data"), ("data", "data/README"), ("x.py", "x.py")]
)
def test_what_was_made_there_is_named_and_kept_when_it_is_in_the_way(places, theirs, ours):
    here, there = places
    assert sync(here, there) == ""
    for top, name in ((there, theirs), (here, ours)):
        (top / name).parent.mkdir(exist_ok=True)
        (top / name).write_text(top.name)
    assert f"on the cluster: {theirs}." in sync(here, there)
    (there / theirs).rename(there / "moved")
    assert sync(here, there) == ""
    assert ((there / "moved").read_text(), (there / ours).read_text()) == ("there", "here")
