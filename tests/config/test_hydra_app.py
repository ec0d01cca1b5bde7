"""An application that keeps its own Hydra config."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from snaplaunch.common.errors import Refusal
from snaplaunch.launcher.programs.hydra_settings import from_submitit
from tests.backends.test_chain import drain
from tests.harness import Project
from tests.launcher.stored import NO_CLONE, queue

APP = "hydra_app=src/train.py"
FILES = {
    "src/train.py": """
import json, os, sys
from dataclasses import dataclass
import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

@dataclass
class Optimizer:
    lr: float = 0.1

ConfigStore.instance().store("plain", Optimizer, group="optimizer")
OmegaConf.register_new_resolver("twice", lambda x: 2 * x)
os.environ.setdefault("APP_HOME", os.getcwd())
with open(os.environ["TOY_CONTROL"] + "/imports", "a") as file:
    file.write(os.getcwd() + "\\n")

@hydra.main(config_path="../configs", config_name="train", version_base=None)
def main(config):
    import snaplaunch
    folder = HydraConfig.get().runtime.output_dir
    with open(f"{folder}/seen.jsonl", "a") as file:
        seen = {**OmegaConf.to_container(config, resolve=True), "cwd": os.getcwd()}
        print(json.dumps({**seen, "home": os.environ["APP_HOME"]}), file=file)
    assert not os.path.exists(os.environ["TOY_CONTROL"] + "/fail")
    snaplaunch.log({"val/loss": config.optimizer.lr * config.model.size}, 1)
    return config.optimizer.lr * config.model.size

if __name__ == "__main__":
    main()
""",
    "configs/train.yaml": """
defaults: [_self_, {model: small}, {optimizer: plain}, {optional local: mine}, {search: null}]
doubled: ${twice:${model.size}}
stamp: ${model.size}_${now:%H%M%S%f}
token: ${oc.env:TOKEN,none}
out: ${hydra:runtime.output_dir}
title: plain
number: ${hydra:job.num}
""",
    "configs/model/small.yaml": "size: 1",
    "configs/model/big.yaml": "size: 100",
    "configs/search/grid.yaml": "# @package _global_\n"
    "hydra: {mode: MULTIRUN, sweeper: {params: {optimizer.lr: '1,2'}}}",
    ".gitignore": "configs/local\n",
}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, template=None)
    for name, text in FILES.items():
        project.write(name, text)
    project.commit()
    project.env |= {k: v for k, v in os.environ.items() if k == "PYTHONPATH"}  # Hydra 1.4
    yield project
    project.close()


@pytest.fixture(autouse=True)
def _control(project, monkeypatch):
    monkeypatch.setenv("TOY_CONTROL", str(project.control))


def app_config(run):
    return yaml.safe_load((run.path / "app_config.yaml").read_text())


def imports_in_checkout(project):
    return (project.control / "imports").read_text().split().count(str(project.path))


def test_one_process_composes_a_sweep_that_the_commands_show_by_its_keys(project):
    project.launch(APP, "-m", "--", "optimizer.lr=0.5,0.25", "model=glob(*)", "title='a, b'")
    sweep = project.run("sweep")
    assert imports_in_checkout(project) == 1
    assert {trial.seen[0]["title"] for trial in sweep.trials} == {"a, b"}
    assert [app_config(trial)["doubled"] for trial in sweep.trials] == [200, 200, 2, 2]
    ranked = json.loads(project.call("compare", "--json").out)
    assert [row["best"] for row in ranked] == [0.25, 0.5, 25, 50]
    settings = ranked[0]["settings"]
    assert (settings["app.optimizer.lr"], settings["app.model"]) == (0.25, "small")
    assert all(key.startswith("app.") for key in settings)
    first, second = sweep.trials[::2]
    assert "app.model.size: 100 -> 1" in project.call("diff", first.path, second.path).out
    assert "Config: the same" in project.call("diff", first.path).out
    project.write("configs/model/big.yaml", "size: 7")
    assert "app.doubled: 200 -> 14" in project.call("diff", first.path).out


def test_every_attempt_has_one_folder_and_one_time_and_no_secret_is_stored(project):
    project.set("fail")
    line = ("hydra_app=train.py", NO_CLONE, "--", "model=big")
    options = {"cwd": project.path / "src", "env": {"TOKEN": "swordfish"}, "code": 1}
    project.launch(*line, **options)
    project.launch("resume=latest", *line, **options)
    run = project.run()
    first, second = run.seen
    assert first == second
    assert (first["out"], first["cwd"]) == (str(run.output), str(run.path / "src"))
    assert (first["token"], app_config(run)["token"]) == ("swordfish", "${oc.env:TOKEN,none}")
    assert first["stamp"] == app_config(run)["stamp"]
    assert "keeps its arguments" in project.refused(f"resume={run.name}", "--", "model=small")


READER = """
import json, os, random, sys
from datetime import datetime
import hydra
from omegaconf import OmegaConf

os.environ["ROOT"] = os.getcwd()
register = OmegaConf.register_new_resolver
register("variable", lambda name: os.getenv(name))
register("draw", lambda: random.random(), use_cache=True)
register("day", lambda: f"{datetime.now():%Y}_{os.getpid()}")
register("here", os.getcwd)

@hydra.main(config_path=os.path.dirname(__file__), config_name="reader", version_base=None)
def main(config):
    with open(os.environ["SNAPLAUNCH_OUTPUT_DIR"] + "/seen.jsonl", "a") as file:
        print(json.dumps(OmegaConf.to_container(config, resolve=True)), file=file)
    sys.exit(1)
"""
READ = """
fold: ${oc.env:FOLD,0}
unset: ${oc.env:UNSET,no}
own: ${variable:OWN}
seed: ${draw:}
day: ${day:}
stamp: ${now:%H%M%S%f}
name: ${hydra:job.override_dirname}
set_up: ${oc.env:SET_UP,no}
root: ${oc.env:ROOT}
here: ${here:}
node: ${oc.env:SLURM_TMPDIR}
hub: ${oc.env:HUB_TOKEN} ${variable:API_KEY}
login: ${variable:API_KEY}
database: ${oc.env:DATABASE}
"""


def test_every_attempt_has_the_launchs_values_but_for_the_nodes_and_secrets(project):
    project.write("reader.py", "from library import main\nmain()")
    project.write("library.py", READER)
    project.write("reader.yaml", READ)
    project.env["PATH"] = project.path_with_python
    project.commit()

    def environment(n):
        plain = {"FOLD": f"it's {n}", "OWN": f"own{n}", "SLURM_TMPDIR": f"/node{n}"}
        secret = f"swordfish{n}"
        return plain | {"HUB_TOKEN": secret, "API_KEY": secret, "DATABASE": f"db://me:{secret}@x"}

    line = ("hydra_app=reader.py", "env.before_train_commands='export SET_UP=yes'")
    project.launch(*line, "--", "+lr=2", env=environment(1), code=1)
    run = project.run()
    project.launch(f"resume={run.name}", env=environment(2) | {"UNSET": "yes"}, code=1)
    first, second = run.seen
    assert {key for key in first if first[key] != second[key]} == {
        "node",
        "hub",
        "login",
        "database",
    }
    assert (first["fold"], first["own"], first["set_up"]) == ("it's 1", "own1", "yes")
    assert first["seed"] == app_config(run)["seed"]
    assert first["root"] == first["here"] == str(run.path)
    assert first["name"] == "+lr=2"
    files = [path for path in run.path.rglob("*") if path.is_file() and path.name != "seen.jsonl"]
    assert [path for path in files if b"swordfish" in path.read_bytes()] == []

    again = f"code_from={run.name}"
    said = project.launch(again, env=environment(3), code=1).err
    assert project.run("rerun").seen[0]["fold"] == "it's 1"
    (advised,) = re.findall(r"add: '(env.variables.FOLD.*)'", said)
    project.launch(again, advised, "exp_suffix=today", env=environment(3), code=1)
    assert project.run("today").seen[0]["fold"] == "it's 3"


def test_a_sweep_grows_on_its_frozen_code(project, plan):
    words = ("--", "optimizer.lr=interval(0.0,1.0)", "model=big")
    sweep = queue(project, plan(APP, NO_CLONE, "sweep.trials=2", *words))
    project.write("configs/model/big.yaml", "size: 7")
    project.write("src/train.py", "1 / 0")
    queue(project, plan(f"resume={sweep.name}", "sweep.trials=3"))
    project.launch(f"resume={sweep.name}", "-m", "--", "optimizer.lr=2,3", "model=big")
    configs = list(map(app_config, sweep.trials))
    assert [config["doubled"] for config in configs] == [200] * 5
    assert len({config["optimizer"]["lr"] for config in configs}) == 5
    assert sorted(seen["number"] for trial in sweep.trials for seen in trial.seen) == [3, 4]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (("--", "optimizer.lrr=1"), "lrr"),
        (("--", "model=bigg"), "bigg"),
        (("-m", "--", "optimizer.lr=0.1,fast"), "In the trial app.optimizer.lr=fast"),
        (("--", "title=${modle.size}"), "cannot resolve title"),
        (("--", "model=small,big"), "add -m"),
        (("--", "-m"), "before --"),
        (("--", "search=grid"), "sweeps optimizer.lr. Add -m"),
        (("model=big",), "-- model=big"),
        (("script=src/train.py",), "both name the program"),
    ],
)
def test_a_mistake_is_refused_at_the_launch(plan, lines, message):
    with pytest.raises(Refusal, match=message):
        plan(APP, *lines)


def test_the_keys_by_which_any_program_is_saved_and_checked_go_before_the_dashes(plan):
    (planned,) = plan(APP, "training.on_mismatch=continue", "training.keep_checkpoints=7").runs
    assert (planned.spec.on_mismatch, planned.spec.script.adapter.keep_checkpoints) == (
        "continue",
        7,
    )


def test_a_program_that_cannot_compose_is_refused(project, plan):
    for text, message in [
        ("import time; time.sleep(600)", "without calling"),
        ("import hydra", "without calling"),
        ("import hydra, missing", "No module named 'missing'"),
    ]:
        project.write("src/train.py", text)
        with pytest.raises(Refusal, match=message):
            plan(APP)


def test_a_config_file_that_git_ignores_is_refused_until_it_is_linked(project):
    project.write("configs/local/mine.yaml", "# @package _global_\ntitle: mine")
    link = "env.symlinks_to_create=[configs/local/mine.yaml]"
    assert link in project.refused(APP)
    project.launch(APP, link)
    assert project.run().seen[0]["title"] == "mine"


def test_sweeps_may_stand_in_its_yaml_or_in_a_series(project, plan):
    project.write("series.yaml", "experiments: {a: {app.model: big}, b: [app.title=007x]}")
    for lines, key, values in [
        (("-m", "--", "search=grid"), "optimizer", [{"lr": 1}, {"lr": 2}]),
        (("series=series.yaml",), "title", ["plain", "007x"]),
    ]:
        assert [planned.new.app_config[key] for planned in plan(APP, *lines).runs] == values


def multirun(project, *words, code=0):
    command = [sys.executable, "src/train.py", "-m", "hydra/launcher=snaplaunch", *words]
    done = subprocess.run(
        command, cwd=project.path, env=project.env, capture_output=True, text=True, check=False
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_its_own_command_line_takes_submitits_keys_and_returns_once_the_jobs_wait(project, cluster):
    keys = ["timeout_min=7", "cpus_per_task=1", "sbatch_args.begin=now+1000"]
    multirun(project, *(f"hydra.launcher.{key}" for key in keys), "model=small,big")
    sweep = project.run("sweep")
    assert {trial.status["state"] for trial in sweep.trials} == {"queued"}
    job = sweep.trials[0].job_ids[0].partition("_")[0]
    cluster.call("scontrol", "update", f"JobId={job}", "StartTime=now")
    drain(cluster)
    assert sweep.trials[0].config["sbatch_args"]["time"] == 7
    seen = [trial.seen[0] for trial in sweep.trials]
    assert [(job["doubled"], job["number"]) for job in seen] == [(200, 1), (2, 0)]
    assert [job["home"] for job in seen] == [str(trial.path) for trial in sweep.trials]


def test_from_its_own_command_line_a_typo_in_our_keys_is_refused(project):
    assert "hydra.launcher.KEY" in multirun(project, "hydra.launcher.partiton=a", code=2)


SWEEPER = """
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

class Halving(Sweeper):
    def setup(self, **given):
        self.folder = given["config"].hydra.sweep.dir
        self.launcher = Plugins.instance().instantiate_launcher(**given)

    def sweep(self, arguments):
        fixed = arguments
        first = self.launcher.launch([[*fixed, f"optimizer.lr={lr}"] for lr in (1, 2)], 0)
        open(f"{self.folder}/notes.txt", "w").close()
        best = min(job.return_value for job in first)
        (last,) = self.launcher.launch([[*fixed, f"optimizer.lr={best / 200}"]], 2)
        print("results", [job.return_value for job in (*first, last)])

ConfigStore.instance().store("halving", {"_target_": f"{__name__}.Halving"}, "hydra/sweeper")
"""


@pytest.mark.parametrize("place", ["here", pytest.param("slurm", marks=pytest.mark.slurm)])
@pytest.mark.sampled("slurm")
def test_another_sweeper_gets_each_jobs_return_value(project, request, place):
    project.write("src/hydra_plugins/halving.py", SWEEPER)
    project.commit()
    words = ["hydra/sweeper=halving", "model=big"]
    if place == "slurm":
        request.getfixturevalue("cluster")
        words.append("hydra.launcher.slurm=true")
    assert "results [100.0, 200.0, 50.0]" in multirun(project, *words)
    assert len(project.run("search").trials) == 3
    if place == "here":
        project.set("fail")
        assert "See: snaplaunch status" in multirun(project, *words, code=1)


def test_submitits_keys_mean_the_same_resources():
    given = {"tasks_per_node": 4, "cpus_per_task": 3, "gres": "gpu:a100:4", "mem_gb": 1.5}
    more = {"max_num_timeout": 2, "additional_parameters": {"mail-type": "END"}, "qos": None}
    assert from_submitit(given | more) == {
        "procs_per_node": 4,
        "num_gpus": 4,
        "sbatch_args.gres": "gpu:a100:4",
        "sbatch_args.cpus_per_task": 12,
        "sbatch_args.mem": "1536M",
        "sbatch_args.mail-type": "END",
        "job_sequence_length": "auto",
        "max_sequence_length": 3,
    }
