import json
from dataclasses import dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snaplaunch.common.processes import this_process
from snaplaunch.common.records import Unreadable, read_record, write_record
from snaplaunch.runs.failures import Failure
from snaplaunch.runs.history import Action, Attempt, History
from snaplaunch.runs.state import LIVE, state_of

ATTEMPT = Attempt(0, 0, this_process(), ["host"], 1, "log", 0, 0, 0, 0)
ENDINGS = [
    {},
    {"outcome": "finished", "action": "done"},
    {"outcome": "interrupted", "action": "hand over"},
    {"outcome": "failed", "action": "hand over", "failure": Failure("node", "lost")},
    {"outcome": "failed", "action": Action.GIVE_UP, "failure": Failure("model", "broken")},
]


@dataclass
class Liveness:
    process: bool | None
    jobs: bool | None

    def alive(self, owner):
        return self.process

    def has_jobs(self, submission):
        return self.jobs


@st.composite
def histories(draw):
    history = History()
    for number in range(draw(st.integers(1, 3))):
        history = history.submitted(on_slurm=False, max_steps=None, overrides=[])
        history = history.with_jobs(draw(st.sampled_from([[], ["1", "2"]])))
        for ending in draw(st.lists(st.sampled_from(ENDINGS), max_size=3)):
            history = history.with_attempt(
                replace(ATTEMPT, number=len(history.attempts), submission=number, **ending)
            )
    return history


verdicts = st.sampled_from([True, False, None])


@given(histories(), st.booleans())
def test_a_run_of_which_nothing_is_alive_is_not_live(history, cancelled):
    assert state_of(history, cancelled, Liveness(False, False)) not in LIVE


@given(histories(), st.booleans())
def test_a_lack_of_proof_never_frees_a_run_that_might_be_live(history, cancelled):
    if state_of(history, cancelled, Liveness(True, True)) in LIVE:
        assert state_of(history, cancelled, Liveness(None, None)) == "unknown"


@given(histories(), st.booleans(), verdicts, verdicts)
def test_finished_and_running_mean_just_that(history, cancelled, process, jobs):
    state = state_of(history, cancelled, Liveness(process, jobs))
    outcomes = [attempt.outcome for attempt in history.current_attempts[-1:]]
    assert (state == "finished") == (outcomes == ["finished"])
    assert (state == "running") == (outcomes == [None] and process is True)


@given(histories())
def test_a_history_reads_back_as_it_was_written(tmp_path_factory, history):
    path = tmp_path_factory.getbasetemp() / "history.json"
    write_record(path, history, durable=False)
    assert read_record(path, History) == history


def test_readers_ignore_unknown_fields_and_refuse_newer_formats(tmp_path):
    path = tmp_path / "history.json"
    path.write_text(json.dumps({"format": 1, "micro_batch_cap": 4, "novelty": True}))
    assert read_record(path, History).micro_batch_cap == 4
    path.write_text(json.dumps({"format": 2}))
    with pytest.raises(Unreadable, match="Upgrade snaplaunch"):
        read_record(path, History)
