import dataclasses
import re

import snaplaunch
from snaplaunch.config.schema import OPEN, Settings
from snaplaunch.config.tree import flatten, under
from snaplaunch.runs.failures import ADVICE
from tests.harness import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
TEXT = "\n".join(page.read_text() for page in PAGES)


def test_every_key_kind_and_public_name_is_documented():
    keys = [key for key in flatten(dataclasses.asdict(Settings())) if not under(key, OPEN)]
    names = [*keys, *OPEN, *ADVICE, *snaplaunch.__all__]
    assert [name for name in names if not re.search(rf"`(snaplaunch\.)?{name}\b", TEXT)] == []


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
            assert not anchor or anchor in anchors, f"{page.name}: {target}#{anchor}"


def test_every_gpu_test_is_listed_as_never_run():
    tests = re.findall(r"def (test_\w+)", (ROOT / "tests/training/test_gpu.py").read_text())
    assert re.findall(r"`(test_\w+)`", (ROOT / "docs/untested.md").read_text()) == tests
