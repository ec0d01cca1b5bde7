import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.harness import PLAIN, Project
from tests.launcher.stored import NO_CLONE, store

SCRIPT = """
import importlib, multiprocessing, os, time

def look(name):
    try:
        return importlib.import_module(name).WORD
    except ImportError as error:
        return str(error)

if __name__ == "__main__":
    open("output/seen.jsonl", "w").write("{}\\n")
    while os.path.exists(os.environ["TOY_CONTROL"] + "/hold"):
        time.sleep(0.05)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for name in ("mine.lazy", "mine.later", "other"):
            print(name, "in rank:", look(name), "| in worker:", pool.apply(look, [name]))
"""


def package(project, name, folder):
    project.write(f"{folder}{name}/__init__.py", "WORD = 'frozen'")
    project.write(".gitignore", "*.egg-info\nbuild\n__pycache__\n")
    layout = "" if folder else f"[tool.setuptools]\npackages = ['{name}']\n"
    project.write("pyproject.toml", f"[project]\nname = '{name}'\nversion = '1'\n{layout}")


def pip(python, *arguments):
    """Install into a bare environment, borrowing this one's pip and setuptools."""
    prefix = Path(python).parent.parent
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", f"--prefix={prefix}"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *options, *map(str, arguments)], check=True
    )


@pytest.fixture
def python(tmp_path):
    """An environment with neither snaplaunch nor torch."""
    venv.create(tmp_path / "bare", symlinks=True)
    return tmp_path / "bare" / "bin" / "python"


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["src/", ""], ids=["src layout", "flat layout"])
def test_an_editable_install_cannot_lead_imports_to_the_checkout(project, tmp_path, python, folder):
    other = Project(tmp_path, template=None, name="other")
    package(other, "other", folder)
    package(project, "mine", folder)
    project.write(f"{folder}mine/lazy.py", "WORD = 'frozen'")
    project.write("scripts/train.py", SCRIPT)
    project.commit()
    pip(python, "-e", project.path, "-e", other.path)
    lines = ["script=scripts/train.py", f"env.python_bin={python}"]
    assert "'env.packages_to_copy=[other]'" in project.launch(*lines, "print_only=true").err

    project.set("hold")
    launch = project.start(*lines, "env.packages_to_copy=[other]")
    project.run().wait_started()
    for name in ("lazy", "later"):
        project.write(f"{folder}mine/{name}.py", "WORD = 'live'")
    other.write(f"{folder}other/__init__.py", "WORD = 'live'")
    project.unset("hold")
    output = project.finish(launch)
    assert "mine.lazy in rank: frozen | in worker: frozen" in output
    assert "other in rank: frozen | in worker: frozen" in output
    assert output.count("No module named 'mine.later'") == 2


def test_a_changed_release_is_found_by_verify_and_stops_the_next_attempt(project, plan):
    run = store(project, plan(PLAIN, NO_CLONE))
    assert "The release is intact" in project.call("verify", run.name).out
    (run.path / "toy.py").chmod(0o644)
    (run.path / "toy.py").write_text("a hot fix")
    assert "toy.py (changed)" in project.call("verify", run.name, code=1).out
    assert "allow_changed_release=true" in project.refused(f"resume={run.name}")
    by_hand = subprocess.run([run.path / "training_cmd.sh"], env=project.env, check=False)
    assert (by_hand.returncode, run.status["failure"]["kind"]) == (1, "setup")
    assert (
        "toy.py (changed)"
        in project.launch(f"resume={run.name}", "allow_changed_release=true").text
    )


def test_a_package_that_changed_since_the_launch_is_named(project, python):
    (site,) = python.parent.parent.glob("lib/*/site-packages")
    (site / "widget-1.0.dist-info").mkdir()
    project.set("fail_x")
    project.launch(PLAIN, "script_args=x", f"env.python_bin={python}", code=1)
    (site / "widget-1.0.dist-info").rename(site / "widget-2.0.dist-info")
    project.unset("fail_x")
    run = project.run()
    assert "widget 1.0 -> 2.0" in project.call("verify", run.name).out
    assert "widget 1.0 -> 2.0" in project.launch(f"resume={run.name}").text
    assert run.seen[0]["python"] == str(python)
