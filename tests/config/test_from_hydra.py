"""Hydra users' habits either work, or are refused with the form that does."""

import shlex

import pytest

from snaplaunch.common.errors import Refusal
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE, store

HOOKS = """
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

import factors

@dataclass
class Disk:
    size: int = 1
    speed: Enum("Speed", "slow fast") = "slow"
    home: Path = Path("/data")

OmegaConf.register_new_resolver("scaled", lambda value: value * factors.FACTOR)
ConfigStore.instance().store("typed_disk", Disk, group="store")
"""
APP = """
import hydra
hydra.main("configs", "train", version_base=None)(lambda config: print("got", config))()
"""
pytestmark = pytest.mark.filterwarnings("ignore:.*register_new_resolver")


@pytest.fixture
def config(plan):
    return lambda *lines: plan(*lines).runs[0].config.tree


@pytest.fixture
def primary(project):
    def primary(text="", listed="_self_"):
        start = f"defaults: [snaplaunch, {listed}]\nscript: plain.py\n"
        project.write("configs/config.yaml", start + text)

    return primary


def advised(plan, *lines, after):
    """Return the arguments that a refusal suggests at its end."""
    with pytest.raises(Refusal) as refusal:
        plan(*lines)
    return shlex.split(str(refusal.value).rpartition(after)[2])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+blocks.1.n=5", "Cannot apply .blocks.1.n=5"),
        ("solver={rtae:3}", "There is no key solver.rtae.\nDid you mean solver.rate"),
        ("~width=99", "is 4 and not 99"),
        ("+width=5", "An item is already at 'width'"),
        ("+extra=${times:2,3}", "Register that resolver in configs/snaplaunch_hooks.py"),
        ("store=disk", "put it in the ConfigStore in configs/snaplaunch_hooks.py"),
    ],
)
def test_what_hydra_refuses_is_refused(project, primary, plan, line, message):
    primary("blocks: [{n: 1}]\nsolver: {rate: 1}\nwidth: 4")
    project.write("configs/store/disk.yaml", "defaults: [never_stored]")
    with pytest.raises(Refusal, match=message):
        plan(line)


def test_the_advice_for_a_key_that_is_a_number_works(primary, plan, config):
    primary("cost: {0: 1, 1: 2}")
    try:
        tree = config("cost.1=5")  # Hydra 1.4 takes it
    except Refusal:
        (line,) = advised(plan, "cost.1=5", after="like this: ")
        tree = config(line.replace("VALUE", "5"))
    assert tree["cost"] == {0: 1, 1: 5}


def test_our_own_keys_take_any_prefix_and_spelling(primary, config):
    primary("sbatch_args: {cpus-per-task: 2, mem: 1G}")
    lines = ["+num_nodes=1", "~training.patience", "~sbatch_args.mem", "~sbatch_args.qos"]
    options = ["sbatch_args.cpus_per_task=4", "sbatch_args={mail-type:END}"]
    assert config(*lines, *options)["sbatch_args"] == {"cpus_per_task": 4, "mail_type": "END"}


@pytest.mark.parametrize("entry", ["file://shared", "pkg://shared"])
def test_groups_on_the_search_path_are_groups(project, primary, config, entry):
    project.write("shared/__init__.py")
    project.write("shared/db/small.yaml", "size: 1")
    project.write("shared/db/big.yaml", "size: 9")
    primary(f"hydra: {{searchpath: ['{entry}']}}", "{db: small}, _self_")
    assert config("db=big")["db"] == {"size": 9}
    primary()
    assert config(f"hydra.searchpath=[{entry}]", "+db=big")["db"] == {"size": 9}


def test_files_on_the_search_path_are_read_as_all_others(project, config):
    project.write("shared/db/a.yaml", "# @package _global_\ncode: 007".encode("utf-16"))
    assert config("hydra.searchpath=[shared]", "db=a")["code"] == "007"


def test_an_inherited_choice_counts_like_a_direct_one(project, config):
    project.write("configs/experiment/base.yaml", "defaults: [override /model: convnet]")
    project.write("configs/experiment/child.yaml", "defaults: [base]")
    project.write("configs/experiment/own.yaml", "defaults: [child, override /model: gpt]")
    assert config("experiment=child")["model"]["name"] == "convnet"
    assert config("experiment=own")["model"]["name"] == "gpt"
    assert config("experiment=child", "model=net")["model"]["name"] == "net"


def test_a_tree_that_lists_one_of_our_groups_keeps_its_values(project, primary, config):
    project.write("configs/dataset/common.yaml", "rate: 25\nmono: true")
    project.write("configs/dataset/clips.yaml", "name: clips\nrate: 30")
    primary(listed="dataset/common, {dataset: clips}, _self_")
    assert config()["dataset"].items() >= {"rate": 30, "mono": True}.items()
    assert "_target_" not in config()["dataset"]
    assert config("dataset=points")["dataset"]["rate"] == 25


def test_a_script_keeps_its_own_keys_under_model_and_loses_ours(project, primary, config):
    project.write("configs/model/encoder/big.yaml", "depth: 77")
    primary("dataset: {folds: 5}\nmodel: {width: 128}", "{model/encoder: big}, _self_")
    tree = config()
    assert tree["model"] == {"name": "plain", "encoder": {"depth": 77}, "width": 128}
    assert (tree["dataset"]["folds"], tree["dataset"]["name"]) == (5, "script")


def test_interpolation_sees_a_path_as_it_was_written(project, primary, plan):
    data = project.write("data/vocab").parent
    primary(
        "dataset: {path: data}\nvocab: ${hydra:runtime.cwd}/${dataset.path}/vocab\n"
        "loose: ${dataset.path}/vocab\nscript_args: ${dataset.path} ${vocab} ${num_nodes}"
    )
    planned = plan()
    tree = planned.runs[0].config.tree
    assert (tree["vocab"], tree["loose"]) == (f"{data}/vocab", "data/vocab")
    assert tree["script_args"] == f"{data} {data}/vocab 1"
    assert "loose is data/vocab, which the run will look for" in "".join(planned.warnings)
    assert "loose" not in "".join(plan(f"dataset.path={data}").warnings)

    store(project, plan(NO_CLONE))
    resumed = plan("resume=latest", "num_nodes=2").runs[0].config.tree
    assert (resumed["script_args"], resumed["vocab"]) == (f"{data} {data}/vocab 2", tree["vocab"])


def test_the_output_folder_is_the_runs_own_in_each_trial(plan):
    for planned in plan("-m", "training.seed=1,2", "+logs=${hydra:runtime.output_dir}/logs").runs:
        assert planned.config.tree["logs"] == f"{planned.run.output}/logs"


def test_a_sweep_may_be_written_in_yaml(project, primary, plan):
    primary("width: 4\ndepth: 1")
    params = "sweeper: {params: {width: 'range(1,4)', depth: 7}}"
    project.write("configs/experiment/grid.yaml", f"hydra: {{mode: MULTIRUN, {params}}}")
    project.write("configs/experiment/idle.yaml", f"hydra: {{{params}}}")

    def points(*lines):
        return [
            (planned.config.tree["width"], planned.config.tree["depth"])
            for planned in plan(*lines).runs
        ]

    assert points("experiment=grid") == points("-m", "experiment=idle") == [(1, 7), (2, 7), (3, 7)]
    assert points("experiment=grid", "width=8,9", "depth=2") == [(8, 2), (9, 2)]
    assert points("experiment=idle") == [(4, 1)]
    assert plan("experiment=idle").warnings == ["without -m, hydra.sweeper does nothing."]


def test_hydras_slurm_launcher_is_refused_with_our_keys(plan):
    lines = ["print_only=true", "hydra/launcher=submitit_slurm", "hydra.launcher.mem_gb=8"]
    lines += ["hydra.launcher.timeout_min=30", "-m", "training.seed=1,2"]
    (trial, _) = plan(*lines, *advised(plan, *lines, after="add: ")).runs
    assert trial.spec.slurm.sbatch_options.items() >= {"time": "30", "mem": "8G"}.items()
    assert not plan(*lines, "slurm=false").on_slurm


def test_another_sweeper_is_refused_with_our_random_search(project, plan):
    project.write(
        "configs/experiment/search.yaml",
        "defaults: [override /hydra/sweeper: optuna]\n"
        "hydra: {mode: MULTIRUN, sweeper: {n_trials: 3, params: {training.lr: 'interval(.1,.2)'}}}",
    )
    more = advised(plan, "experiment=search", after="add: ")
    assert len(plan("experiment=search", *more).runs) == 3


def test_hooks_bring_resolvers_and_structured_configs(project, primary, plan, config):
    project.write("configs/snaplaunch_hooks.py", HOOKS)
    project.write("factors.py", "FACTOR = 10")
    project.write("configs/store/disk.yaml", "defaults: [typed_disk]\nspeed: fast")
    primary("width: ${scaled:${training.seed}}")
    tree = config("store=disk", "store.size='3'", "training.seed=2")
    assert (tree["width"], tree["store"]) == (20, {"size": 3, "speed": "fast", "home": "/data"})
    with pytest.raises(Refusal, match="could not be converted to Integer"):
        plan("store=disk", "store.size=big")
    assert not list(project.path.rglob("__pycache__"))


def test_new_trials_of_a_sweep_use_its_frozen_hooks_and_folders(project, primary, plan):
    project.write("configs/snaplaunch_hooks.py", HOOKS)
    project.write("factors.py", "FACTOR = 10")
    project.write("extra/other.yaml", "defaults: [config, _self_]\nnote: old")
    primary("width: ${scaled:${training.seed}}")
    project.commit()
    lines = ["-m", "-cd", "extra", "--config-name=other"]
    project.launch(*lines, "training.seed=1,2")
    project.write("factors.py", "FACTOR = 1000")
    project.write("extra/other.yaml", "defaults: [config, _self_]\nnote: new")
    project.launch(*lines, "training.seed=1,2,3", "resume=latest")
    seen = [(trial.config["width"], trial.config["note"]) for trial in project.run("sweep").trials]
    assert seen == [(10, "old"), (20, "old"), (30, "old")]


def test_a_fault_in_the_hooks_is_named_with_its_line(project, plan):
    project.write("configs/snaplaunch_hooks.py", "\nimport nothing_like_it")
    with pytest.raises(Refusal, match=r"snaplaunch_hooks\.py, line 2: ModuleNotFoundError"):
        plan()


def test_a_named_config_need_not_list_ours(project):
    project.write("configs/plain.yaml", "defaults: [{model: net}, _self_]\ndepth: 3")
    shown = project.launch("-cn", "plain", "--cfg", "job").out
    assert {"depth: 3", "  name: net", "slurm: false"} <= set(shown.splitlines())
    assert "Did you mean plain" in project.refused("-cn", "plian")


@pytest.mark.parametrize("name", ["plain", "deep/plain"])
def test_a_named_config_keeps_its_search_path(project, name):
    project.write("shared/db/small.yaml", "# @package _global_\nsize: 1")
    text = "defaults: [{/db: small}, _self_]\nhydra: {searchpath: [shared]}"
    project.write(f"configs/{name}.yaml", f"# @package _global_\n{text}")
    shown = project.launch("-cn", name, "--cfg", "job", "model=net").out
    assert {"size: 1", "  name: net"} <= set(shown.splitlines())


def test_the_name_and_the_variables_of_hydras_job_are_followed(primary, config):
    primary("title: ${hydra:job.name}")
    assert config()["title"] == "launch"
    primary("title: ${hydra:job.name}\nn: 3\nhydra: {job: {name: 'x${n}', env_set: {A: a, B: b}}}")
    tree = config("hydra.job.env_set.B=typed", "+hydra.job.env_set.C=1.10")
    assert tree["title"] == "x3"
    assert tree["env"]["variables"] == {"A": "a", "B": "typed", "C": "1.10"}


@pytest.mark.parametrize("text", ["model: resnet", "logger: {csv: {every: 1}}", "slurm: {mem: 1}"])
def test_a_name_of_ours_in_another_sense_is_refused_with_a_way_out(primary, plan, config, text):
    primary(text)
    (name, *_) = advised(plan, after="rename it, to ")
    primary(f"{name}:{text.partition(':')[2]}")
    assert config()[name]


def test_a_file_that_asks_to_overwrite_is_named_as_the_cause(project, primary, plan):
    primary("overwrite: true")
    assert not plan().warnings
    store(project, plan())
    assert "a config file has overwrite: true" in plan().warnings[0]
    assert not plan("overwrite=true").warnings


@pytest.fixture
def app(project):
    """Another Hydra application, whose groups have the names of ours."""
    (project.path / "configs/config.yaml").unlink()
    project.write("app.py", APP)
    project.write("configs/train.yaml", "defaults: [{model: small}, _self_]\nrate: 1")
    project.write("configs/model/small.yaml", "size: 1")
    project.write("configs/model/big.yaml", "size: 100")
    project.write("configs/training/default.yaml", "epochs: 3")
    project.write("configs/logger/tensorboard.yaml", "folder: ${paths.logs}")
    project.commit()


def test_another_applications_folder_hides_none_of_ours(app, config, plan):
    tree = config("script=app.py", "logger=tensorboard")
    assert (tree["logger"], tree["training"]["max_steps"]) == ("tensorboard", 1500)
    assert config(PLAIN, "+rate=2")["rate"] == 2
    with pytest.raises(Refusal, match=r"train\.yaml is not used"):
        plan("rate=3")


def test_keys_that_cannot_reach_an_application_are_refused_with_the_form_that_does(
    app, project, plan
):
    words = advised(plan, "script=app.py", "model=big", "rate=9", after="like this: ")
    assert "like this: " in plan("script=app.py", "model=big").warnings[0]
    assert "got {'model': {'size': 100}, 'rate': 9}" in project.launch("script=app.py", *words).out
    sweep = plan("-m", "script=app.py", "+rate=1,2", "script_args=rate=${rate}")
    assert [planned.spec.arguments[1] for planned in sweep.runs] == ["rate=1", "rate=2"]
