"""Today's launcher asks of an old run's code only what that can do."""

import subprocess

import pytest

from snaplaunch.common.errors import Refusal
from snaplaunch.runs.folder import Run
from tests.harness import ROOT


def unpacked(project, name):
    """Return a stored run: a fixture of its own, or the one with this suffix in release 0.2.0."""
    (home := project.path / "experiments").mkdir()
    archive = ROOT / f"tests/fixtures/{name}.tar.gz"
    if not archive.exists():
        archive = archive.with_name("release_0.2.0.tar.xz")
    subprocess.run(["tar", "-xf", archive], cwd=home, check=True)
    return Run(next(home.glob("*" if archive.suffix == ".gz" else f"*_{name}-*")))


@pytest.mark.parametrize(
    ("fixture", "lines", "message"),
    [
        ("format_1_script", ["script_checkpoint=x"], "lacks script_checkpoint"),
        ("format_1_script", ["env.freeze_packages=true"], "lacks env.freeze_packages"),
        ("lightning", ["env.freeze_packages=auto"], "lacks env.freeze_packages=auto"),
        ("format_1_sweep", ["-m", "script_args=x,y", "env.container=x"], "lacks env.container"),
        (
            "format_1_sweep",
            ["-m", "script_args=x,y", "sweep.prune=median", "sweep.prune_steps=1"],
            "cannot prune",
        ),
    ],
)
def test_a_setting_that_the_frozen_code_lacks_is_refused(project, plan, fixture, lines, message):
    run = unpacked(project, fixture)
    with pytest.raises(Refusal, match=message):
        plan(f"resume={run.path}", *lines)


def test_code_from_replaces_only_the_snaplaunch_that_cannot_run_a_new_launch(project, plan):
    planned = plan(f"code_from={unpacked(project, 'format_1_script').path}")
    assert planned.runs[0].code.prepares
    assert "is of snaplaunch 0.1.0, so its code gets today's" in "".join(planned.warnings)
