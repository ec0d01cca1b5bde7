"""A bound that names a pre-release, such as `<2.dev0`, lets pip install pre-releases."""

import configparser
from importlib.metadata import requires

from packaging.requirements import Requirement

from tests.harness import ROOT


def test_no_requirement_of_ours_or_of_a_dependency_takes_pre_releases():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    pending, seen = setup["options"]["install_requires"].split(), set()
    for requirement in map(Requirement, pending):
        applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if applies and requirement not in seen:
            seen.add(requirement)
            pending += requires(requirement.name) or []
    assert [str(each) for each in seen if each.specifier.prereleases] == []
