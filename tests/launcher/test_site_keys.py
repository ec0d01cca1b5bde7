"""Site keys may change on resume, so that the advice after a failure works."""

import json
import re
import subprocess
import sys
import venv

import pytest

from snaplaunch.common.errors import Refusal
from snaplaunch.config.schema import RESUMABLE
from snaplaunch.config.tree import under
from snaplaunch.runs.failures import ADVICE
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE, store


@pytest.fixture
def fails(project):
    """Launch, and expect a failure of this kind whose advice is to resume."""
    project.env["PATH"] = project.path_with_python

    def fails(kind, *lines):
        project.launch(*lines, code=1)
        failure = project.run().status["failure"]
        assert (failure["kind"], "then resume" in failure["advice"]) == (kind, True)
        return project.run()

    return fails


def test_a_set_up_command_is_fixed_on_the_command_line(project, fails):
    run = fails("setup", PLAIN, "env.before_train_commands='no_such_tool load'")
    project.launch("resume=latest", "env.before_train_commands='export A=1'", "env.variables.B=2")
    assert (run.seen[0]["env"]["A"], run.seen[0]["env"]["B"]) == ("1", "2")
    assert "resumed with env.before_train_commands=export" in project.call("status", run.name).out


def test_a_set_up_command_is_fixed_in_its_profile(project, fails):
    project.write("configs/env/site.yaml", "before_train_commands: 'false'\nvariables: {OLD: 1}")
    project.commit()
    run = fails("setup", PLAIN, "env=site")
    project.write("configs/env/site.yaml", "before_train_commands: export A=1\nmax_release_mb: 5")
    project.launch(PLAIN, "env=site", "resume=latest")
    assert (run.seen[0]["env"]["A"], "OLD" in run.seen[0]["env"]) == ("1", False)
    assert "resumed with env=site" in project.call("status", run.name).out


def test_an_interpreter_that_lacks_a_package_is_replaced(project, fails, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    project.write("job.py", "import yaml, plain")
    project.commit()
    run = fails("setup", "script=job.py", f"env.python_bin={tmp_path}/bare/bin/python")
    (tmp_path / "bare/bin/python").unlink()
    assert "env.python_bin=PATH" in project.refused("resume=latest")
    project.launch("resume=latest", f"env.python_bin={sys.executable}")
    assert run.seen[0]["python"] == run.record("job.json")["python"]
    assert run.record("job.json")["clone"]["prefix"] == sys.prefix


@pytest.mark.parametrize("lines", [(), ("-m", "script_args=a,b")], ids=["run", "sweep"])
def test_a_folder_that_was_not_linked_is_linked_later(project, lines):
    project.write(".gitignore", "data\n")
    project.write("data/words.py", "WORD = 'linked'")
    project.write("job.py", "from data.words import WORD")
    project.commit()
    project.launch("script=job.py", NO_CLONE, "exp_suffix=x", *lines, code=1)
    project.launch(f"resume={project.run('x').name}", "env.symlinks_to_create=[data]")
    assert {status["state"] for status in project.statuses()} == {"finished"}


def test_a_link_does_not_replace_what_the_run_has(project, plan):
    store(project, plan(PLAIN, NO_CLONE))
    with pytest.raises(Refusal, match="the run has its own"):
        plan("resume=latest", "env.symlinks_to_create=[configs]")


def test_data_that_has_moved_is_followed_by_all_that_names_it(project, plan, tmp_path):
    (tmp_path / "old").mkdir()
    beside = ("+vocabulary=${dataset.path}/vocab", "script_args=[x,${vocabulary}]")
    store(project, plan(PLAIN, NO_CLONE, f"dataset.path={tmp_path}/old", *beside))
    (tmp_path / "old").rename(tmp_path / "new")
    assert "does not exist" in project.refused("resume=latest")
    project.launch("resume=latest", f"dataset.path={tmp_path}/new")
    seen = project.run().seen[-1]
    assert seen["argv"] == ["x", f"{tmp_path}/new/vocab"]
    assert seen["env"]["SNAPLAUNCH_DATASET_PATH"] == f"{tmp_path}/new"


@pytest.mark.slow
def test_a_data_failure_is_resumed_with_a_tracker_to_the_same_weights(project, fails, unbroken):
    project.fault("data", "raise OSError('stale file handle')", step=8, once=True)
    run = fails("data")
    project.launch("resume=latest", "logger=tensorboard")
    assert run.weights == unbroken().weights
    assert list(run.output.glob("tensorboard/events*"))


def test_a_module_that_git_ignores_gets_advice_that_brings_it_in(project):
    project.write(".gitignore", "local.py\n")
    project.write("local.py")
    project.write("job.py", f"import sys\nsys.path.append({str(project.path)!r})\nimport local")
    project.commit()
    assert "Have git track that file" in project.launch("script=job.py", code=1).out
    subprocess.run(["git", "add", "-f", "local.py"], cwd=project.path, check=True)
    project.commit()
    project.launch("script=job.py")


@pytest.mark.parametrize(
    ("block", "culprit"),
    [
        ("no_such_tool load\nexport A=1", "no_such_tool load"),
        ("cd nowhere && make\nexport A=1", "cd nowhere && make"),
        ("if true; then\n  ls nothing\n  export A=1\nfi", "ls nothing"),
        ("[ -d / ] && ls nothing\nexport A=1", "ls nothing"),
        ("[ -f nothing ] && source nothing\nfalse || true\nexport A=1", None),
        ("if true; then\n  source ./lenient.sh\n  lenient\nfi", None),
        ("A=$(cat <<END\n1\nEND\n)\nexport \\\n  A # a comment\n", None),
    ],
)
def test_a_line_that_fails_in_a_block_of_set_up_commands_fails_the_run(project, block, culprit):
    project.write("lenient.sh", "false\nlenient() { false; export A=1; }\n")
    project.write("setup.json", json.dumps({"env.before_train_commands": block}))
    project.commit()
    path = {"PATH": project.path_with_python}
    project.launch(PLAIN, "config_file=setup.json", env=path, code=1 if culprit else 0)
    run = project.run()
    if culprit:
        assert run.status["failure"]["message"].startswith(f"`{culprit}` in env.before")
    else:
        assert run.seen[0]["env"]["A"] == "1"


def test_repeating_the_original_command_undoes_no_fix_but_naming_the_run_can(project, plan):
    original = (PLAIN, "script_args=x", "env.variables.MODE=bad")
    store(project, plan(*original, NO_CLONE))
    store(project, plan("resume=latest", "env.variables.MODE=good"))
    repeated = plan(*original, "resume=latest")
    assert repeated.runs[0].spec.variables == {"MODE": "good"}
    assert "To set it back, use resume=RUN" in "".join(repeated.notes)
    assert plan(*original, "resume=points").runs[0].spec.variables == {"MODE": "bad"}


def test_every_key_that_advice_tells_to_resume_with_may_change_on_resume():
    advice = [text for text in ADVICE.values() if "resume" in text.lower()]
    keys = {key for text in advice for key in re.findall(r"\b[a-z_]+\.[a-z_]+\b", text)}
    assert len(keys) >= 5
    assert [key for key in keys if not under(key, RESUMABLE)] == []


def test_a_missing_file_that_git_ignores_gets_advice_that_links_it(project):
    project.write(".gitignore", "*.bin\n")
    project.write("data/prepare.py")
    for name in ("data/train.bin", "data/more/val.bin"):
        project.write(name)
    project.write("job.py", "open('data/train.bin'); open('data/more/val.bin')")
    project.commit()
    output = project.launch("script=job.py", NO_CLONE, code=1).out
    for code in (1, 0):
        cause, advice = output.splitlines()[-2:]
        assert advice.endswith("Resume with that link.")
        output = project.launch("resume=latest", cause.split("'")[-2], code=code).out


def test_a_variable_that_each_rank_gets_from_us_is_not_ignored_in_silence(plan):
    assert "cannot change RANK" in plan(PLAIN, "env.variables.RANK=-1").warnings[0]


def test_set_up_commands_work_where_the_callers_tmpdir_is_missing(project):
    environment = {"TMPDIR": "/nowhere", "PATH": project.path_with_python}
    project.launch(PLAIN, "env.before_train_commands='echo loading'", env=environment)
    assert "loading" in project.run().log
