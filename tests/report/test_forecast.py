"""Steps a second, the end of a run, and whether its links suffice."""

import re

import pytest

from snaplaunch.report.forecast import with_links
from snaplaunch.runs.spec import SlurmSpec
from snaplaunch.slurm.commands import Job
from tests.backends.test_chain import drain

HOUR = 3600
COUNTER = """\
import time
from snaplaunch.client import Client
client, start = Client(), time.monotonic()
client.max_steps, client.training = 9000, True
while not client.poll_stop():
    client.step = int(10 * (time.monotonic() - start))
    client.beat(busy=False)
    time.sleep(0.05)
"""


def job(state, left, restarts=0):
    return Job("1", state, restarts, left, "", "", "", "", None, time_limit="1:10:00")


RUNNING, WAITING = job("RUNNING", "35:00"), job("PENDING", "1:10:00")


@pytest.mark.parametrize(
    ("hours", "jobs", "more", "short"),
    [
        (0.5, [RUNNING], {}, (0, 0)),
        (0.75, [RUNNING], {}, (0.25, 1)),
        (2.5, [RUNNING, WAITING, WAITING], {}, (0, 0)),
        (5, [RUNNING, WAITING, WAITING], {}, (2.5, 3)),
        (1, [job("RUNNING", "1:00")], {}, (1, 1)),
        (5, [RUNNING, WAITING], {"max_links": 5}, (1.5, 2)),
        (5, [job("RUNNING", "35:00", 1)], {"executor": "submitit"}, (2.5, 3)),
    ],
)
def test_a_link_trains_for_its_limit_less_its_start_up_and_its_lead(hours, jobs, more, short):
    usual = {"links": 3, "max_links": 3, "executor": "sbatch", "max_num_timeout": 3}
    spec = SlurmSpec({"signal": "B:USR1@300"}, {}, **usual | more)
    forecast = with_links(hours * HOUR, 300, jobs, spec, submitted=3)
    assert (forecast.seconds_short / HOUR, forecast.links_short) == short


@pytest.mark.parametrize(("links", "short"), [(1, 1), (2, 0)])
def test_status_tells_the_speed_and_whether_the_links_are_enough(project, cluster, links, short):
    project.write("counter.py", COUNTER)
    project.commit()
    lines = (f"job_sequence_length={links}", "sbatch_args.time=12")
    project.launch("script=counter.py", "slurm=true", *lines)
    run = project.run()
    run.wait_training(steps=80)
    status, text = run.status, project.call("status", run.name).out
    assert status["steps_per_second"] == pytest.approx(10, rel=0.15)
    assert status["seconds_left"] == pytest.approx(890, rel=0.2)
    assert status["links_short"] == short
    listing = project.call("status").out
    assert ("ENDS" in listing, "1 link too few" in listing) == (not short, bool(short))
    assert re.search("needs 1 more" if short else r"enough, .* ends at \w+ \d+ \d\d:\d\d", text)
    project.call("cancel", run.name)
    drain(cluster)
    assert "of training is left" in project.call("status", run.name).out
    if short:
        assert "job_sequence_length=1" in text
        assert project.follow(text).out.count("Job ") == 1
