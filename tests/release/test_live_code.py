"""A run sees the code and packages of its launch by whatever path it reaches them, or it stops."""

import os
import shutil
import subprocess
import sys

import pytest

from snaplaunch.environments import clones
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE
from tests.release.environments import Environment

FAILS_ONCE = "\nimport os; raise SystemExit(os.environ['SNAPLAUNCH_ATTEMPT'] == '0')\n"
AGAIN = "resume=latest"
WAYS = {
    "cd": "#!/bin/bash\ncd {live}\n. ./settings.sh; echo saw $A\npython train.py",
    "cd in sh": "#!/bin/sh\ncd {live}/conf || exit\ncat a.txt; cd ..; python train.py",
    "computed cd": "#!/bin/bash\nbash -uc 'pushd \"$LIVE\"/conf; cat a.txt'; python train.py",
    "whole paths": "#!/bin/bash\n. {live}/settings.sh; echo saw $A\npython -u {live}/train.py x",
    "computed script": '#!/bin/sh\npython "$LIVE/train.py"',
    "another PYTHONPATH": '#!/bin/sh\nPYTHONPATH="$LIVE" python -c "import train"',
    "isolated": '#!/bin/sh\npython -I "$LIVE/train.py"',
    "open": '#!/bin/sh\npython -c \'import os, pathlib; os.chdir(os.environ["LIVE"]); '
    'print(open("conf/a.txt").read(), pathlib.Path("conf/a.txt").resolve().read_text())\'\n'
    "python train.py",
}
READS = {"cd": 2, "cd in sh": 2, "computed cd": 2, "whole paths": 2, "open": 3}  # otherwise 1


def write_version(project, version):
    project.write("train.py", f"print('saw {version}')")
    project.write("conf/a.txt", f"saw {version}\n")
    project.write("settings.sh", f"A={version}\n")


@pytest.mark.parametrize("way", WAYS)
def test_a_script_that_names_the_checkout_gets_the_frozen_files(project, way):
    write_version(project, "old")
    project.write("job.sh", WAYS[way].replace("{live}", str(project.path)))
    project.commit()
    project.env["LIVE"] = str(project.path)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as gate:
        launch = project.start("script=job.sh", f"wait_for={gate.pid}")
        project.run()
        write_version(project, "new")
    output = project.finish(launch)
    assert (output.count("saw old"), output.count("saw new")) == (READS.get(way, 1), 0)


def test_a_live_file_that_the_run_has_written_or_that_is_not_released_is_read_as_it_is(project):
    project.write("best.txt", "frozen")
    project.write(".gitignore", "data\n")
    project.write("data/x.txt", "data")
    best, data = (repr(str(project.path / name)) for name in ("best.txt", "data/x.txt"))
    text = f"import pickle\nprint('saw', open({best}).read(), open({data}).read())\n"
    text += f"assert pickle.loads(pickle.dumps(open)) is open\nopen({best}, 'w').write('mine')"
    project.write("job.py", text + FAILS_ONCE)
    project.commit()
    assert "saw frozen data" in project.launch("script=job.py", NO_CLONE, code=1).out
    assert "saw mine data" in project.launch("script=job.py", AGAIN).out


@pytest.mark.parametrize("is_on_pythonpath", [True, False])
@pytest.mark.sampled("False")
def test_a_changed_library_stops_the_run_until_it_is_put_back_or_accepted(
    project, tmp_path, is_on_pythonpath
):
    (folder := tmp_path / "lib").mkdir()
    for name in ("used", "unused"):
        (folder / f"{name}.py").write_text("SCALE = 1")
    project.env |= {"PYTHONPATH": str(folder)} if is_on_pythonpath else {}
    text = f"import os, sys; sys.path.append({str(folder)!r}); import used\n"
    project.write("job.py", text + "print('saw', used.SCALE); sys.exit(used.SCALE == 1)")
    project.commit()
    project.launch("script=job.py", NO_CLONE, code=1)
    run = project.run()
    for name in ("used", "unused"):
        (folder / f"{name}.py").write_text("SCALE = 1000")
    stopped = project.launch(f"resume={run.name}", code=1).out
    assert (run.status["failure"]["kind"], "saw" in stopped) == ("mismatch", False)
    for text in (run.status["failure"]["message"], project.call("verify", run.name, code=1).out):
        assert (f"{folder}/used.py" in text, "unused" in text) == (True, False)

    (folder / "used.py").write_text("SCALE = 1")
    assert "saw 1\n" in project.launch(f"resume={run.name}", code=1).out
    assert (run.status["failure"]["kind"], run.status["inexact"]) == ("error", False)
    (folder / "used.py").write_text("SCALE = 1000")
    assert "training.on_mismatch=continue" in stopped
    assert "saw 1000" in project.launch(f"resume={run.name}", "training.on_mismatch=continue").out
    assert run.status["inexact"]
    assert f"since its launch: {folder}/used.py" in project.call("status", run.name).out


def test_a_library_that_changes_before_the_first_attempt_stops_it(project, tmp_path):
    (library := tmp_path / "used.py").write_text("")
    project.write("job.py", "import used")
    project.commit()
    keys = ("script=job.py", f'env.before_train_commands=["echo 1 >{library}"]')
    project.launch(
        *keys, env={"PYTHONPATH": str(tmp_path), "PATH": project.path_with_python}, code=1
    )
    assert project.run().status["failure"]["kind"] == "mismatch"


@pytest.fixture
def venv(project, tmp_path):
    (tmp_path / "envs").mkdir()
    project.write("job.py", f"import probe_lib; print('saw', probe_lib.VERSION){FAILS_ONCE}")
    project.write("asks.py", f"import importlib.util as u; u.find_spec('probe_lib'){FAILS_ONCE}")
    venv = Environment(tmp_path / "envs/ml")
    project.write("job.sh", f"#!/bin/bash\nsource {venv.path}/bin/activate\npython job.py")
    project.commit()
    venv.key = f"env.python_bin={venv.python}"
    return venv


@pytest.mark.parametrize("script", ["script=job.py", "script=job.sh"])
def test_by_default_an_upgrade_does_not_reach_a_run(project, venv, script):
    first = project.launch(script, venv.key, code=1)
    assert ("Freezing the packages" in first.out, "warning" in first.text) == (True, False)
    venv.install(2)
    assert "saw 1" in project.launch(script, AGAIN).out
    assert project.run().status["changed_packages"] == []


def test_without_a_clone_only_a_package_that_is_imported_is_a_mismatch(project, venv):
    for script in ("job", "asks"):
        keys = (f"script={script}.py", f"exp_suffix={script}", "env.freeze_packages=false")
        project.launch(*keys, venv.key, code=1)
    venv.install(2)
    project.launch(f"resume={project.run('asks').name}")
    run = project.run("job")
    assert "saw" not in project.launch(f"resume={run.name}", code=1).out
    assert run.status["failure"]["kind"] == "mismatch"
    assert "probe-lib 1.0 -> 2.0" in run.status["failure"]["message"]
    venv.install(1)
    assert "saw 1" in project.launch(f"resume={run.name}").out


def test_a_chain_does_not_retry_a_mismatch(project, venv, cluster):
    project.launch("script=job.py", venv.key, "env.freeze_packages=false", code=1)
    venv.install(2)
    project.launch("script=job.py", AGAIN, "slurm=true", "job_sequence_length=3")
    run = project.run()
    run.wait_for(lambda: not cluster.queue(), "the chain has ended")
    assert [attempt["failure"]["kind"] for attempt in run.attempts] == ["error", "mismatch"]


@pytest.mark.parametrize("freezes", ["auto", "false"])
def test_a_missing_package_is_installed_and_the_run_resumed(project, venv, freezes):
    for path in venv.module.parent.glob("probe_lib*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    failed = project.launch("script=job.py", venv.key, f"env.freeze_packages={freezes}", code=1)
    assert "Install that package" in failed.out
    venv.install(1)
    assert "saw 1" in project.follow(project.call("status", project.run().name).out).out
    assert not project.run().status["inexact"]


def test_a_run_whose_clone_is_gone_goes_on_with_packages_that_are_still_the_same(project, venv):
    project.launch("script=job.py", venv.key, code=1)
    shutil.rmtree(venv.path.parent / clones.STORE)
    venv.install(2)
    project.launch("script=job.py", AGAIN, code=1)
    assert project.run().status["failure"]["kind"] == "mismatch"
    shutil.rmtree(venv.path.parent / clones.STORE)
    venv.install(1)
    assert "saw 1" in project.launch("script=job.py", AGAIN).out


def test_where_there_can_be_no_clone_the_launch_goes_on_and_says_so_once(project, venv):
    base = f"env.python_bin={os.path.realpath(sys.executable)}"
    assert project.launch(PLAIN, base, "-m", "training.lr=1,2").text.count("not frozen") == 1
    (venv.module.parent / "~robe_lib").mkdir()  # as while pip is at work
    busy = project.launch("script=job.py", venv.key, code=1)
    assert (busy.text.count("were not frozen"), "saw 1" in busy.out) == (1, True)


def test_nothing_that_the_launch_itself_sets_up_or_that_is_no_code_is_a_change(project, venv):
    (log := venv.path / "notes.log").write_text("1")
    project.launch("script=job.py", venv.key, code=1)
    log.write_text("12")
    assert "saw 1" in project.launch("script=job.py", AGAIN).out
    theirs = f"env.variables.PYTHONPATH={venv.module.parent}"
    assert "saw 1" in project.launch("script=job.py", theirs, "exp_suffix=path", code=1).out


@pytest.mark.parametrize(
    "text",
    [
        "P={live}; source $P/env/bin/activate; export PYTHONPATH=$P; python $P/job.py",
        "cd {live}; source env/bin/activate; A=1 PYTHONPATH=. python job.py | tee logs/out",
        "cd {live} && env/bin/python job.py",
    ],
)
def test_an_sbatch_script_with_an_environment_in_the_project(project, text):
    project.write(".gitignore", "env\n*.whl\nlogs\n")
    venv = Environment(project.path / "env")
    (project.path / "logs").mkdir()
    code = "import probe_lib; print('saw', probe_lib.VERSION, '{}')" + FAILS_ONCE
    project.write("job.py", code.format("old"))
    project.write("job.sh", "set -eo pipefail\n" + text.format(live=project.path))
    project.commit()
    assert (
        "saw 1 old" in project.launch("script=job.sh", f"env.python_bin={venv.python}", code=1).out
    )
    project.write("job.py", code.format("new"))
    venv.install(2)
    assert "saw 1 old" in project.launch("script=job.sh", AGAIN).out


def test_a_shell_script_writes_to_the_checkouts_own_file(project):
    table = project.write("table.csv", "a\n")
    project.write("job.sh", f"echo b >> {table}; cat {table}")
    project.commit()
    assert "a\nb\n" in project.launch("script=job.sh").out
    assert table.read_text() == "a\nb\n"
    project.call("verify", project.run().name)


def test_an_environment_that_only_the_script_knows_is_watched(project, venv):
    assert "saw 1" in project.launch("script=job.sh", code=1).out
    venv.install(2)
    project.launch("script=job.sh", AGAIN, code=1)
    assert project.run().status["failure"]["kind"] == "mismatch"


def test_a_library_may_move_but_not_be_swapped(project, tmp_path):
    project.write("job.py", "import used; raise SystemExit(1)")
    project.commit()
    for folder, text in {"a": "1", "b": "1", "c": "2"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "used.py").write_text(text)
    for folder in "abc":
        project.launch(
            "script=job.py", NO_CLONE, AGAIN, env={"PYTHONPATH": str(tmp_path / folder)}, code=1
        )
    assert [attempt["failure"]["kind"] for attempt in project.run().attempts] == [
        "error",
        "error",
        "mismatch",
    ]


def test_a_version_that_came_with_a_missing_package_can_be_put_back(project, venv):
    project.write("job.py", "import probe_lib; open('output/x', 'w'); import extra")
    project.commit()
    project.launch("script=job.py", venv.key, code=1)
    (venv.module.parent / "extra.py").touch()
    venv.install(2)
    assert "Put back" in project.launch("script=job.py", AGAIN, code=1).out
    venv.install(1)
    project.launch("script=job.py", AGAIN)
