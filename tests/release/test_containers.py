"""Container tests that need no Apptainer. tests/site/test_containers.py has the rest."""

import subprocess
from pathlib import Path

import pytest

from snaplaunch.environments import containers
from snaplaunch.runs.spec import Container
from tests.harness import PLAIN


def test_what_cannot_work_is_refused(project):
    image = f"env.container={project.write('image.sif', 'x')}"
    project.commit()
    assert "apptainer pull" in project.refused(PLAIN, "env.container=docker://python")
    assert "takes no env.freeze_packages" in project.refused(
        PLAIN, image, "env.freeze_packages=true"
    )
    assert "needs an image" in project.refused(PLAIN, "env.container_args=--nv")


def test_a_job_without_apptainer_says_so(project):
    image = f"env.container={project.write('image.sif', 'x')}"
    project.commit()
    said = project.launch(PLAIN, image, "env.before_train_commands='PATH=/nowhere'", code=1).text
    assert "needs apptainer or singularity, which is not on the PATH" in said


def test_gpus_are_asked_for_and_each_folder_is_bound_once(tmp_path):
    (tmp_path / "inner").mkdir()
    folders = [tmp_path / "inner", tmp_path, "/no/such/folder"]
    words = containers.entering(Container("x.sif", ["--cleanenv"]), folders, Path("/"), gpus=True)
    assert [word for word in words if "bind" in word] == [
        f"--mount=type=bind,src={tmp_path},dst={tmp_path}"
    ]
    assert words[words.index("x.sif") - 2 :][:2] in (
        ["--nv", "--cleanenv"],
        ["--rocm", "--cleanenv"],
    )


@pytest.mark.parametrize(
    ("installed", "chosen"),
    [(["singularity"], "singularity"), (["singularity", "apptainer"], "apptainer")],
)
def test_the_program_on_the_commands_own_path_gets_the_variables(tmp_path, installed, chosen):
    for name in installed:
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} $2 "${name.upper()}ENV_COLOUR"\n')
        (tmp_path / name).chmod(0o755)
    outer = {"PATH": str(tmp_path)}
    containers.check_installed(outer)
    words = containers.entering(Container("x.sif", []), [], tmp_path)
    environment = containers.outer_environment(outer, {"COLOUR": "red"})
    assert subprocess.check_output(words, env=environment, text=True) == f"{chosen} exec red\n"
