"""State that the frameworks' own checkpoints lose, and lost state that only the steps show."""

import json
import re

import pytest
import torch

from tests.adapters.test_saving import SCRIPT, write

pytestmark = pytest.mark.slow


def assert_exact(project, script=SCRIPT, batches=4):
    project.launch(script, "script_adapter=null", "exp_suffix=alone")
    project.set("stop_after", batches)
    project.launch(script, code=143)
    project.unset("stop_after")
    project.launch(script, "resume=latest")
    run = project.run()
    assert (run.weights, run.status["resume_check"]) == (project.run("alone").weights, "matched")
    return run


CALLBACKS = {
    "pruning": 'callbacks.ModelPruning("l1_unstructured", amount=0.2, parameter_names=["weight"])',
    "weight averaging": "callbacks.StochasticWeightAveraging(0.001, 1, 1, device=None)",
    "accumulation": "callbacks.GradientAccumulationScheduler({0: 1, 1: 2})",
}


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.sampled("pruning")
def test_lightnings_own_callbacks_resume_exactly(project, name):
    model = f"""
from lightning.pytorch import callbacks

class Model(Base):
    def __init__(self):
        super().__init__()
        self.net.middle[0] = torch.nn.Identity()

    def configure_callbacks(self):
        self.trainer.fit_loop.max_epochs = 4
        return {CALLBACKS[name]}
"""
    write(project, model)
    assert_exact(project, batches=24)


def test_a_hook_that_needs_the_last_epochs_state_and_opens_a_file_runs_again(project):
    model = """
class Model(Base):
    def on_train_start(self):
        self.trainer.fit_loop.max_epochs, self.means = 3, {-1: 1}
        self.reference = torch.nn.utils.parameters_to_vector(self.parameters()).detach()

    def on_train_epoch_start(self):
        self.factor = self.means.pop(self.current_epoch - 1)
        self.file = open(os.devnull, "w")

    def on_train_epoch_end(self):
        self.means[self.current_epoch] = float(self.net.last.bias.detach().mean()) + 1

    def training_step(self, batch):
        return super().training_step(batch) * self.factor * self.reference.sum()
"""
    write(project, model)
    assert_exact(project, batches=14)


def test_what_set_up_drew_with_no_seed_does_not_matter_once_it_is_replaced(project):
    model = """
import numpy

class Model(Base):
    def on_train_start(self):
        self.history = [torch.from_numpy(numpy.random.default_rng().random(99))]

    def on_train_batch_start(self, batch, index):
        self.history[:] = [batch["inputs"]]
"""
    write(project, model)
    assert_exact(project)


ADAPTERS = """
import torch, transformers
from task import Net, Points, after_training

class Tuned(Net):
    peft_config = {}

    def __init__(self):
        super().__init__()
        self.base = torch.nn.Linear(1000, 1000).requires_grad_(False)
        self.reference = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
        self.config = transformers.PretrainedConfig(weight=1.0)

    def forward(self, inputs, labels):
        return super().forward(inputs * self.config.weight + self.reference, labels)

class Follow(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.reference.data += 0.1
        model.config.weight *= 0.9

transformers.set_seed(0)
arguments = transformers.TrainingArguments("theirs", use_cpu=True, report_to=[], save_strategy="no")
model = Tuned()
trainer = transformers.Trainer(model, arguments, train_dataset=Points(24), callbacks=[Follow()])
trainer.train()
after_training(model)
"""


def test_frozen_weights_and_configs_that_change_are_saved_and_the_base_model_is_not(project):
    project.write("tuned.py", ADAPTERS)
    project.commit()
    run = assert_exact(project, "script=tuned.py")
    assert max(path.stat().st_size for path in run.output.glob("checkpoints/*/state.pt")) < 200_000


def test_init_from_reaches_a_model_that_the_trainer_builds(project, unbroken):
    origin = unbroken("script=hf.py", "script_args=''", "procs_per_node=1")
    code = """
import torch, transformers
from task import Net, Points, after_training
arguments = transformers.TrainingArguments("theirs", use_cpu=True, max_steps=1, learning_rate=0.0)
trainer = transformers.Trainer(model_init=lambda: Net(), args=arguments, train_dataset=Points(8))
trainer.train()
torch.save(trainer.model.last.weight.detach(), "output/last.pt")
"""
    project.write("built.py", code)
    project.commit()
    project.launch("script=built.py", f"init_from={origin.path}")
    saved = torch.load(origin.output / "checkpoints/step_9/state.pt")["model"]["last.weight"]
    assert torch.equal(torch.load(project.run().output / "last.pt"), saved)


def test_state_that_no_capture_sees_shows_in_the_steps_that_are_repeated(project):
    model = """
import functools

@functools.cache
def first_seen():
    return Model.current.global_step

class Model(Base):
    def training_step(self, batch):
        Model.current = self
        return super().training_step(batch) * (1 + first_seen())
"""
    write(project, model)
    wait = "while not os.path.exists('output/checkpoints/step_4'): time.sleep(0.01)"
    project.set("fault", f"{wait}\nos.kill(os.getpid(), 9)")
    project.launch(SCRIPT, "training.checkpoint_every=4", code=1)
    run = project.run()
    assert "step 5 has a loss of" in run.status["failure"]["message"]
    assert (run.status["failure"]["kind"], len(run.attempts), run.checkpoints) == (
        "mismatch",
        2,
        [4],
    )
    assert "step 5 has a loss of" in project.launch(SCRIPT, "resume=latest", code=1).text


def test_a_script_that_swallows_the_mismatch_has_failed_all_the_same(project):
    text = (project.path / "hf.py").read_text()
    text = text.replace('option("size", 20)', 'int((task.CONTROL / "size").read_text())')
    project.write("hf.py", text)
    project.write("careless.py", "try: import hf\nexcept Exception: pass")
    project.commit()
    project.set("size", 20)
    project.set("stop_after", 3)
    project.launch("script=careless.py", code=143)
    project.set("size", 21)
    said = project.launch("script=careless.py", "resume=latest", code=1).text
    assert re.search(
        "Cause: mismatch: the resume at step 2 differs: .* 21 samples, and had 20", said
    )
    project.set("size", 20)
    project.unset("stop_after")
    project.launch("script=careless.py", "resume=latest")
    assert (project.run().status["state"], project.run().status["inexact"]) == ("finished", False)


def test_the_globals_of_a_module_that_is_called_model_are_saved(project):
    project.write("model.py", "calls = 0")
    model = """
import model as own

class Model(Base):
    def training_step(self, batch):
        own.calls += 1
        return super().training_step(batch) * own.calls
"""
    write(project, model)
    assert_exact(project)


def test_adapters_follow_the_key_for_deterministic_kernels(project):
    project.set("fault", "assert not torch.are_deterministic_algorithms_enabled(), 'it is on'")
    assert "it is on" in project.launch("script=hf.py", "training.deterministic=true", code=1).text


DRAWS = """
import json, os, random, subprocess, sys, numpy, torch
draws = [random.random(), numpy.random.rand(), torch.rand(()).item(), hash("text")]
print("DRAWS", json.dumps([os.environ["RANK"], *draws]), flush=True)
sys.exit(int(os.environ["SNAPLAUNCH_ATTEMPT"] == "0" and sys.argv[1:] == ["fail"]))
"""


def draws(result):
    return sorted(map(json.loads, re.findall(r"DRAWS (\[.*?\])", result.text)))


@pytest.mark.unforked
def test_every_attempt_starts_alike_and_runs_ranks_and_programs_do_not(project):
    project.write("draws.py", DRAWS)
    project.write("twice.sh", "python draws.py\npython draws.py fail")
    project.commit()
    first = draws(project.launch("script=twice.sh", code=1))
    assert draws(project.launch("script=twice.sh", "resume=latest")) == first
    ranks = draws(project.launch("script=draws.py", "procs_per_node=2", "exp_suffix=ranks"))
    numbers = [number for row in (*first, *ranks) for number in row[1:4]]
    assert len(set(numbers)) == 12
    assert ranks[0][4] == ranks[1][4] != first[0][4] == first[1][4]
