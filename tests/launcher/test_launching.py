import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from tests.cluster import wait_until
from tests.harness import PLAIN, ROOT, RunFolder
from tests.launcher.stored import store


def on_terminal(project, answer, *arguments, after="", pause=0):
    """Launch on a terminal, and type `answer` `pause` seconds after the prompt `after`."""
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        ["setsid", "--ctty", *project.program, "launch", *arguments],
        cwd=project.path,
        env=project.env,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    output = b""
    with open(ours, "r+b", buffering=0) as terminal, suppress(OSError):  # once it has closed
        while after.encode() not in output:
            output += terminal.read(4096)
        time.sleep(pause)
        terminal.write(answer.encode())
        while block := terminal.read(4096):
            output += block
    return process.wait(), output.decode()


def test_a_launch_freezes_the_code_and_runs_it_in_the_run_folder(project):
    project.write("data/big.bin", "shared")
    project.write("toy.py", "# edited")
    before = project.listing()
    project.launch(
        PLAIN,
        "env.symlinks_to_create=[data]",
        "ignore_uncommitted_changes=true",
        env={"TOKEN": "hunter2"},
    )
    run = project.run()
    frozen = run.path / "toy.py"
    assert frozen.read_text() == "# edited"
    assert (frozen.stat().st_mode & 0o222, frozen.stat().st_nlink) == (0, 1)
    assert (run.path / "data").readlink() == project.path / "data"
    assert "+# edited" in (run.path / ".snaplaunch/uncommitted.diff").read_text()
    assert run.record("release.json")["commit"].startswith(run.config["git_hash"])
    assert (run.seen[0]["cwd"], run.seen[0]["env"]["TOKEN"]) == (str(run.path), "hunter2")
    assert "plain script says hello" in (run.path / "local_0.log").read_text()
    assert run.status["state"] == "finished"
    after = project.listing()
    assert {path: after[path] for path in after if "experiments" not in path.parts} == before
    ours = (path for path in run.path.rglob("*") if path.is_file() and path.name != "seen.jsonl")
    assert not any(b"hunter2" in path.read_bytes() for path in ours)


def test_print_only_shows_the_plan_and_writes_nothing(project):
    project.write("new.py")
    before = project.listing()
    script = [sys.executable, ROOT / "src/infra/launch.py", "print_only=true"]
    shown = subprocess.check_output(script, cwd=project.path, env=project.env, text=True)
    assert project.listing() == before
    for part in (
        "experiments/points_net_default-",
        "Release: 6 files",
        "training_cmd.sh",
        "-m snaplaunch.training",
        "uncommitted",
    ):
        assert part in shown


def test_help_and_cfg_show_the_groups_and_the_keys(project):
    assert "model: convnet, gpt, net" in project.launch("--help").out
    assert "lr: 0.5\n" in project.launch("training.lr=0.5", "--cfg", "job").out
    assert (
        "experiment_name: points_net_default\n" in project.launch("--cfg", "job", "--resolve").out
    )


def test_without_a_terminal_both_questions_are_refusals_with_ways_out(project, plan):
    store(project, plan(PLAIN))
    project.write("toy.py", "# edited")
    refusal = project.refused(PLAIN)
    for part in ("resume=latest", "overwrite=true", "toy.py", "ignore_uncommitted_changes=true"):
        assert part in refusal


def test_on_a_terminal_the_questions_are_asked(project):
    project.write("toy.py", "# edited")
    code, output = on_terminal(project, "n\n", PLAIN)
    assert (code, "[y/N]" in output, (project.path / "experiments").exists()) == (2, True, False)
    assert on_terminal(project, "y\n", PLAIN)[0] == 0
    assert on_terminal(project, "y\ny\n", PLAIN)[0] == 0
    assert len(list(project.path.glob("experiments/.trash/*"))) == 1


@pytest.mark.slow
def test_on_a_terminal_there_is_a_progress_bar_which_stays_out_of_the_log(project):
    project.set("pace", 0.05)
    code, output = on_terminal(project, "")
    assert (code, "█" in output, "Finished at step 20" in output) == (0, True, True)
    assert "█" not in project.run().log


def test_overwrite_moves_the_old_run_to_the_trash_and_adopts_no_output(project, tmp_path):
    lines = [PLAIN, f"env.symlink_output={tmp_path}/scratch", "overwrite=true"]
    project.launch(*lines)
    project.launch(*lines)
    (old,) = project.path.glob("experiments/.trash/*")
    outputs = {(folder / "output").resolve() for folder in (old, project.run().path)}
    assert outputs == set(tmp_path.glob("scratch/*"))
    assert len(outputs) == 2
    assert len(RunFolder(project, old).seen) == len(project.run().seen) == 1


def test_a_live_run_is_neither_overwritten_nor_resumed_nor_started_by_hand(project):
    project.set("hold")
    launch = project.start(PLAIN)
    run = project.run()
    run.wait_started()
    assert "is running" in project.refused(PLAIN, "overwrite=true")
    assert "is running" in project.refused(PLAIN, "resume=latest")
    assert (
        subprocess.run([run.path / "training_cmd.sh"], env=project.env, check=False).returncode == 2
    )
    project.unset("hold")
    project.finish(launch)
    assert len(run.seen) == 1


def test_a_folder_that_is_no_run_is_never_overwritten(project):
    assert "is not a run" in project.refused(PLAIN, "project_release_dir=configs", "overwrite=true")


def test_of_two_launches_at_once_only_one_gets_the_folder(project):
    project.set("hold")
    launches = [project.start(PLAIN) for _ in range(2)]
    wait_until(lambda: 2 in [launch.poll() for launch in launches], "one is refused")
    project.unset("hold")
    assert sorted(launch.wait() for launch in launches) == [0, 2]
    assert len(project.run().seen) == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_launch_that_is_killed_while_freezing_leaves_no_run(project, number):
    with project.write("big.bin").open("wb") as file:
        file.truncate(900_000_000)
    launch = project.start(PLAIN, "ignore_uncommitted_changes=true")
    wait_until(lambda: list(project.path.glob("experiments/.partial-*/big.bin")), "it copies")
    launch.send_signal(number)
    launch.wait()
    assert project.statuses() == []
    (project.path / "big.bin").unlink()
    project.launch(PLAIN)
    assert set(os.listdir(project.path / "experiments")) == {".gitignore", project.run().name}


def test_the_environment_reaches_the_ranks(project):
    commands = (
        "env.before_train_commands=['export LOADED=\"a b\"', 'echo loading', "
        "'PATH=$PYTHON_HOME:$PATH']"
    )
    caller = {"MKL_NUM_THREADS": "7", "PYTHON_HOME": os.path.dirname(sys.executable)}
    project.launch(
        PLAIN,
        "procs_per_node=2",
        commands,
        "env.variables.MINE=1.10",
        "env.torch_extensions_dir=/ext",
        env=caller,
    )
    run = project.run()
    first, second = sorted((seen["env"] for seen in run.seen), key=lambda env: env["RANK"])
    share = str(max(1, len(os.sched_getaffinity(0)) // 2))
    expected = {
        "LOADED": "a b",
        "MINE": "1.10",
        "MKL_NUM_THREADS": "7",
        "TORCH_EXTENSIONS_DIR": "/ext",
    }
    expected |= dict.fromkeys(
        [
            "OMP_NUM_THREADS",
            "OPENBLAS_NUM_THREADS",
            "VECLIB_MAXIMUM_THREADS",
            "NUMEXPR_NUM_THREADS",
        ],
        share,
    )
    expected |= {
        "TOKENIZERS_PARALLELISM": "false",
        "RANK": "1",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "2",
    }
    expected |= {
        "SNAPLAUNCH_CONFIG": str(run.path / "experiment_config.yaml"),
        "MASTER_PORT": first["MASTER_PORT"],
    }
    assert second.items() >= expected.items()
    assert run.seen[0]["python"] == f"{caller['PYTHON_HOME']}/python"
    assert "loading" in run.log


def test_the_callers_extensions_folder_wins(project):
    project.launch(PLAIN, "env.torch_extensions_dir=/ext", env={"TORCH_EXTENSIONS_DIR": "/mine"})
    assert project.run().seen[0]["env"]["TORCH_EXTENSIONS_DIR"] == "/mine"


@pytest.mark.parametrize("command", ["module load nothing", "exit 3"])
def test_a_failing_command_before_training_fails_the_run(project, command):
    project.launch(PLAIN, f"env.before_train_commands=['{command}', 'touch never']", code=1)
    run = project.run()
    assert run.status["failure"]["kind"] == "setup"
    assert command in run.status["failure"]["message"]
    assert (run.seen, (run.path / "never").exists()) == ([], False)


def test_training_cmd_continues_a_run_whose_folder_was_moved(project, tmp_path):
    project.set("fail_x")
    project.launch(PLAIN, "script_args=x", code=1)
    project.unset("fail_x")
    moved = RunFolder(project, project.run().path.rename(tmp_path / "moved run"))
    shutil.rmtree(project.path)
    subprocess.run(["./training_cmd.sh"], cwd=moved.path, env=project.env, check=True)
    assert [attempt["outcome"] for attempt in moved.attempts] == ["failed", "finished"]
    assert moved.seen[1]["env"]["SNAPLAUNCH_OUTPUT_DIR"] == str(moved.output)


def test_quiet_says_nothing_but_the_end(project):
    assert project.launch(PLAIN, "quiet=true").text.startswith("Finished")


def test_an_ascii_locale_can_launch_a_config_with_other_letters(project):
    project.write("names.yaml", "script_args: Zoë\n")
    project.commit()
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    project.launch(PLAIN, "config_file=names.yaml", env=ascii_only)
    assert project.run().config["script_args"] == "Zoë"
    assert project.run().status["state"] == "finished"
