import shutil

import pytest

from tests import sshd
from tests.cluster import AT_SITE
from tests.harness import RunFolder


class Site:
    """The remote `big` of a project, and its mirror."""

    def __init__(self, project, node):
        self.project, self.node = project, node

    def add(self, shell="bash", folder="my projects/vit", **options):
        self.mirror = self.node.home(shell) / folder
        place = f"{shell}:{folder}"
        return self.project.call(
            "remote", "add", "big", place, "--activate", sshd.ACTIVATE, **options
        )

    def call(self, *arguments, **options):
        return self.project.call("--on", "big", *arguments, **options)

    def start(self, *arguments):
        return self.project.start("big", *arguments, command="--on")

    @property
    def runs(self):
        paths = sorted(self.mirror.glob("experiments/[!.]*-*"))
        return [RunFolder(self.project, path) for path in paths]

    def wrap(self, program, body):
        """Put a script in front of a program there. `$real` is that program."""
        path = self.node.home() / "bin" / program
        path.parent.mkdir(exist_ok=True)
        path.write_text(f'#!/bin/bash\nreal={shutil.which(program)}\n{body}\nexec "$real" "$@"\n')
        path.chmod(0o755)


@pytest.fixture
def site(project, need, request):
    """With the `cluster` fixture, the login node has Slurm, and the project's machine has none."""
    if AT_SITE:
        pytest.skip("the site has no sshd")
    need(sshd.obstacle())
    if "cluster" in request.fixturenames:
        request.getfixturevalue("cluster")
    there = {name: project.env[name] for name in ("SLURM_CONF", "TOY_CONTROL", "OMP_WAIT_POLICY")}
    project.write("configs/config.yaml", (project.path / "configs/config.yaml").read_text() + _LIVE)
    project.commit()
    project.set("no-slurm.conf")
    with sshd.LoginNode(there) as node:
        project.env |= node.env | {"SLURM_CONF": str(project.control / "no-slurm.conf")}
        yield Site(project, node)
        project.close()


_LIVE = "\nenv:\n  freeze_packages: false\n"
