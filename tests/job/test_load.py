"""What a run and its watchers ask of the file system and of Slurm."""

import shutil
import time
from types import SimpleNamespace

import pytest

from snaplaunch.common import backoff
from snaplaunch.common.backoff import SCALE_VARIABLE
from tests import scale
from tests.backends.test_chain import CHAIN, wrap


@pytest.mark.lengthy
def test_a_node_uses_the_folder_less_than_once_a_second_and_hears_of_a_stop(project, need):
    need(not shutil.which("strace") and "this test needs strace")
    agents = 8
    load = scale.measure(project, agents)
    assert 0 < load.later - load.runners_later / agents <= 0.85
    assert 0 < load.runners_later <= 2 + agents / 10
    assert load.seconds_to_stop <= 3


def test_polls_back_off_until_there_is_a_change(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(backoff, "time", SimpleNamespace(monotonic=lambda: clock.now))
    polls, times = backoff.Backoff(1, 10), []
    for clock.now in range(200):
        if clock.now == 150:
            polls.reset()
        if polls.is_due():
            times.append(clock.now)
    assert times[:3] == [0, 1, 2]
    assert len([at for at in times if 100 <= at < 150]) == 5
    assert {150, 151, 152} <= set(times)


def test_following_a_log_asks_slurm_ever_more_rarely(project, cluster):
    project.set("hold")
    project.launch(*CHAIN)
    project.run().wait_started()
    calls = project.control / "calls"
    counting = wrap(project, "squeue", f"date +%s.%N >>{calls}")
    follower = project.start("-f", command="logs", env=counting | {SCALE_VARIABLE: "0.2"})
    project.run().wait_for(calls.exists, "it has asked")
    time.sleep(9)
    project.unset("hold")
    assert "Finished" in project.finish(follower)
    times = list(map(float, calls.read_text().split()))
    assert len([at for at in times if times[0] + 3 < at < times[0] + 8.8]) <= 1
