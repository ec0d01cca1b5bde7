"""The examples, each as a user's own repository, with snaplaunch installed from its wheel."""

import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from tests import forks
from tests.backends.test_chain import drain
from tests.harness import ROOT, Project, git

pytestmark = pytest.mark.slow

TWO_NODES = ("slurm=true", "num_nodes=2", "job_sequence_length=3")


def install(folder, requirement):
    """A new environment that holds snaplaunch, and borrows every other package from this one."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(
        "\n".join(each for each in sys.path if each.endswith("-packages"))
    )
    # Collecting garbage takes a third of the time that importing torch does.
    (site / "faster.pth").write_text("import gc; gc.set_threshold(100_000)")
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([python, "-m", "pip", "install", *options, requirement], check=True, cwd=folder)
    return [str(folder / "bin" / "snaplaunch")]


def _checkout(folder):
    for name in ("src", "configs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "all")
    return folder


def _wheel(folder, checkout):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", f"--outdir={folder}"]
    subprocess.run([*command, checkout], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def checkout(once):
    """A repository with the files of this one, as they are on disk."""
    return once(_checkout)


@pytest.fixture
def wheel(once, checkout):
    return once(_wheel, checkout)


@pytest.fixture
def program(once, wheel):
    return once(install, wheel)


@pytest.fixture
def example(project, program):
    """Turn the project into a copy of an example, or with None into an empty folder."""

    def example(name):
        shutil.rmtree(project.path)
        project.program = program
        if name is None:
            project.path.mkdir()
        else:
            shutil.copytree(ROOT / "examples" / name, project.path)
            git(project.path, "init")
            project.commit()

    return example


def test_the_wheel_has_every_file_and_no_other(checkout, wheel):
    homes = {
        "src/snaplaunch/": "snaplaunch/",
        "src/hydra_plugins/": "hydra_plugins/",
        "src/infra/": "snaplaunch/infra/",
        "configs/": "snaplaunch/configs/",
    }
    files = git(checkout, "ls-files").splitlines()
    expected = {
        new + name.removeprefix(old)
        for name in files
        for old, new in homes.items()
        if name.startswith(old)
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_the_wheel_trains_the_default_experiment_in_an_empty_folder(project, example):
    example(None)
    project.launch("training.max_steps=30", "training.warmup_steps=5")
    run = project.run()
    assert run.name == "pydoc_gpt_default-nogit"
    assert run.metrics[-1]["val/loss"] < run.metrics[0]["train/loss"]


def test_an_install_from_a_git_url_runs_the_main_job(project, example, checkout, tmp_path):
    example(None)
    project.program = install(tmp_path / "from-git", f"git+file://{checkout}")
    project.launch("training.max_steps=2", "model.width=16")
    assert project.run().status["state"] == "finished"


def test_init_writes_a_working_start_and_overwrites_nothing(project, example):
    example(None)
    project.call("init")
    project.write("configs/model/starter.yaml", "name: mine\n_target_: starter.network\nwidth: 16")
    assert "kept   configs/model/starter.yaml" in project.call("init").out
    project.launch()
    assert project.run().name == "points_mine_default-nogit"
    assert project.run().metrics[-1]["val/loss"] < 0.2


@pytest.fixture(params=["local", pytest.param("slurm", marks=pytest.mark.slurm)])
def finish(request, project):
    """Train to the end on two ranks: on this machine, or on two nodes."""
    cluster = request.getfixturevalue("cluster") if request.param == "slurm" else None

    def finish(*lines):
        project.launch(*lines, *(TWO_NODES if cluster else ["procs_per_node=2"]))
        if cluster:
            drain(cluster)
        assert project.run().status["state"] == "finished", project.run().log
        return project.run()

    return finish


def test_a_torchrun_script_runs_unchanged(example, finish):
    example("torchrun")
    run = finish("script=train.py", "script_args=--epochs 3")
    assert "epoch 2 on 2 ranks" in run.log
    assert (run.output / "model.pt").exists()


def test_a_hand_written_loop_is_saved_unchanged(example, finish):
    example("loop")
    run = finish("script=train.py", "script_adapter=loop")
    assert run.checkpoints == [60]
    assert run.weights


@pytest.mark.lengthy
def test_a_hydra_application_finds_the_installed_launcher(project, example, program):
    example("hydra_app")
    python = program[0].replace("bin/snaplaunch", "bin/python")
    command = [python, "train.py", "-m", "hydra/launcher=snaplaunch", "lr=0.02"]
    subprocess.run(command, cwd=project.path, env=project.env, check=True)
    assert project.run().metrics[-1]["val/loss"] < 0.1


@pytest.mark.lengthy
def test_the_built_in_loop_trains_a_projects_own_model(example, finish):
    example("built_in")
    run = finish("frequency=2")
    assert run.config["dataset"]["frequency"] == 2
    assert run.metrics[-1]["val/error"] < 0.1


@pytest.mark.parametrize("name", ["built_in", "gan", "stream", "lightning", "transformers"])
@pytest.mark.sampled("gan|transformers")
def test_an_example_passes_its_rehearsal(tmp_path, name):
    project = Project(tmp_path, ROOT / "examples" / name, server=forks.FRAMEWORKS)
    lines = [] if name == "built_in" else ["script=train.py"]
    assert "It resumes exactly: from step 6, 6 steps" in project.call("rehearse", *lines).out


@pytest.mark.parametrize(("name", "steps"), [("gan", 200), ("stream", 800)])
def test_a_loop_of_ones_own_resumes_to_the_same_bytes(project, example, cluster, name, steps):
    example(name)
    lines = ["script=train.py", f"training.max_steps={steps}", "env.variables.OMP_NUM_THREADS=1"]
    project.launch(*lines, "procs_per_node=2", "exp_suffix=whole")
    project.launch(*lines, *TWO_NODES)
    run = project.run()
    run.wait_for(lambda: run.metrics, "it trains")
    cluster.call("scancel", run.job_ids[0])
    drain(cluster)
    first, second = run.attempts
    assert 0 < first["step"] == second["start_step"] < steps
    assert (run.weights, run.metrics) == (
        project.run("whole").weights,
        project.run("whole").metrics,
    )


def test_a_loop_of_ones_own_runs_under_plain_python(project, example, program):
    example("stream")
    python = program[0].replace("bin/snaplaunch", "bin/python")
    subprocess.run([python, "train.py"], cwd=project.path, env=project.env, check=True)
    assert len(list(project.path.glob("experiments/.scratch/*/final.safetensors"))) == 1


@pytest.mark.lengthy
def test_a_published_model_is_fine_tuned_in_shards_and_goes_on_with_more_ranks(
    project, example, tmp_path
):
    import transformers

    example("fine_tune")
    project.program = [sys.executable, "-m", "snaplaunch"]
    letters, folder = ["<|endoftext|>", "a", "b", "c", "d", "e", "f", "g"], tmp_path / "published"
    transformers.GPT2Tokenizer({x: at for at, x in enumerate(letters)}, []).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=len(letters), n_embd=16, n_layer=2, n_head=2)
    transformers.GPT2Model(config).save_pretrained(folder)
    (tmp_path / "text.txt").write_text("abcdefg" * 1000)
    lines = [f"init_from={folder}", f"dataset.path={tmp_path}/text.txt", "training.lr=1e-2"]
    project.launch(*lines, "procs_per_node=2", "training.max_steps=10", "training.decay_steps=0")
    project.launch(
        *lines,  # or the config's own init_from would be downloaded
        "resume=latest",
        "procs_per_node=3",
        "training.max_steps=20",
        "training.activation_checkpointing=true",
    )
    run = project.run()
    first, last = (row["val/loss"] for row in run.metrics if "val/loss" in row)
    assert last < first
    (folder / "model.safetensors").write_bytes(run.weights)
    _, report = transformers.GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
