import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from snaplaunch.common.processes import owner_of, process_alive, this_process
from snaplaunch.runs.lock import Locked, LockLost, seize, take
from snaplaunch.slurm.observer import alive_now
from tests.cluster import wait_until


def test_exactly_one_contender_takes_over_from_a_dead_owner(tmp_path):
    def contend(_):
        try:
            return take(tmp_path, this_process(), alive_now)
        except Locked:
            return None

    for _ in range(20):
        seize(tmp_path, replace(this_process(), start_time="an earlier process with this id"))
        with ThreadPoolExecutor(8) as pool:
            assert len(list(filter(None, pool.map(contend, range(8))))) == 1


@pytest.mark.parametrize(
    "change", [{"host": "elsewhere"}, {"job_id": "7"}], ids=["another host", "squeue fails"]
)
def test_without_proof_a_lock_can_only_be_seized(tmp_path, change):
    old = take(tmp_path, replace(this_process(), **change), alive_now)
    with pytest.raises(Locked, match="no proof"):
        take(tmp_path, this_process(), alive_now)
    seize(tmp_path, this_process())
    with pytest.raises(LockLost):
        old.check()


def test_a_released_lock_is_free(tmp_path):
    take(tmp_path, this_process(), alive_now).release()
    assert take(tmp_path, this_process(), alive_now).held()


def test_a_zombie_has_ended():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        owner = owner_of(process.pid)
        assert process_alive(owner)
        process.stdin.close()
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE, "it exits")
        assert process_alive(owner) is False
