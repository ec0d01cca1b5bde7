"""What a run's attempts say about what was lost."""

from dataclasses import replace

import pytest

from snaplaunch.common.processes import this_process
from snaplaunch.runs.history import Attempt, History, Outcome, Saves

STOPPED = Attempt(
    0, 0, this_process(), [], 1, "", 0, 0, 6, 6, outcome=Outcome.INTERRUPTED, saves=Saves.WITH_US
)


@pytest.mark.parametrize(
    ("changes", "ending"),
    [
        ({}, ""),
        ({"saved_step": 4}, "from step 4."),
        ({"saved_step": 0}, "from step 0."),
        ({"saved_step": 0, "start_step": 5}, "from step 5."),
        ({"saves": Saves.BY_ITSELF, "progressed": True}, ""),
        ({"saves": Saves.BY_ITSELF}, "from the beginning."),
        ({"saves": Saves.BY_ITSELF, "own_checkpoint_time": 1}, "from its earlier one."),
    ],
)
def test_a_stop_that_saved_nothing_says_where_the_run_goes_on(changes, ending):
    assert replace(STOPPED, **changes).unsaved.partition("a resume goes on ")[2] == ending


@pytest.mark.parametrize(("start", "end", "lost_from"), [(2, 9, None), (3, 9, 3), (2, 4, 3)])
def test_lost_metrics_are_made_up_for_by_taking_their_steps_again(start, end, lost_from):
    attempts = [replace(STOPPED, unwritten_from=3), replace(STOPPED, start_step=start, step=end)]
    assert History([], attempts).metrics_lost_from == lost_from
