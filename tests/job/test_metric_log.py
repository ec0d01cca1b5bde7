"""How a script's values become one history, and how a live history is followed."""

import pytest

from snaplaunch.runs.metrics.log import MetricLog, ScriptLog
from snaplaunch.runs.metrics.rows import follow_rows, read_rows
from snaplaunch.runs.output import Output

REWIND = None
# The steps and values of each attempt, the history that they leave, and what the trackers get.
CASES = {
    "a second value at one step gets a line of its own": (
        [[(5, {"a": 1}), (5, {"a": 1}), (5, {"a": 2})]],
        [(5, {"a": 1}), (5, {"a": 2})],
        [5, 5],
    ),
    "a value without a step gets the last one": (
        [[(7, {"a": 1}), (None, {"b": 2})]],
        [(7, {"a": 1, "b": 2})],
        [7],
    ),
    "a script that names no step is counted across attempts": (
        [[(None, {"a": 1}), (None, {"a": 2})], [(None, {"a": 3})]],
        [(0, {"a": 1}), (1, {"a": 2}), (2, {"a": 3})],
        [0, 1, 2],
    ),
    "a step that comes again drops only its own metric": (
        [[(1, {"a": 1}), (2, {"a": 2, "b": 2})], [(1, {"a": 5}), (3, {"a": 6})]],
        [(2, {"b": 2}), (1, {"a": 5}), (3, {"a": 6})],
        [1, 2, 3],
    ),
    "an adapter's resume drops all later steps": (
        [[(1, {"a": 1}), (2, {"a": 2, "b": 2})], [(1, REWIND), (2, {"a": 5}), (3, {"a": 6})]],
        [(1, {"a": 1}), (2, {"a": 5}), (3, {"a": 6})],
        [1, 2, 3],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_history_of_a_script(tmp_path, case):
    attempts, history, tracked_steps = CASES[case]
    output, tracked = Output(tmp_path), []
    for messages in attempts:
        log = ScriptLog(output)
        log.listener = tracked.append
        for step, values in messages:
            log.rewind(step) if values is REWIND else log.add(values, step)
        log.flush()
    assert list(read_rows(output.public_metrics)) == [{"step": at, **row} for at, row in history]
    assert [row["step"] for row in tracked] == tracked_steps


def test_a_follower_sees_a_row_that_grows_and_a_file_that_is_cut(tmp_path):
    output, offset = Output(tmp_path), 0

    def after(step, values):
        nonlocal offset
        log.add(step, values)
        log.flush()
        rows, offset = follow_rows(output.metrics, offset)
        return [list(row.values()) for row in rows]

    assert follow_rows(output.metrics, 0) == ([], 0)
    log = MetricLog(output, None)
    assert after(1, {"a": 10}) == [[1, 10]]
    assert after(2, {"a": 20}) == [[1, 10], [2, 20]]
    assert after(2, {"b": 21}) == [[2, 20, 21]]
    assert after(3, {"a": 30}) == [[2, 20, 21], [3, 30]]
    log.rewind(0)
    assert after(1, {"a": 11}) == [[1, 11]]
