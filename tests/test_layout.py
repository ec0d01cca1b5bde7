"""The shape of the source. `make lint` checks the order of the packages."""

from graphlib import TopologicalSorter

import grimp
from setuptools.config.setupcfg import read_configuration

from snaplaunch.release.own_code import PACKAGE
from tests.harness import ROOT


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("snaplaunch", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # it raises at a circle, and names it
    assert order.index("snaplaunch.launcher.plan") < order.index("snaplaunch.backends.backend")


def test_a_wheel_holds_every_package():
    listed = read_configuration(ROOT / "setup.cfg")["options"]["packages"]
    folders = (path.parent.relative_to(PACKAGE.parent) for path in PACKAGE.rglob("__init__.py"))
    assert {".".join(folder.parts) for folder in folders} <= set(listed)
