import shlex
import shutil
import signal

import pytest

from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE, store


def arguments(plan):
    return plan.runs[0].spec.arguments


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("script_args=--epochs 3", ["--epochs", "3"]),
        ("script_args=lr=0.1 --name 'a b'", ["lr=0.1", "--name", "a b"]),
        ("script_args=[--lr,${training.lr},'a b',true]", ["--lr", "0.01", "a b", "true"]),
        ("script_args=[007,1.10,$HOME]", ["007", "1.10", "$HOME"]),
        ("script_args='--lr ${training.lr}'", ["--lr", "0.01"]),
    ],
)
def test_script_args_is_a_string_or_a_list(plan, line, words):
    assert arguments(plan(PLAIN, line)) == ["plain.py", *words]


def test_a_module_runs_from_the_release(project):
    project.write("src/pkg/train.py", "print('module at', __file__)")
    project.commit()
    assert f"module at {project.path}/experiments/" in project.launch("script=pkg.train").out


def test_paths_typed_in_a_subfolder_lead_into_the_release(project, plan, monkeypatch):
    project.write("sub/train.py")
    monkeypatch.chdir(project.write("sub/small.yaml").parent)
    planned = plan("script=train.py", f"script_args=--config=small.yaml {project.path}/toy.py")
    assert arguments(planned) == ["sub/train.py", "--config=sub/small.yaml", "toy.py"]


def test_a_path_that_the_release_lacks_gets_a_warning(project, plan):
    project.write(".gitignore", "data\n")
    project.write("data/train.csv")
    lines = [PLAIN, "script_args=--data data/train.csv"]
    assert "'env.symlinks_to_create=[data/train.csv]'" in plan(*lines).warnings[0]
    assert plan(*lines, "env.symlinks_to_create=[data]").warnings == []


def test_an_ignored_file_gets_the_warning_even_with_an_equals_sign_in_its_name(project, plan):
    project.write(".gitignore", "*.pt\n")
    project.write("epoch=3.pt")
    for word in ("epoch=3.pt", "--from=epoch=3.pt"):
        (warning,) = plan(PLAIN, "--", word).warnings
        linked = plan(PLAIN, shlex.split(warning.partition("add ")[2].rstrip("."))[0], "--", word)
        assert linked.warnings == []


def test_an_absolute_path_to_a_folder_that_is_all_released_means_its_copy(project, plan):
    project.write(".gitignore", "*.bin\n__pycache__\n")
    for name in (
        "whole/a/b.txt",
        "whole/__pycache__/b.pyc",
        "part/a.txt",
        "part/b.bin",
        "out/.keep",
    ):
        project.write(name)
    project.commit()
    typed = [f"--{name}={project.path}/{name}" for name in ("whole", "part", "out")]
    expected = ["plain.py", "--whole=whole", *typed[1:]]
    run = store(project, plan(PLAIN, NO_CLONE, "--", *typed))
    assert run.record("job.json")["arguments"] == expected
    project.write("whole/new.txt")
    (project.path / "part/b.bin").unlink()
    assert arguments(plan(f"code_from={run.name}")) == expected


def test_a_linked_file_has_one_path_in_all_runs(project, plan):
    project.write(".gitignore", "data\n")
    live = str(project.write("data/train.txt"))
    planned = plan(PLAIN, "env.symlinks_to_create=[data]", "--", "-f=data/train.txt", live, "data")
    assert (arguments(planned), planned.warnings) == (["plain.py", f"-f={live}", live, "data"], [])


def test_hugging_face_datasets_gets_one_path_for_a_linked_file_that_the_script_names(project):
    project.write(".gitignore", "data\n")
    live = project.write("data/train.txt")
    resolve = "import os\ndef resolve_pattern(pattern): return [os.path.abspath(pattern)]"
    project.write("datasets/data_files.py", resolve)
    code = "from datasets.data_files import *\nprint(resolve_pattern('data/train.txt'))"
    project.write("load.py", code)
    project.commit()
    assert f"['{live}']" in project.launch("script=load.py", "env.symlinks_to_create=[data]").out


@pytest.mark.parametrize(
    ("lines", "every"),
    [
        ((), None),
        (("training.checkpoint_every=500",), 500),
        (("training={checkpoint_every:500}",), 500),
        (("experiment=often",), 500),
        (("config_file=configs/experiment/often.yaml",), 500),
        (("experiment=often", "~training.checkpoint_every"), None),
    ],
)
def test_an_adapter_saves_by_steps_if_that_was_set_whatever_the_value(project, plan, lines, every):
    project.write("configs/experiment/often.yaml", "training: {checkpoint_every: 500}")
    project.write("configs/config.yaml", "defaults: [snaplaunch]")
    run = store(project, plan(PLAIN, NO_CLONE, *lines))
    assert run.record("job.json")["script"]["adapter"]["checkpoint_every"] == every
    assert plan(f"resume={run.name}").runs[0].spec.script.adapter.checkpoint_every == every


def test_a_projects_own_app_config_does_not_make_a_script_a_hydra_application(project, plan):
    project.write("app_config.yaml", "a: 1")
    run = store(project, plan(PLAIN, NO_CLONE, "--", "--sizes", "1,2"))
    assert arguments(plan(f"resume={run.name}", "--", "--sizes", "1,2"))[1:] == ["--sizes", "1,2"]


def test_any_exit_after_a_request_to_stop_is_an_interruption(project):
    project.write(
        "polite.py", "import signal, sys\nsignal.signal(15, lambda *_: sys.exit(0))\nimport plain"
    )
    project.commit()
    project.set("hold")
    launch = project.start("script=polite.py")
    project.run().wait_started()
    launch.send_signal(signal.SIGTERM)
    project.finish(launch, 143)
    assert project.run().status["state"] == "interrupted"


def test_a_launch_from_inside_a_run_is_a_run_of_its_own(project):
    inner = [*project.program, "launch", PLAIN, "exp_suffix=inner", "procs_per_node=2"]
    project.write(
        "outer.py",
        f"import subprocess\nsubprocess.run({inner}, cwd={str(project.path)!r}, check=True)",
    )
    project.commit()
    project.launch("script=outer.py")
    run = project.run("inner")
    assert sorted(seen["env"]["RANK"] for seen in run.seen) == ["0", "1"]
    assert all(
        str(project.run().path) not in value
        for value in run.seen[0]["env"].values()
        if value != run.seen[0]["env"].get("OLDPWD")
    )


def test_a_script_from_a_subfolder_finds_its_data_by_following_the_advice(project):
    project.write(".gitignore", "data\n")
    project.write("sub/data/words.txt", "found")
    project.write("sub/small.yaml", "too")
    code = "import sys\nprint(open('./data/words.txt').read(), open(sys.argv[1]).read())"
    folder = project.write("sub/train.py", code).parent
    project.commit()
    lines = ["script=train.py", "script_args=small.yaml", "overwrite=true"]
    assert "add script_dir=sub." in project.launch(*lines, cwd=folder, code=1).err
    link = "env.symlinks_to_create=[sub/data]"
    assert link in project.launch(*lines, "script_dir=sub", cwd=folder, code=1).out
    assert "found too" in project.launch(*lines[:2], "resume=latest", link, cwd=folder).out
    assert "not a folder of the release" in project.refused("script=sub/train.py", "script_dir=x")


def test_a_missing_file_is_recognized_in_a_librarys_own_words(project):
    project.write(".gitignore", "data\n")
    project.write("data/a.csv")
    project.write("job.py", "raise FileNotFoundError('Unable to find data/a.csv.')")
    project.commit()
    assert "env.symlinks_to_create=[data]" in project.launch("script=job.py", code=1).out


@pytest.mark.parametrize("given", ["script_args=--lr ${training.lr}", "script_args=[--lr,0.01]"])
def test_what_follows_two_dashes_goes_to_the_script_as_it_is(project, plan, given):
    words = ["-m", "--", "a b", "${training.lr}", "x=1,2", "it's", "", "\\${x}", "./toy.py"]
    project.set("fail_--lr")
    project.launch(PLAIN, NO_CLONE, given, "--", *words, code=1)
    resumed = arguments(plan(PLAIN, "resume=latest", "--", *words))
    assert project.run().seen[0]["argv"] == resumed[1:] == ["--lr", "0.01", *words]
    assert "keeps its arguments" in project.refused(PLAIN, "resume=latest", "--", "other")
    assert "Name one with script=" in project.refused("--", "word")


CHAIN = ("slurm=true", "job_sequence_length=2", "print_only=true")
OWN_CHECKPOINTS = ("script_checkpoint=out/*.pt", "script_resume_args={checkpoint}")


@pytest.mark.parametrize(
    ("lines", "note"),
    [
        ((PLAIN, *CHAIN), "Each link runs the script from its top"),
        ((PLAIN, "slurm=true", "executor=submitit", "print_only=true"), "from its top"),
        ((PLAIN, "init_from=toy.py"), "must read $SNAPLAUNCH_INIT_FROM"),
        (("script=job.sh", "procs_per_node=2"), "Each rank runs all of job.sh"),
        ((PLAIN, "slurm=true", "print_only=true"), None),
        ((PLAIN, *CHAIN, "init_from=toy.py", *OWN_CHECKPOINTS), None),
        (CHAIN, None),
    ],
)
def test_a_launch_says_what_it_leaves_to_the_script(project, plan, lines, note):
    project.write("job.sh", "python plain.py")
    planned = plan(*lines)
    assert [note in text for text in planned.notes] == ([True] if note else [])
    assert planned.warnings == []


def test_a_key_that_reaches_no_argument_is_named_with_the_form_that_does(project, plan):
    shutil.rmtree(project.path / "configs")
    for_the_adapter = ("training.checkpoint_every=2", "training.deterministic=true")
    (note,) = plan(PLAIN, "training.lr=3", *for_the_adapter).notes
    passed = plan(PLAIN, *shlex.split(note.rpartition("like this: ")[2]))
    assert (arguments(passed), passed.notes) == (["plain.py", "training.lr=3"], [])
    (note,) = plan(PLAIN, "-m", "training.lr=1,2").notes
    swept = plan(PLAIN, "-m", *shlex.split(note.rpartition("like this: ")[2])).runs
    assert [run.spec.arguments[1] for run in swept] == ["training.lr=1", "training.lr=2"]
    shown = project.launch(PLAIN, "+api_key=swordfish", "print_only=true").text
    assert ("api_key will not reach" in shown, "swordfish" in shown) == (True, False)
