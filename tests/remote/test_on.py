"""`--on`, through a real sshd."""

import json
import os
import pty
import re
import select
import shlex
import signal
import subprocess

import pytest

from tests.backends.test_chain import drain
from tests.cluster import wait_until
from tests.harness import PLAIN, git
from tests.sshd import ACTIVATE, SHELLS

EDITED = ("launch", PLAIN, "ignore_uncommitted_changes=true")
ODD = ["a b", "$HOME", "it's", '"q"', "!!", "*", "2>&1", "`id`", "é\n€", "", "\\", "~"]


def frozen(run):
    hashes = run.record("release.json")["hashes"]
    return {name: value for name, value in hashes.items() if not name.startswith(".snaplaunch")}


class Terminal:
    """A command in a terminal of its own."""

    def __init__(self, project, *arguments):
        self._ours, theirs = pty.openpty()
        self.text = ""
        command = ["setsid", "--ctty", *project.program, *arguments]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        env = project.env | {"TERM": "xterm"}
        self.process = subprocess.Popen(command, cwd=project.path, env=env, **streams)
        os.close(theirs)

    def read(self):
        try:
            while select.select([self._ours], [], [], 0)[0]:
                self.text += os.read(self._ours, 1 << 16).decode(errors="replace")
        except OSError:  # it has ended
            pass
        return self.text

    def type_after(self, prompt, keys):
        wait_until(lambda: prompt in self.read(), f"it says {prompt}", 90)
        os.write(self._ours, keys)

    def finish(self):
        wait_until(lambda: self.read() is None or self.process.poll() is not None, "it ends", 90)
        self.read()
        return self.process.returncode

    def close(self):
        os.close(self._ours)


@pytest.mark.parametrize("shell", SHELLS)
def test_arguments_arrive_as_typed_past_banners_with_one_login(site, project, shell):
    site.add(shell)
    output = site.call("launch", PLAIN, "--", *ODD, env={"LAPTOPS_OWN": "1"}).out
    (run,) = site.runs
    assert run.seen[0]["argv"] == ODD
    assert "LAPTOPS_OWN" not in run.seen[0]["env"]
    assert not re.search("Welcome|Quota|activated", output)
    (status,) = json.loads(site.call("status", "--json").out)
    assert status["state"] == "finished"
    assert site.node.log.count("Accepted publickey") == 2  # the jump host's, and the login node's
    assert site.call("exec", run.name, "--", "sh", "-c", "exit 7", code=7).out == ""


def test_what_is_frozen_there_is_what_is_here(site, project, tmp_path):
    library = tmp_path / "library"
    library.mkdir()
    (library / "part.py").write_text("x = 1\n")
    git(library, "init", "-q")
    git(library, "add", ".")
    git(library, "commit", "-qm", "part")
    git(project.path, "submodule", "add", "-q", str(library), "vendor")
    project.write(".gitignore", "data/\n")
    project.write(".gitattributes", "*.txt text eol=lf\n")
    project.write("gone.py")
    project.write("becomes_a_folder")
    project.commit()
    site.add()
    (site.mirror / "data").mkdir()
    (site.mirror / "data/big.bin").write_text("only there")
    (site.mirror / "scratch.py").write_text("only there")
    for name in ("gone.py", "becomes_a_folder"):
        (project.path / name).unlink()
    project.write("becomes_a_folder/inner.py")
    project.write("later.py")
    commit = project.commit()
    project.write("vendor/part.py", "x = 2\n")
    project.write("new ü.txt", b"one\r\ntwo\r\n")
    project.write("run.sh", "true").chmod(0o700)
    (project.path / "alias.py").symlink_to("toy.py")
    (project.path / "outside.py").symlink_to(library / "part.py")
    for name in (".env", "data/small.bin"):
        project.write(name, "only here")

    assert "uncommitted changes" in site.call("launch", PLAIN, code=2).err
    site.call(*EDITED)
    project.call(*EDITED)
    (there,), here = site.runs, project.run()
    assert (
        there.name
        == here.name
        == f"script_plain_default-{commit}".replace("script_plain", "points_net")
    )
    assert frozen(there) == frozen(here)
    assert there.record("release.json")["uncommitted"] == here.record("release.json")["uncommitted"]
    assert (there.path / "run.sh").stat().st_mode & 0o777 == 0o500
    assert git(site.mirror, "log", "--format=%H") == git(project.path, "log", "--format=%H")
    assert not {"gone.py", ".env"} & set(os.listdir(site.mirror))
    assert os.listdir(site.mirror / "data") == ["big.bin"]
    assert (site.mirror / "scratch.py").exists()


def test_an_edit_that_was_made_there_is_never_lost(site, project):
    project.write("notes.py", "first")
    site.add()
    for name in ("toy.py", "notes.py"):
        (site.mirror / name).write_text("# a hot fix")
    (project.path / "notes.py").unlink()
    assert "made or edited" in site.call("launch", PLAIN, code=2).err
    assert not site.runs
    project.write("toy.py", "# a hot fix")
    site.call(*EDITED)
    assert (site.mirror / "notes.py").read_text() == "# a hot fix"
    assert "notes.py" not in frozen(site.runs[0])


def test_a_clone_that_is_there_keeps_its_commits_and_another_project_is_refused(site, project):
    clone, other = site.node.home() / "clone", site.node.home() / "other"
    git(project.path, "clone", "-q", ".", str(clone))
    git(project.path, "init", "-q", str(other))
    for folder in (clone, other):
        (folder / "theirs.py").write_text("")
        git(folder, "add", ".")
        git(folder, "commit", "-qm", "theirs")
    assert "no commit in common" in site.add(folder="other", code=2).err
    assert (other / "theirs.py").exists()
    site.add(folder="clone")
    assert git(clone, "rev-parse", "HEAD") == git(project.path, "rev-parse", "HEAD")
    assert "theirs" in git(clone, "log", "--branches", "--format=%s")


def test_a_shallow_checkout_is_mirrored(site, project):
    deep = project.path.rename(project.path.with_name("deep"))
    git(deep, "clone", "-q", "--depth=1", f"file://{deep}", str(project.path))
    site.add()
    site.call("launch", PLAIN)
    assert git(site.mirror, "log", "--format=%H") == git(project.path, "rev-parse", "HEAD")


def test_of_two_launches_that_race_the_overtaken_one_is_refused(site, project):
    site.add()
    held = project.control / "held"
    wait = f"touch {held}; while [ -e {held} ]; do sleep 0.05; done"
    site.wrap("env", f"[[ $* == *exp_suffix=first* ]] && {{ {wait}; }}")
    first = site.start("launch", PLAIN, "exp_suffix=first")
    wait_until(held.exists, "its files have been sent", 60)
    project.write("toy.py", "# another version")
    site.call(*EDITED)
    held.unlink()
    assert "Another command has sent other files" in project.finish(first, 2)
    assert len(site.runs) == 1


def test_ctrl_c_passes_through_and_the_advice_has_on(site, project):
    site.add()
    project.set("hold")
    launch = site.start("launch", PLAIN)
    wait_until(lambda: site.runs and site.runs[0].seen, "it runs", 60)
    os.killpg(launch.pid, signal.SIGINT)
    told = project.finish(launch, 130)
    assert "--on" not in site.runs[0].log
    project.unset("hold")
    assert "Continue it with: snaplaunch --on big launch resume=" in told
    project.follow(site.call("logs").out)
    assert site.runs[0].attempts[-1]["outcome"] == "finished"


def test_only_a_misplaced_on_is_told_where_it_belongs(project):
    assert "Put it before the command" in project.call("status", "--on=big", code=2).err
    assert project.call("status", "--once", code=2).err.endswith("there is no option --once.\n")


def test_in_a_terminal_questions_and_ctrl_c_pass_through(site, project):
    site.add("tcsh")
    project.set("hold")
    project.write("new.py")
    terminal = Terminal(project, "--on", "big", "launch", PLAIN)
    terminal.type_after("[y/N]", b"y\r")
    terminal.type_after("says hello", b"\x03")
    assert terminal.finish() == 130
    assert "Welcome" not in terminal.text
    assert site.runs[0].attempts[0]["reason"] == "SIGINT"


STAGES = {
    "the mirror is updated": ("git", "[[ $1 == index-pack ]] && cut_here"),
    "the command starts": ("env", "[[ $* == *snaplaunch\\ launch* ]] && cut_here"),
    "the code is frozen": ("git", "[[ $* == *read-tree* ]] && cut_here"),
    "before sbatch": ("sbatch", "[[ $* == *--hold* ]] && cut_here"),
    "after sbatch": ("sbatch", '[[ $* == *--hold* ]] && { "$real" "$@"; cut_here; exit; }'),
    "the jobs are released": ("scontrol", "[[ $1 == release ]] && cut_here"),
}


@pytest.mark.parametrize("has_terminal", [False, True], ids=["piped", "terminal"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.sampled("(frozen|after sbatch)-terminal|mirror.*piped|before sbatch-piped")
def test_a_cut_connection_leaves_one_whole_run_or_none(site, project, cluster, stage, has_terminal):
    site.add()
    project.write("new.py")
    project.commit()
    at, done = project.control / "at", project.control / "cut"
    program, line = STAGES[stage]
    wait = f"[ -e {done} ] || touch {at}; until [ -e {done} ]; do sleep 0.05; done"
    site.wrap(program, f"cut_here() {{ {wait}; }}\n{line}")
    launch = ("launch", PLAIN, "slurm=true", "job_sequence_length=2")
    terminal = Terminal(project, "--on", "big", *launch) if has_terminal else None
    process = terminal.process if terminal else site.start(*launch)
    wait_until(at.exists, stage, 90)
    site.node.cut()
    code = terminal.finish() if terminal else process.wait()
    told = terminal.text if terminal else process.log.read_text()
    done.touch()
    if "mirror" in stage:
        assert (code, "was lost. Try again" in told) == (2, True)
    else:
        assert (code, "It is unknown whether `launch` took effect" in told) == (255, True)
    wait_until(lambda: not project.processes("launch"), "it is over")
    if code == 255:
        project.follow(told.replace("\r", ""))
    site.call(*launch, "resume=latest")
    drain(cluster)
    (run,) = site.runs
    assert [attempt["outcome"] for attempt in run.attempts] == ["finished"]
    assert len(run.record("history.json")["submissions"]) == 1
    assert not list(site.mirror.glob("experiments/.partial*"))


def test_remote_add_says_what_is_missing(site, project):
    told = project.call("remote", "add", "big", "bash:vit", code=2).err
    assert "snaplaunch is not on the PATH" in told
    assert project.call("remote", "list").out == ""
    advised = shlex.split(re.findall(r"Then: snaplaunch (.*)", told)[0])
    assert "has failed" in project.call(*advised, code=2).err
    (folder := site.node.home() / "vit/.venv/bin").mkdir(parents=True)
    (folder / "activate").write_text(ACTIVATE)
    project.call(*advised)
    assert project.call("remote", "list").out.startswith("big  bash:vit")
    assert "Did you mean big" in project.call("--on", "bug", "status", code=2).err
    assert "before the command" in project.call("status", "--on", "big", code=2).err
    project.call("remote", "remove", "big")
    assert "remote add big" in site.call("status", code=2).err
    for place in ("bash", "bash:", "bash:~", "bash:/", "-x:vit"):
        assert "as for scp" in project.call("remote", "add", "big", "--", place, code=2).err


def test_a_host_that_does_not_answer_is_named(site, project):
    site.add()
    (site.node.folder / "key.pub").write_text("")
    site.node.cut()
    for command in ("status", "launch"):
        assert "ssh got no answer from big. Try: ssh bash" in site.call(command, code=2).err


def test_a_refusal_names_the_files_that_only_this_machine_has(site, project):
    project.write(".gitignore", "env/\n")
    project.commit()
    project.write("configs/env/site.yaml", "# @package _global_\nexp_suffix: site\n")
    project.write(".env")
    site.add()
    told = site.call("launch", PLAIN, "env=site", code=2).err
    git(project.path, *shlex.split(re.search(r"To send it: git (.*)", told)[1]))
    assert (
        "Not sent, as untracked files that may hold keys: .env"
        in site.call(*EDITED, "env=site").err
    )
    told = site.call("launch", f"script={project.path}/plain.py", code=2).err
    assert "is a path on this machine. Write plain.py." in told


def test_a_large_file_is_not_sent_and_the_advice_works(site, project):
    site.add()
    os.truncate(project.write("data.bin"), 1 << 31)
    assert "Add them to .gitignore, and keep them there" in site.call(*EDITED, code=2).err
    project.write(".gitignore", "data.bin")
    site.call(*EDITED)
    assert not (site.mirror / "data.bin").exists()


def test_a_detached_run_outlives_the_connection(site, project):
    site.add()
    project.set("hold")
    terminal = Terminal(project, "--on", "big", "launch", "--detach", PLAIN)
    assert terminal.finish() == 0
    site.node.cut()
    site.runs[0].wait_started()
    project.unset("hold")
    site.call("status", "--wait")
    assert [attempt["outcome"] for attempt in site.runs[0].attempts] == ["finished"]
