import pytest

from tests import forks
from tests.harness import FRAMEWORK_SCRIPTS, Project


def _project(folder, server):
    project = Project(folder, template=FRAMEWORK_SCRIPTS, server=server)
    project.env["OMP_NUM_THREADS"] = "1"
    return project


@pytest.fixture
def project(tmp_path, request):
    is_unforked = request.node.get_closest_marker("unforked")
    project = _project(tmp_path, None if is_unforked else forks.FRAMEWORKS)
    yield project
    project.close()


def _unbroken(folder, *lines):
    project = _project(folder, forks.FRAMEWORKS)
    project.launch(*lines)
    return project.run()


@pytest.fixture
def unbroken(once):
    return lambda *lines: once(_unbroken, *lines)
