import pytest

from snaplaunch.client import Heartbeat, Role
from snaplaunch.job.runner.watchdog import Speedometer
from snaplaunch.runs.attempts import NodeRecord, RankView


def beating(time, step):
    heartbeat = Heartbeat(Role.SESSION, ticks=1, start_step=100, step=step, training=True)
    return NodeRecord(0, "host", 1, [RankView(0, 1, heartbeat)], time=time)


def logging(time, step):
    return NodeRecord(0, "host", 1, [RankView(0, 1)], logged_steps=[100, step], time=time)


@pytest.mark.parametrize(
    ("reports", "speed"),
    [
        ([beating(0, 100), beating(300, 101)], None),
        ([beating(0, 100), beating(300, 101), beating(310, 121)], 2),
        ([beating(300, 101), beating(310, 121), beating(900, 121)], 2),
        ([beating(300, 101), beating(310, 121), beating(305, 111)], 2),
        ([logging(50, 100), logging(60, 100), logging(70, 200)], 5),
    ],
    ids=["one step", "a slow first step", "work after the last", "an old report", "a script"],
)
def test_steps_a_second(reports, speed):
    meter = Speedometer()
    assert [meter.read([report]) for report in reports][-1] == speed
