"""What a release has made public is still there, and no public name is unlisted."""

import argparse
import importlib
import inspect
import json
import re
import subprocess
import sys
from functools import reduce

import pytest
import yaml

import snaplaunch
from snaplaunch.cli import COMMANDS
from snaplaunch.config import schema
from snaplaunch.config.tree import flatten
from snaplaunch.runs import variables
from snaplaunch.runs.failures import FailureKind
from snaplaunch.runs.state import State
from tests.harness import PLAIN, ROOT, Project
from tests.runs.test_old_formats import unpack_release


def with_added(released, added):
    """Lists and mappings may grow. Anything else that differs belongs under `changed_*`."""
    if isinstance(released, dict):
        both = {name: with_added(released[name], added[name]) for name in added if name in released}
        return released | added | both
    assert isinstance(released, list), f"{released!r} is released, so {added!r} is no addition"
    return [*released, *added]


RELEASED = yaml.safe_load((ROOT / "tests/fixtures/surface.yaml").read_text())
UNRELEASED = RELEASED.pop("unreleased")
SURFACE = with_added(RELEASED, UNRELEASED["added"])
SURFACE["defaults"] = SURFACE["defaults"] | UNRELEASED["changed_defaults"]
SURFACE["signatures"] = SURFACE["signatures"] | UNRELEASED["changed_signatures"]
PRIVATE = SURFACE["private"]


@pytest.fixture
def empty_project(tmp_path):
    return Project(tmp_path, template=None)


def composed(project, *lines):
    return flatten(yaml.safe_load(project.launch(*lines, "--cfg", "job").out))


def flags_in(usage):
    """Those at the start of the lines that explain them."""
    lines = re.findall(r"(?m)^  (-\S+(?: \S+)*)", usage)
    return set(re.findall(r"(?<!\S)--?[\w-]+", " ".join(lines)))


def test_the_commands_are_those_listed(empty_project):
    assert COMMANDS.keys() == SURFACE["commands"].keys()
    assert flags_in(empty_project.call("--help").out) == set(SURFACE["flags"])


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_each_command_has_the_flags_listed(command):
    parser = argparse.ArgumentParser(add_help=command != "launch")
    importlib.import_module(f"snaplaunch.cli.{command}").add_arguments(parser)
    listed = {"-h", "--help", *SURFACE["commands"][command], *PRIVATE["flags"].get(command, [])}
    assert {flag for action in parser._actions for flag in action.option_strings} == listed


def test_launch_has_its_flags_under_both_of_its_names(empty_project):
    empty_project.program = [sys.executable, ROOT / "src/infra/launch.py"]
    with_value = ("-c", "--cfg", "-cn", "--config-name", "-cd", "--config-dir")
    flags = SURFACE["commands"]["launch"]
    words = [word for flag in flags for word in (flag, "job")[: 1 + (flag in with_value)]]
    empty_project.write("job/.keep")
    empty_project.write("configs/job.yaml", "quiet: true")
    assert empty_project.call(*words, "--help").out.startswith("usage: snaplaunch launch")


def test_the_keys_and_defaults_are_those_listed(empty_project):
    keys = composed(empty_project)
    for key in SURFACE["computed_keys"]:
        del keys[key]
    assert keys == SURFACE["defaults"]
    assert UNRELEASED["changed_defaults"].keys() <= RELEASED["defaults"].keys()


def test_aliases_and_open_mappings_take_their_keys(empty_project):
    assert (schema.ALIASES, set(schema.OPEN)) == (SURFACE["aliases"], set(SURFACE["open_keys"]))
    aliases = [f"{alias}=true" for alias in SURFACE["aliases"]]
    keys = composed(empty_project, *aliases, *(f"{key}.new=x" for key in SURFACE["open_keys"]))
    assert all(keys[key] for key in SURFACE["aliases"].values())
    assert {keys[f"{key}.new"] for key in SURFACE["open_keys"]} == {"x"}


def test_a_script_gets_the_variables_listed(project):
    project.launch(PLAIN, "exp_suffix=parent")
    paths = ["dataset.path=toy.py", "init_from=toy.py", f"after_run={project.run('parent').name}"]
    project.launch(PLAIN, *paths, env={"SLURM_JOB_ID": "1"})
    seen = {name for name in project.run().seen[0]["env"] if not name.startswith("_")}
    of_the_caller = {*project.env, "SLURM_JOB_ID", "SHLVL", "LC_CTYPE"}
    assert seen - of_the_caller - set(PRIVATE["variables"]) == set(SURFACE["variables"])
    ours = {value for name, value in vars(variables).items() if name.isupper()}
    public = {name for name in ours if not name.startswith("_")}
    # The user sets one, and env.notify_command gets the other.
    assert public - set(SURFACE["variables"]) == {"SNAPLAUNCH_ENV", "SNAPLAUNCH_MESSAGE"}


def test_json_has_the_fields_listed(project):
    *_, trial = unpack_release(project, "pruned")
    metrics = ("--metric", "val/loss", "--metric", "train/loss", "--json")
    run, *_ = json.loads(project.call("compare", *metrics).out)
    (group,) = json.loads(project.call("compare", *metrics, "--over", "training.lr").out)
    project.set("fail_x")
    project.launch(PLAIN, "script_args=x", code=1)
    status = project.run().status
    objects = {
        "status": status,
        "attempt": status["attempts"][0],
        "failure": status["failure"],
        "pruned": trial["pruned"],
        "compare": run,
        "compare_other": run["others"]["train/loss"],
        "group": group,
        "group_other": group["others"]["train/loss"],
    }
    listed = {name: set(fields) for name, fields in SURFACE["json"].items()}
    assert {name: set(fields) for name, fields in objects.items()} == listed


def test_the_states_and_kinds_are_those_listed():
    assert (set(State), set(FailureKind)) == (set(SURFACE["states"]), set(SURFACE["kinds"]))
    errors = SURFACE["errors"]
    assert {name: getattr(snaplaunch, name).kind for name in errors} == errors


def test_the_python_names_are_those_listed():
    names = {*SURFACE["errors"], *(name.partition(".")[0] for name in SURFACE["signatures"])}
    assert set(snaplaunch.__all__) == names


def parameters_of(function):
    found = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    # No caller can use the name of `*arguments` or `**keywords`.
    return [
        (x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD) and x.name, x.kind, x.default)
        for x in found
    ]


@pytest.mark.parametrize(("name", "listed"), SURFACE["signatures"].items())
def test_a_function_takes_what_is_listed_and_what_it_took(name, listed):
    now = parameters_of(reduce(getattr, name.split("."), snaplaunch))
    assert now == parameters_of(eval(f"lambda {listed}: None"))
    released = parameters_of(eval(f"lambda {RELEASED['signatures'].get(name, listed)}: None"))
    assert [parameter for parameter in now if parameter in released] == released
    for _, kind, default in (parameter for parameter in now if parameter not in released):
        assert kind == inspect.Parameter.KEYWORD_ONLY
        assert default is not inspect.Parameter.empty


def assert_has_the_members_listed(class_name, members):
    methods = re.findall(rf"\b{class_name}\.(\w+)", " ".join(SURFACE["signatures"]))
    listed = {*SURFACE["attributes"][class_name], *methods, *PRIVATE["attributes"][class_name]}
    assert {name for name in members if not name.startswith("_")} == listed


def test_a_loaded_run_has_the_members_listed(project):
    project.launch(PLAIN)
    (run,) = snaplaunch.load_runs(project.run().path)
    assert_has_the_members_listed("LoadedRun", dir(run))


@pytest.mark.slow
def test_a_session_has_the_members_listed(empty_project):
    code = "import snaplaunch\nwith snaplaunch.Session() as session: print(*dir(session))"
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=empty_project.path, text=True
    )
    assert_has_the_members_listed("Session", output.splitlines()[-1].split())
