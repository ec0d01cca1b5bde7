import subprocess
import sys

import pytest

from snaplaunch.common.errors import Refusal
from snaplaunch.job.agent.staging import expand, stage


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source/shards").mkdir(parents=True)
    (tmp_path / "source/shards/a").write_text("one")
    return tmp_path / "source"


def stage_in_a_process_that_ends(source, target):
    code = (
        "import sys, pathlib, snaplaunch.job.agent.staging as s; "
        "print(s.stage(*map(pathlib.Path, sys.argv[1:])))"
    )
    return subprocess.Popen(
        [sys.executable, "-c", code, source, target], stdout=subprocess.PIPE, text=True
    )


def test_of_several_jobs_on_a_node_only_one_copies(source, tmp_path):
    jobs = [stage_in_a_process_that_ends(source, tmp_path / "node/data") for _ in range(4)]
    assert sorted(job.communicate()[0].strip() for job in jobs) == [
        "False",
        "False",
        "False",
        "True",
    ]
    assert (tmp_path / "node/data/shards/a").read_text() == "one"


def test_a_changed_source_replaces_our_own_copy_unless_it_is_in_use(source, tmp_path):
    target = tmp_path / "data"
    stage_in_a_process_that_ends(source, target).communicate()
    (source / "shards/a").write_text("second")
    assert stage(source, target)
    (source / "shards/a").write_text("the third")
    with pytest.raises(Refusal, match="still using another version"):
        stage(source, target)
    assert (target / "shards/a").read_text() == "second"


def test_data_that_we_did_not_stage_is_never_replaced(source, tmp_path):
    (tmp_path / "data").write_text("someone's own")
    with pytest.raises(Refusal, match="did not put there"):
        stage(source / "shards/a", tmp_path / "data")
    assert (tmp_path / "data").read_text() == "someone's own"


def test_a_variable_that_the_node_lacks_is_named():
    with pytest.raises(Refusal, match=r"uses \$NO_SUCH_DISK"):
        expand("${HOME}/$NO_SUCH_DISK/data", {"HOME": "/home"})
