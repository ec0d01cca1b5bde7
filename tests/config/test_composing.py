import os
import shlex

import pytest

from snaplaunch.common.errors import Refusal
from tests.harness import PLAIN


@pytest.fixture
def config(plan):
    return lambda *lines: plan(*lines).runs[0].config.tree


def test_a_run_is_named_after_its_data_model_suffix_and_commit(project, plan):
    commit = project.commit()
    assert (
        plan("exp_suffix=1.10").root.path == project.path / f"experiments/points_net_1.10-{commit}"
    )
    assert (
        plan(PLAIN, "model=gpt", "dataset=pydoc").root.path.name == f"script_plain_default-{commit}"
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("flat.json", '{"training.lr": 0.5, "training.seed": 3, "model": "gpt"}'),
        ("nested.yaml", "training: {lr: 0.5, seed: 3}\nmodel: gpt"),
    ],
)
def test_a_config_file_lies_over_the_defaults_and_under_the_command_line(
    project, config, name, text
):
    project.write(name, text)
    tree = config("training.seed=4", f"config_file={name}")
    assert (tree["training"]["lr"], tree["training"]["seed"], tree["model"]["name"]) == (
        0.5,
        4,
        "gpt",
    )


def test_habits_from_hydra_and_other_spellings_are_accepted(plan):
    lines = [
        "+quiet=true",
        "hydra.run.dir=.",
        "hydra.output_subdir=null",
        "hydra/job_logging=disabled",
    ]
    launch = plan(*lines, "ignore_uncommited_changes=true", "training.resume=latest").launch
    assert (launch.quiet, launch.ignore_uncommitted_changes, launch.resume) == (
        True,
        True,
        "latest",
    )


def test_a_project_may_have_keys_of_its_own(project, config):
    project.write(
        "configs/experiment/mine.yaml", "\ufeff# @package _global_\r\nnotes: {mood: good}\r\n"
    )
    assert config("experiment=mine", "notes.mood=fine", "+extra=${notes.mood}")["extra"] == "fine"


def test_a_target_computes_a_launch_value_but_builds_no_model(project, plan):
    project.write("sizes.py", "def memory(gpus):\n    return f'{60 * gpus}G'\n")
    project.write("toy.py", "raise SystemExit('the launcher imported the model')")
    node = "sbatch_args.mem={_target_:sizes.memory,gpus:${num_gpus}}"
    (run,) = plan("slurm=true", "print_only=true", "num_gpus=2", node).runs
    assert run.spec.slurm.sbatch_options["mem"] == "120G"
    assert (run.spec.ranks, run.spec.device) == (2, "cuda")
    assert not (project.path / "__pycache__").exists()


def test_paths_become_absolute_against_the_callers_folder(project, plan, monkeypatch):
    data = project.write("sub/data.txt")
    monkeypatch.chdir(data.parent)
    (run,) = plan("dataset.path=data.txt", "experiments_dir=runs", "+copy=${dataset.path}").runs
    assert (run.config.tree["copy"], run.spec.dataset_path) == ("data.txt", str(data))
    assert run.run.path.parent == data.parent / "runs"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("training.lrr=1", "There is no key training.lrr.\nDid you mean training.lr"),
        ("lr=1", "Did you mean training.lr"),
        ("+training.lrr=1", "There is no key training.lrr"),
        ("training.lr=fast", "training.lr must be a number, not 'fast'"),
        ("training.max_steps=0", "at least 1"),
        ("training.lr=nan", "finite"),
        ("training.precision=fp8", "must be fp32 or bf16 or fp16"),
        ("training=5", "There is no configs/training/5.yaml"),
        ("env.variables=5", "must be a mapping"),
        ("sweep=5", "must be a mapping"),
        ("model=gtp", "There is no configs/model/gtp.yaml"),
        ("dataset=shakespeare", "dataset.path has no value"),
        ("dataset.path=nowhere.txt", "nowhere.txt, which does not exist"),
        ("env.python_bin=/no/python", "not a program that can be run"),
        ("env.python_bin=/bin/true", "not a working Python"),
        (
            "procs_per_node=8 training.batch_size=100",
            "across 8 ranks .1 node x 8 ranks..\nThe nearest sizes that work are 96 and 104",
        ),
        ("training.micro_batch_size=5", "The sizes that work are 1, 2, 4, 8, 16"),
        ("num_gpus=512", "num_gpus=512, but this machine shows"),
        ("device=cuda", "needs a GPU for each rank"),
        ("num_nodes=2", "needs slurm=true"),
        ("job_sequence_length=3", "Add slurm=true"),
        ("slurm=true", "slurm=true, but"),
        ("exp_suffix=a/b", "Cannot name a folder"),
        ("exp_suffix=${nothing}", "Cannot resolve"),
        ("exp_suffix=a,b", "is a sweep. To run it, add -m"),
        ("experiments_dir=toy.py/runs", "is not a folder"),
        ("config_file=none.json", "Cannot read .*none.json"),
        ("env.symlinks_to_create=[data]", "has data, which is not in"),
        ("env.objects_to_copy=[../x]", "outside the project"),
        ("script=trian.py", "There is no script"),
        ("script=no_such.module", "There is no module"),
        ("script_args=x", "script_args needs a script"),
        ("script=plain.py script_signal=KILL", "not a signal that a script can catch"),
        ("resume=nothing", "There is no run nothing"),
        ("init_from=nothing", "There is no run nothing"),
        ("wait_for=nothing", "There is no run nothing"),
        ("training.optimizer.lr=0.5", "would hide training.lr"),
        ("training.monitor=val/acc", "validation gives val/loss"),
        ("init_from=toy.py", "neither a .safetensors file"),
        ("init_weights_only=true", "needs init_from"),
        ("+env.slurm=true", "@package _global_"),
        ("justaword", "key=value"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(plan, lines, message):
    with pytest.raises(Refusal, match=message):
        plan(*lines.split())


@pytest.mark.parametrize("value", ["a=b (c)", "Zoë", "~/x", 'it\'s "so" #1', "a,b", "x\\"])
def test_the_quoting_that_a_refusal_suggests_works(config, value):
    try:
        tree = config(f"+note={value}")
    except Refusal as refusal:
        (line,) = shlex.split(str(refusal).rpartition("like this: ")[2])
        tree = config(line)
    assert tree["note"] == value


def test_another_applications_config_is_left_alone(project, config):
    project.write("configs/config.yaml", "defaults: [optimizer: missing]\nepochs: 3\n")
    assert "epochs" not in config(PLAIN)


def test_values_from_the_environment_are_marked_however_indirect(plan, monkeypatch):
    monkeypatch.setitem(os.environ, "TOKEN", "hunter2")
    lines = ["+a=${oc.env:TOKEN}", "+b=x${a}", "+c=plain", "env.variables.KEY=1"]
    assert plan(*lines).runs[0].new.identity.masked == ["a", "b", "env.variables.KEY"]


@pytest.mark.parametrize("header", ["# @package _global_\n", ""])
def test_an_experiment_wins_over_the_projects_config(project, config, header):
    project.write(
        "configs/experiment/quick.yaml",
        header + "defaults: [override /model: gpt]\ntraining: {lr: 0.3}",
    )
    tree = config("experiment=quick")
    assert (tree["training"]["lr"], tree["model"]["name"]) == (0.3, "gpt")
    assert config("experiment=quick", "model=convnet")["model"]["name"] == "convnet"
    assert config("experiment=null")["training"]["lr"] == 0.01


def test_slurms_options_without_slurm_get_a_warning(plan):
    assert "without slurm=true" in plan("sbatch_args.time=10").warnings[0]
