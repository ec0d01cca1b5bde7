import math
from array import array

from snaplaunch.report.curves import Curve


def test_a_million_steps_are_thinned_without_hiding_a_spike_or_a_gap():
    values = array("d", (1 + math.sin(step) / 10 for step in range(1_000_000)))
    values[123_457], values[654_321], values[777_777] = 99.0, -5.0, math.nan
    thin = Curve(array("q", range(1_000_000)), values).thinned(1000)
    assert len(thin.steps) <= 2003
    assert {0, 123_457, 654_321, 777_777, 999_999} <= set(thin.steps)
    assert (thin.best("min"), thin.best("max")) == (-5.0, 99.0)
