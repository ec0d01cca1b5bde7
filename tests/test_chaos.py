import pytest

from tests.chaos import FAULTS, campaign


@pytest.mark.slow
def test_a_run_survives_one_fault_of_each_kind(project, cluster):
    tally = campaign(project, cluster, seed=1, count=len(FAULTS))
    assert {fault for fault, _ in tally.faults} == set(FAULTS)
    assert tally.attempts > len(FAULTS)
