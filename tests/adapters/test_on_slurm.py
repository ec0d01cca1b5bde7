import pytest

from tests.chaos import three_faults

pytestmark = [pytest.mark.slow, pytest.mark.lengthy]


@pytest.mark.parametrize("script", ["lit.py", "hf.py"])
def test_a_time_limit_a_preemption_and_a_killed_rank_change_nothing(project, cluster, script):
    three_faults(project, cluster, script, ranks=2)  # `make chaos` takes 3 ranks too
