"""Runs that an adapter has saved are forked and exported."""

import json
import os
import re
import signal

import pytest
import safetensors.torch
import torch

from tests.harness import ROOT

pytestmark = pytest.mark.slow

LOOP = """
import argparse, os, random, numpy, torch
from tqdm import trange
from task import Net, Points, after_training
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int)
parser.add_argument("--batch", type=int, default=4)
given = parser.parse_args()
torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
model, folder = Net(), os.path.abspath("mine")
os.makedirs(folder, exist_ok=True)
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(Points(20), given.batch, shuffle=True)
for epoch in range(given.epochs):
    for batch in loader:
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
    torch.save(model.state_dict(), f"{folder}/{epoch}.pt")
torch.load(f"{folder}/0.pt")
after_training(model)
"""
LANGUAGE_MODEL = """
import sys, torch, transformers
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
model.save_pretrained("base")
if "lora" in sys.argv:
    import peft
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, modules_to_save=["ln_f"]))
tokens = torch.arange(32).view(8, 4) % 16
if "loop" in sys.argv:
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
else:
    arguments = TrainingArguments("theirs", max_steps=3, learning_rate=0.1, save_strategy="no")
    Trainer(model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in tokens]).train()
torch.save(model.eval()(tokens).logits, "logits.pt")
"""


def steps(run):
    return run.attempts[0]["start_step"], run.status["step"]


@pytest.mark.parametrize("name", ["lit.py", "hf.py"])
def test_a_trainer_is_forked_on_edited_code_to_the_weights_of_an_unbroken_run(
    project, unbroken, name
):
    project.set("stop_after", 7)
    project.launch(f"script={name}", code=143)
    project.unset("stop_after")
    project.write(name, f"# a fix\n{(project.path / name).read_text()}")
    project.commit()
    project.call("fork", project.run().name)
    assert project.run("default_fork").weights == unbroken(f"script={name}").weights


@pytest.mark.parametrize("name", ["lit.py", "hf.py"])
def test_a_finished_trainer_is_forked_for_more_epochs(project, name):
    project.launch(f"script={name}", "--", "epochs=2")
    project.call("fork", project.run().name, "--", "epochs=4")
    assert steps(project.run("default_fork")) == (6, 12)
    project.call("export", project.run().name, "-o", "out.safetensors")
    exported = safetensors.torch.load_file(project.path / "out.safetensors")
    final = safetensors.torch.load(project.run().weights)
    assert {key.removeprefix("net.") for key in exported} == final.keys() - {"drawn"}
    assert all(value.equal(final[key.removeprefix("net.")]) for key, value in exported.items())


@pytest.mark.parametrize("name", ["lit.py", "hf.py"])
def test_a_trainer_is_forked_with_a_smaller_batch(project, name):
    project.set("stop_after", 7)
    project.launch(f"script={name}", code=143)
    project.unset("stop_after")
    project.write(name, (project.path / name).read_text().replace("size=4,\n", "size=2,\n"))
    project.commit()
    project.call("fork", project.run().name)
    assert steps(project.run("default_fork")) == (4, {"lit.py": 13, "hf.py": 12}[name])


def test_a_trainer_is_forked_with_a_larger_batch_and_rate_to_the_end_of_its_new_schedule(project):
    project.launch("script=hf.py", "--", "epochs=2", "size=32")
    text = (project.path / "hf.py").read_text().replace("size=4,\n", "size=8,\n")
    project.write("hf.py", text.replace("rate=0.01", "rate=1.0").replace("g_steps=2", "g_steps=1"))
    project.commit()
    project.call("fork", project.run().name, "--", "epochs=4")
    rows = [row for row in project.run("default_fork").metrics if "learning_rate" in row]
    assert [(row["step"], row["learning_rate"]) for row in rows] == [
        (9 + n, pytest.approx((4 - n) / 8)) for n in range(4)
    ]


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [("StepLR(optimizer, 1, 0.5)", 0.75), ("CosineAnnealingLR(optimizer, end)", 1.5)],
)
def test_a_fork_of_a_loop_takes_its_new_rate_at_its_place_in_the_schedule(project, schedule, rate):
    text = f"""
import sys, torch
model, end = torch.nn.Linear(1, 1), int(sys.argv[2])
optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[1]), momentum=end / 10)
scheduler = torch.optim.lr_scheduler.{schedule}
for step in range(end):
    print("has", optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"])
    model(torch.ones(1)).backward()
    optimizer.step()
    scheduler.step()
"""
    project.write("own.py", text)
    project.commit()
    project.launch("script=own.py", "script_adapter=loop", "script_args=1 2")
    said = project.call("fork", project.run().name, "script_args=3 4").out
    assert list(map(float, re.findall(r"has (\S+) (\S+)", said)[0])) == pytest.approx([rate, 0.4])


@pytest.mark.parametrize("counter", ["range", "trange"])
def test_a_loop_is_forked_on_edited_code_and_for_more_epochs(project, counter):
    text, loop = LOOP.replace("in range(", f"in {counter}("), "script_adapter=loop"
    project.write("own.py", text)
    project.commit()
    project.launch("script=own.py", "exp_suffix=alone", "--", "--epochs", "4")
    project.set("stop_after", 7)
    project.launch("script=own.py", loop, "--", "--epochs", "3", code=143)
    project.unset("stop_after")
    project.write("own.py", text.replace("    for batch", "    if epoch > 9: break\n    for batch"))
    project.commit()
    project.call("fork", project.run().name)
    first = project.run("default_fork")
    project.call("fork", first.name, "--", "--epochs", "4")
    second = project.run("default_fork2")
    assert (steps(first), steps(second)) == ((7, 15), (15, 20))
    assert second.weights == project.run("alone").weights
    runs = project.run(), first, second
    assert [len(list(run.path.glob("mine/*"))) for run in runs] == [1, 3, 4]
    project.call("fork", project.run().name, "--", "--batch", "2")
    assert steps(project.run("default_fork3")) == (7, 25)


def test_a_fork_of_a_loop_survives_a_stop_and_names_a_loop_that_it_cannot_find(project):
    text = (ROOT / "tests/programs/loops.py").read_text()
    project.write("loops.py", text)
    project.commit()
    alone = project.launch("script=loops.py", "exp_suffix=alone", "--", "own_checkpoints")
    project.env["ENDS"] = json.dumps({0: (6, signal.SIGTERM)})
    project.launch("script=loops.py", "script_adapter=loop", "--", "own_checkpoints", code=143)
    project.env["ENDS"] = json.dumps({0: (10, signal.SIGTERM)})
    project.call("fork", project.run().name, code=143)
    ended = project.run("default_fork").train_on()
    assert re.findall("FINAL .*", ended.text) == re.findall("FINAL .*", alone.text) != []
    project.env["ENDS"] = "{}"
    project.write("loops.py", text.replace("own_checkpoints", "renamed"))
    project.commit()
    said = project.call("fork", project.run().name, "script_args=renamed", code=1).out
    assert "fork cannot go on" in said or "init_from has" in said


@pytest.mark.sampled("^(lora|loop)$")
@pytest.mark.parametrize("words", ["whole", "lora", "loop", "loop lora"])
def test_an_export_is_what_from_pretrained_loads(project, words):
    import peft
    from transformers import AutoModelForCausalLM

    project.write("lm.py", LANGUAGE_MODEL)
    project.commit()
    project.launch("script=lm.py", "script_adapter=loop", "--", *words.split())
    run = project.run()
    project.call("export", run.name, "-o", "exported")
    model = AutoModelForCausalLM.from_pretrained(
        run.path / "base" if "lora" in words else project.path / "exported"
    )
    if "lora" in words:
        model = peft.PeftModel.from_pretrained(model, str(project.path / "exported"))
    logits = model.eval()(torch.arange(32).view(8, 4) % 16).logits
    assert torch.allclose(logits, torch.load(run.path / "logits.pt"), atol=1e-6)


def test_a_scripts_own_checkpoint_is_exported_without_what_stands_beside_the_weights(project):
    state = "dict(model={'module.w': torch.ones(2)}, ema={'w': torch.zeros(2)}, args=Namespace())"
    project.write("own.py", f"from argparse import *\nimport torch\ntorch.save({state}, 'last.pt')")
    project.commit()
    project.launch("script=own.py", "script_checkpoint=last.pt")
    for flags, value in ([], 1), (["--model", "ema"], 0):
        project.call("export", project.run().name, "-o", f"{value}.safetensors", *flags)
        assert (
            safetensors.torch.load_file(project.path / f"{value}.safetensors")["w"].tolist()
            == [value] * 2
        )


@pytest.mark.unforked
def test_a_scripts_wandb_run_is_the_same_in_each_attempt_and_a_second_one_is_another(project):
    text = """
import os, wandb
for _ in range(2):
    with wandb.init() as run:
        print("id is", run.id)
os.environ["SNAPLAUNCH_ATTEMPT"] == "0" and os.kill(os.getpid(), 9)
"""
    project.write("own.py", text)
    project.commit()
    ids = re.findall(
        "id is (.*)", project.launch("script=own.py", "recovery.restart_scripts=true").out
    )
    assert ids[:2] == ids[2:]
    assert len(set(ids)) == 2


def test_a_fork_of_a_loop_writes_where_its_own_flags_say(project, tmp_path):
    text = LOOP.replace('os.path.abspath("mine")', "given.out")
    project.write("own.py", text.replace("given = ", 'parser.add_argument("--out")\ngiven = '))
    project.commit()
    old, new = tmp_path / "old", tmp_path / "new"
    project.launch("script=own.py", "script_adapter=loop", "--", "--epochs", "1", "--out", old)
    longer = "fork", project.run().name, "--", "--epochs", "2"
    assert "would write over" in project.call(*longer, code=2).err
    project.call(*longer, "--out", new)
    assert [sorted(os.listdir(folder)) for folder in (old, new)] == [["0.pt"], ["0.pt", "1.pt"]]


def test_a_fork_goes_on_from_the_last_weights_and_still_knows_the_best(project):
    text = (project.path / "hf.py").read_text().replace("[EarlyStoppingCallback(3)]", "[]")
    project.write(
        "hf.py", text.replace("learning_rate=", "lr_scheduler_type='constant', learning_rate=")
    )
    project.commit()
    project.launch(
        "script=hf.py", "exp_suffix=alone", "--", "best", "unaugmented", "size=16", "epochs=4"
    )
    project.launch("script=hf.py", "--", "best", "unaugmented", "size=16", "epochs=2")
    assert "took no step" in project.call("fork", project.run().name).out
    project.call("fork", project.run().name, "--", "epochs=4")
    runs = project.run("alone"), project.run("default_fork2")
    alone, fork = (
        [row["eval_loss"] for row in run.metrics if row["step"] > 4 and "eval_loss" in row]
        for run in runs
    )
    assert fork == pytest.approx(alone, rel=0.02)
    weights = [safetensors.torch.load(run.weights)["first.weight"] for run in runs]
    assert weights[0].equal(weights[1])


def test_a_loop_that_failed_before_it_saved_is_forked_from_its_beginning(project):
    project.write("own.py", LOOP.replace("loader = ", "os.mkdir('output/a'), 1 / 0\nloader = "))
    project.commit()
    said = project.launch("script=own.py", "script_adapter=loop", "--", "--epochs", "1", code=1).out
    project.write("own.py", LOOP)
    project.commit()
    assert "has no checkpoint" in project.follow(said).err
    assert steps(project.run("default_fork")) == (0, 5)
