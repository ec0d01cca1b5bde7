"""The one loop that waits for runs, on a clock that the test moves."""

from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest

from snaplaunch.common import backoff
from snaplaunch.common.processes import this_process
from snaplaunch.common.records import write_record
from snaplaunch.runs.folder import Run
from snaplaunch.runs.history import Attempt, History, Identity, Outcome
from snaplaunch.slurm import watch as watching
from snaplaunch.slurm.commands import Slurm

OPEN = Attempt(0, 0, this_process(), ["host"], 1, "log", 0, 0, 0, 0)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for module in (backoff, watching):
        monkeypatch.setattr(module, "time", clock)
    return clock


def queued(folder, job_ids=()):
    run = Run(folder)
    run.meta.mkdir(parents=True)
    write_record(run.identity_file, Identity("run", "run", 0))
    history = History().submitted(on_slurm=bool(job_ids), max_steps=None, overrides=[])
    run.write_history(history.with_jobs(list(job_ids)))
    return run


def finish(run):
    run.write_history(run.history().with_attempt(replace(OPEN, outcome=Outcome.FINISHED)))


@pytest.mark.parametrize("job_ids", [[], ["7"]], ids=["here", "on Slurm"])
def test_an_end_is_seen_within_seconds_after_any_wait(tmp_path, clock, monkeypatch, job_ids):
    queries = []
    monkeypatch.setattr(Slurm, "queue", lambda *_: queries.append(clock.now))  # it never answers
    run = queued(tmp_path, job_ids)
    polls = watching.watch([run])
    assert not any(poll.all_ended for poll in islice(polls, 6000))
    assert bool(queries) == bool(job_ids)
    assert len([at for at in queries if at > 120]) <= 8  # once a minute
    finish(run)
    ended = clock.now
    assert next(poll for poll in polls if poll.all_ended).statuses[0].state == "finished"
    assert clock.now - ended < 3.5


def test_a_run_that_cannot_be_read_is_not_waited_for(tmp_path, clock):
    done, damaged = queued(tmp_path / "done"), queued(tmp_path / "damaged")
    finish(done)
    damaged.history_file.write_text("")
    states = [status.state for status in watching.wait_until_ended([done, damaged])]
    assert (states, clock.now) == (["finished", "unknown"], 0)
