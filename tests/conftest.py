import fcntl
import hashlib
import os
import pickle
import re
from contextlib import ExitStack

import pytest
from hypothesis import settings

from snaplaunch.environments import clones
from snaplaunch.launcher.planning import make_plan
from snaplaunch.launcher.request import read_request
from snaplaunch.release.repository import commit_of
from tests import cluster as clusters
from tests import forks
from tests.harness import Project, isolate

_LONGEST_FIRST = ("lengthy", "slurm", "slow")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Linux shares the cores out among sessions, and each run starts some. In one session together,
    # the workers would fall far behind the runs that they watch.
    if hasattr(config, "workerinput"):
        os.setsid()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"test_cluster", "new_site"} & set(item.fixturenames):
            item.add_marker("slurm")
        sample = item.get_closest_marker("sampled")
        if sample and not re.search(sample.args[0], item.callspec.id):
            item.add_marker("variant")
        if item.get_closest_marker("lengthy"):  # they run side by side, each on a share of a core
            item.add_marker(pytest.mark.timeout(2400))
    # The longest tests start first, and the shortest fill the gaps at the end. A worker is handed
    # its next test in advance, so each of the longest is followed by a short one.
    items.sort(key=lambda item: [not item.get_closest_marker(name) for name in _LONGEST_FIRST])
    for index in range(sum(bool(item.get_closest_marker("lengthy")) for item in items)):
        items.insert(2 * index + 1, items.pop())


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
    with clusters.new_cluster() as cluster:
        yield cluster


@pytest.fixture
def project(tmp_path, request):
    marked = request.node.get_closest_marker
    server = None if marked("unforked") else forks.TORCH if marked("slow") else forks.COMMAND
    project = Project(tmp_path, server=server)
    yield project
    project.close()


@pytest.fixture
def cluster(test_cluster, project):
    project.env["SLURM_CONF"] = str(test_cluster.config)
    yield test_cluster
    project.unset("hold")
    test_cluster.clear()


@pytest.fixture
def new_site(project, need):
    """Starts a cluster of the test's own with these settings, for the project to use."""
    need(clusters.obstacle())
    with ExitStack() as stack:

        def new_site(**settings):
            cluster = stack.enter_context(clusters.new_cluster(**settings))
            project.env["SLURM_CONF"] = str(cluster.config)
            return cluster

        yield new_site


@pytest.fixture
def plan(project, monkeypatch):
    """Plan a launch in this process, which is much faster than a command."""
    monkeypatch.chdir(project.path)

    def plan(*lines):
        commit_of.cache_clear()
        clones.plan.cache_clear()  # or the clone counts as an earlier launch's, and is checked
        end = lines.index("--") if "--" in lines else len(lines)
        keys = [each for each in lines[:end] if each != "-m"]
        return make_plan(read_request(keys, "-m" in lines[:end], words=lines[end + 1 :]))

    return plan


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Give `build(folder, *arguments)`, which only the first worker to ask for it has to call."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def once(build, *arguments):
        name = f"{build.__name__}-{hashlib.sha256(repr(arguments).encode()).hexdigest()[:12]}"
        with (shared / f"{name}.pickle").open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not file.seek(0, os.SEEK_END):
                pickle.dump(build(tmp_path_factory.mktemp(name), *arguments), file)
            file.seek(0)
            return pickle.load(file)

    return once


def _unbroken(folder, server, *overrides):
    project = Project(folder, server=server)
    project.launch(*overrides)
    return project.run()


@pytest.fixture
def unbroken(once, project):
    """A local run of the toy that nothing disturbed, made once for each set of overrides."""
    return lambda *overrides: once(_unbroken, project.server, *overrides)


@pytest.fixture
def small_disk(tmp_path, need):
    need(os.getuid() and not clusters.AT_SITE and "this test needs root, to mount a tmpfs")
    with clusters.tmpfs(tmp_path / "disk", "12m") as disk:
        yield disk
