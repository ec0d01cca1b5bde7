import math
from array import array

import pytest

from snaplaunch.report.curves import Curve
from snaplaunch.runs.metrics.rows import read_rows


def test_a_million_steps_are_thinned_without_hiding_a_spike_or_a_gap():
    values = array("d", (1 + math.sin(step) / 10 for step in range(1_000_000)))
    values[123_457], values[654_321], values[777_777] = 99.0, -5.0, math.nan
    thin = Curve(array("q", range(1_000_000)), values).thinned(1000)
    assert len(thin.steps) <= 2003
    assert {0, 123_457, 654_321, 777_777, 999_999} <= set(thin.steps)
    assert (thin.best("min"), thin.best("max")) == (-5.0, 99.0)


@pytest.mark.parametrize(
    "bad", ['{"step": 7, "lo\n', "\n", "7\n", '{"loss": 7}\n', '{"step": 7},{"step": 7}\n']
)
def test_a_bad_line_costs_no_other_row(tmp_path, bad):
    lines = [f'{{"step": {step}}}\n' for step in range(10_000)]
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join([*lines[:5000], bad, *lines[5000:], '{"step": 10000}']))
    assert [row["step"] for row in read_rows(path)] == list(range(10_000))
