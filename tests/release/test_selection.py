import shutil
import subprocess

import pytest

from snaplaunch.common.errors import Refusal
from tests.harness import PLAIN, Project, git
from tests.launcher.stored import store


@pytest.fixture
def released(project, plan):
    before = set(plan().release.project.files)
    return lambda *lines: set(plan(*lines).release.project.files) - before


def test_the_release_is_what_is_on_disk_by_gits_rules(project, plan, released):
    project.write(".gitignore", "*.log\n*.so\n_version.py\n")
    project.write("pkg/__init__.py")
    project.write("gone.py")
    project.commit()
    (project.path / "gone.py").unlink()
    for name in (
        "new.py",
        "a.log",
        "pkg/_version.py",
        "pkg/sub/fast.so",
        "pkg/b.log",
        "loose.so",
        ".env",
    ):
        project.write(name)
    assert released() == {
        ".gitignore",
        "pkg/__init__.py",
        "new.py",
        "pkg/_version.py",
        "pkg/sub/fast.so",
    }
    assert plan().release.project.uncommitted == ["gone.py", "new.py"]


@pytest.mark.parametrize("in_git", [True, False])
def test_environments_and_old_runs_are_never_released(project, released, in_git):
    if not in_git:
        shutil.rmtree(project.path / ".git")
    for name in (
        "env/pyvenv.cfg",
        "env/lib/a.py",
        "conda/conda-meta/x",
        "experiments/.scratch/x/a.py",
        "experiments/.trash/a.py",
        "experiments/.snaplaunch-packages/x/a.py",
        "experiments/.partial-1/a.py",
        "experiments/report.html",
        "old/run/.snaplaunch/x",
        "old/run/a.py",
        ".env",
    ):
        project.write(name)
    assert released() == set()


@pytest.mark.parametrize("is_there_first", [True, False])
def test_the_users_files_beside_the_runs_are_released_and_not_ignored(
    project, plan, is_there_first
):
    project.write("experiments/.snaplaunch-packages/x/a.py")
    if not is_there_first:
        store(project, plan(PLAIN, "exp_suffix='a [1]'"))
    project.write("experiments/lr.txt")
    project.write("store/notes.txt")
    git(project.path, "add", "experiments/lr.txt", "store")
    git(project.path, "commit", "-m", "notes")
    store(project, plan(PLAIN))
    project.write("experiments/idea.txt")
    assert git(project.path, "status", "--short") == "?? experiments/idea.txt"
    project.write("store/weights.bin")
    files = plan("env.symlink_output=store").release.project.files
    assert {name for name in files if name.startswith(("experiments/", "store/"))} == {
        "experiments/lr.txt",
        "experiments/idea.txt",
        "store/notes.txt",
    }


def test_submodules_are_released(project, released, tmp_path):
    library = Project(tmp_path, template=None, name="library")
    library.write("lib.py")
    library.commit()
    git(project.path, "submodule", "add", str(library.path), "vendor")
    project.commit()
    assert released() == {".gitmodules", "vendor/lib.py"}


def test_objects_to_copy_is_the_whole_list(project, plan):
    project.write("unrelated.py")
    release = plan("env.objects_to_copy=[toy.py,configs/model]").release.project
    assert (set(release.files), release.uncommitted) == ({"toy.py", "configs/model/net.yaml"}, [])


def test_a_release_past_a_limit_is_refused_with_its_largest_paths(project, plan):
    with project.write("dumps/huge.bin").open("wb") as file:
        file.truncate(5 * 10**9)
    with pytest.raises(Refusal, match=r"5.0 GB, over 1000 MB.*\n +5.0 GB  dumps/huge.bin"):
        plan()
    for number in range(30):
        project.write(f"dumps/{number}.png")
    with pytest.raises(Refusal, match=r"over 20 files.*\n +\d+ files  dumps"):
        plan("env.max_release_files=20")
    assert plan("env.symlinks_to_create=[dumps]").release.project.size < 100_000


def test_it_works_in_a_worktree_behind_a_symlink_from_a_subfolder(
    project, plan, tmp_path, monkeypatch
):
    git(project.path, "worktree", "add", str(tmp_path / "tree"))
    (tmp_path / "link").symlink_to(tmp_path / "tree")
    monkeypatch.chdir(tmp_path / "link" / "configs" / "model")
    planned = plan(f"script={tmp_path}/link/plain.py")
    assert planned.root.path.parent == tmp_path / "tree" / "experiments"
    assert planned.runs[0].spec.arguments == ["plain.py"]


@pytest.mark.parametrize("has_repository", [True, False])
def test_with_no_commit_a_run_is_called_nogit_and_nothing_is_asked(project, plan, has_repository):
    shutil.rmtree(project.path / ".git")
    if has_repository:
        git(project.path, "init")
    planned = plan(PLAIN)
    assert list(planned.questions()) == []
    assert store(project, planned).name.endswith("-nogit")


@pytest.mark.parametrize("in_git", [True, False])
def test_untracked_key_files_are_left_out_with_advice_that_brings_one_in(project, plan, in_git):
    keys = [".envrc", ".netrc", "certs/server.pem", "id_rsa", "prod.env"]
    for name in (*keys, "environment.py", "id_rsa_notes/a.txt"):
        project.write(name, "text")
    if not in_git:
        shutil.rmtree(project.path / ".git")
    planned = plan()
    assert planned.release.project.key_files == keys
    assert planned.release.project.files.keys() >= {"environment.py", "id_rsa_notes/a.txt"}
    assert not planned.release.project.files.keys() & set(keys)
    (warning,) = planned.warnings
    store(project, plan(PLAIN, warning.split("'")[1]))
    assert (project.run().path / ".envrc").read_text() == "text"
    if in_git:
        git(project.path, "add", "id_rsa")
        assert "id_rsa" in plan().release.project.files


def test_copies_are_no_more_readable_than_their_sources(project, plan):
    project.write("private/open.txt")
    project.write("secret.yaml", "+word: a").chmod(0o600)
    project.commit()
    (project.path / "private").chmod(0o700)
    project.write("secret.yaml", "+word: swordfish")
    project.launch("-m", PLAIN, "script_args=a,b", "ignore_uncommitted_changes=true")
    store(project, plan(PLAIN, "config_file=secret.yaml"))
    experiments = project.path / "experiments"
    files = [path for path in experiments.rglob("*") if path.is_file()]
    closed = [path for path in files if b"swordfish" in path.read_bytes()]
    closed += experiments.rglob("private")
    assert {path.name for path in closed} >= {"uncommitted.diff", "launch.json", "private"}
    assert [path for path in closed if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize("redirection", [">nohup.out 2>&1", ">notes.txt", "| tee notes.txt"])
def test_a_launchs_own_output_and_older_logs_are_no_uncommitted_change(project, redirection):
    project.write("yesterday.log", "text")
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "bash"]
    command = [*shell, *project.program, "launch", PLAIN]
    subprocess.run(command, cwd=project.path, env=project.env, check=True)
    assert not {"nohup.out", "notes.txt"} & project.run().record("release.json")["hashes"].keys()
