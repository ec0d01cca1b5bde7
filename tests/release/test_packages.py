from snaplaunch.environments.packages import Packages, differences


def test_an_upgrade_of_snaplaunch_is_no_change_to_a_run():
    before = Packages("python", {"snaplaunch": "1", "numpy": "1"}, {})
    after = Packages("python", {"snaplaunch": "2", "numpy": "2"}, {})
    assert differences(before, after) == ["numpy 1 -> 2"]
    assert differences(before, after, with_ours=True) == ["numpy 1 -> 2", "snaplaunch 1 -> 2"]
