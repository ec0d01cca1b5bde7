"""A run's copy of snaplaunch is one zip file, which costs few inodes and works like a folder."""

import ast
import sys

import pytest

from snaplaunch.release.own_code import PACKAGE
from tests.harness import Project

pytestmark = pytest.mark.unforked

FAILING = """
from snaplaunch.common.wording import size
size("many")
"""
COMMANDS = """
import os, subprocess, sys, snaplaunch
assert ".zip/" in snaplaunch.__file__
os.mkdir(inner := os.environ["INNER"])
for words in ("init", "launch script=job.py", "status", "report"):
    with open(f"{inner}/job.py", "w") as file:
        file.write("print('the inner run trains')")
    subprocess.run([sys.executable, "-m", "snaplaunch", *words.split()], cwd=inner, check=True)
"""


@pytest.fixture
def small(tmp_path):
    project = Project(tmp_path, template=None, server=None)
    project.write("helper.py")
    yield project
    project.close()


def launch(project, script, **options):
    project.write("train.py", script)
    project.commit()
    return project.launch("script=train.py", **options)


def test_a_run_of_two_files_takes_under_60_inodes(small):
    launch(small, "import helper")
    assert len([small.run().path, *small.run().path.rglob("*")]) < 60


def test_a_traceback_shows_the_frozen_file_and_its_line(small):
    lines = launch(small, FAILING, code=1).text.splitlines()
    at = next(n for n, line in enumerate(lines) if "zip/snaplaunch/common/wording.py" in line)
    number = int(lines[at].split(", line ")[1].partition(",")[0])
    source = (PACKAGE / "common/wording.py").read_text().splitlines()
    assert lines[at + 1].strip() == source[number - 1].strip()


def test_the_commands_work_from_the_zip(small, tmp_path):
    result = launch(small, COMMANDS, env={"INNER": tmp_path / "inner"})
    assert "the inner run trains" in result.out
    assert (tmp_path / "inner/experiments/report.html").exists()


ANYWHERE = ("__init__.py", "client.py", "common/__init__.py", "common/version.py")
ANYWHERE += ("environments/probe.py", "release/seal/sitecustomize.py")


@pytest.mark.parametrize("name", ANYWHERE)
def test_what_any_interpreter_imports_needs_only_the_standard_library_of_3_8(name):
    module = ast.parse((PACKAGE / name).read_text(), feature_version=(3, 8))
    imported = [node.module for node in module.body if isinstance(node, ast.ImportFrom)]
    imported += [
        alias.name for node in module.body if isinstance(node, ast.Import) for alias in node.names
    ]
    others = set(imported) - {"snaplaunch.common.version"}  # which is checked here too
    assert {name.partition(".")[0] for name in others} <= sys.stdlib_module_names
