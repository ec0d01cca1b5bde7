"""The direction of `training.monitor` is decided once, at launch, and never guessed."""

import json

import pytest
import yaml

from snaplaunch.common.errors import Refusal
from snaplaunch.config.monitor import stored_mode
from tests.harness import PLAIN
from tests.launcher.stored import NO_CLONE, store
from tests.runs.test_frozen_code import unpacked

RISING = "import itertools\ncalls = itertools.count()\ndef value(*_): return next(calls)"
PRUNING = (PLAIN, "-m", "+x=1,2", "sweep.prune=halving", "sweep.prune_steps=1")


def monitored(name):
    return f"+training.metrics.{name}._target_=rising.value", f"training.monitor=val/{name}"


def mode(planned):
    return planned.runs[0].config.settings.training.monitor_mode


@pytest.fixture
def rising(project):
    project.write("rising.py", RISING)
    project.commit()


@pytest.fixture
def old(project):
    """A run of version 0.2, whose config holds the default of that time."""
    return unpacked(project, "format_2")


@pytest.mark.slow
def test_a_rising_accuracy_is_an_improvement(project, rising):
    plateau = "+training.schedule={_target_:torch.optim.lr_scheduler.ReduceLROnPlateau,patience:0}"
    project.launch(*monitored("accuracy"), "training.val_every=2", "training.patience=2", plateau)
    run = project.run()
    assert (run.status["step"], run.config["training"]["monitor_mode"]) == (20, "max")
    assert (run.output / "best.safetensors").read_bytes() == run.weights
    assert len({row["train/lr"] for row in run.metrics}) == 1
    assert "Config: the same" in project.call("diff", run.name).out


def test_a_mode_that_was_set_wins_wherever_that_was(project, plan):
    project.write(
        "configs/experiment/low.yaml", "# @package _global_\ntraining: {monitor_mode: min}"
    )
    project.write("low.yaml", "training: {monitor_mode: min}")
    for way in ("training.monitor_mode=min", "config_file=low.yaml", "experiment=low"):
        planned = plan(*PRUNING, "training.monitor=acc", way)
        assert (mode(planned), planned.runs[0].spec.pruning.mode) == ("min", "min")


def test_each_trial_gets_its_own_and_other_keys_can_read_it(plan):
    lines = (PLAIN, "-m", "training.monitor=acc,loss,f1", "script_args=${training.monitor_mode}")
    assert [planned.spec.arguments[-1] for planned in plan(*lines).runs] == ["max", "min", "max"]


@pytest.mark.parametrize("lines", [monitored("kappa"), (*PRUNING, "training.monitor=elbo")])
def test_a_launch_that_would_act_on_an_unknown_direction_asks_for_it(plan, rising, lines):
    with pytest.raises(Refusal, match="does not say whether low or high is good") as refusal:
        plan(*lines)
    (advice,) = (word for word in str(refusal.value).split() if word.endswith("=max"))
    assert mode(plan(*lines, advice)) == "max"


def test_a_launch_that_would_not_act_on_it_stores_none(plan):
    assert mode(plan(PLAIN, "training.monitor=elbo")) is None


def test_compare_goes_by_what_was_stored(project, plan):
    def compared(name, suffix):
        return json.loads(project.call("compare", f"*_{suffix}*", f"--metric={name}", "--json").out)

    for name, end in (("acc", "min"), ("elbo", "min"), ("elbo", "max")):
        keys = (f"training.monitor={name}", f"training.monitor_mode={end}")
        run = store(project, plan(PLAIN, f"exp_suffix={name}_{end}", *keys))
        (run.output / "metrics.jsonl").write_text('{"step": 1, "acc": 1, "elbo": 1}\n')
        assert compared(name, f"{name}_{end}")[0]["mode"] == end
    assert compared("elbo", "elbo")[0]["mode"] is None  # the two disagree


@pytest.mark.parametrize(("name", "end"), [("val/accuracy", "max"), ("elbo", None), ("wer", "min")])
def test_the_min_of_an_old_run_counts_only_if_it_was_set(old, name, end):
    config = {"training": {"monitor": name, "monitor_mode": "min"}}
    assert stored_mode(old, config) == end
    recipe = json.loads(old.launch_file.read_text())
    recipe["overrides"].append({"key": "training.monitor_mode", "value": "min", "prefix": ""})
    old.launch_file.write_text(json.dumps(recipe))
    assert stored_mode(old, config) == "min"


def test_code_from_inherits_a_direction_only_if_it_was_set(project, plan):
    store(project, plan(PLAIN, NO_CLONE))
    store(project, plan(PLAIN, NO_CLONE, "exp_suffix=set", "training.monitor_mode=min"))
    for suffix, end in (("default", "max"), ("set", "min")):
        assert mode(plan(f"code_from={project.run(suffix).name}", "training.monitor=acc")) == end


def test_old_code_is_never_given_a_null(old, plan):
    script = yaml.safe_load(old.config.read_text())["model"]["_target_"].partition(".")[0]
    lines = (f"code_from={old.path}", f"script={script}.py", "training.monitor=elbo")
    assert mode(plan(*lines)) == "min"
    assert mode(plan(*lines[:2], "training.monitor=acc")) == "max"
    assert mode(plan(f"resume={old.path}")) == "min"
