import functools
import os
import subprocess

import pytest
from hypothesis import settings

from snaplaunch.launcher.launch import make_plan
from snaplaunch.launcher.request import read_request
from snaplaunch.release.selection import commit_of
from tests import cluster as clusters
from tests.harness import Project, isolate

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "test_cluster" in item.fixturenames:
            item.add_marker("slurm")


def pytest_terminal_summary(terminalreporter):
    reasons = {report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])}
    for reason in sorted(reasons):
        terminalreporter.write_line(reason, yellow=True)


@pytest.fixture(scope="session")
def need():
    """Skip for lack of something, except in CI, which must have it all."""

    def need(obstacle):
        if obstacle:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)

    return need


@pytest.fixture(scope="session", autouse=True)
def _no_site_slurm(tmp_path_factory):
    isolate(tmp_path_factory.mktemp("isolation"))


@pytest.fixture(scope="session")
def test_cluster(need):
    need(clusters.obstacle())
    with clusters.Cluster() as cluster:
        yield cluster


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.close()


@pytest.fixture
def cluster(test_cluster, project):
    project.env["SLURM_CONF"] = str(test_cluster.config)
    yield test_cluster
    project.unset("hold")
    test_cluster.clear()


@pytest.fixture
def plan(project, monkeypatch):
    """Plan a launch in this process, which is much faster than a command."""
    monkeypatch.chdir(project.path)

    def plan(*lines):
        commit_of.cache_clear()
        return make_plan(read_request([each for each in lines if each != "-m"], "-m" in lines))

    return plan


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A local run of the toy that nothing disturbed, made once for each set of overrides."""

    @functools.cache
    def unbroken(*overrides):
        project = Project(tmp_path_factory.mktemp("unbroken"))
        project.launch(*overrides)
        return project.run()

    return unbroken


@pytest.fixture
def small_disk(tmp_path, need):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", disk], check=False)
    need(mount.returncode and "this test needs root, to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
