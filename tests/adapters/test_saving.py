"""An adapter's checkpoints follow the same rules as a session's."""

import pytest
import torch

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize(
    ("script", "key"), [("script=lit.py", "state_dict"), ("script=hf.py", "model")]
)
SMALL = """
import os, pathlib, time, lightning, torch
from task import CONTROL, Net, Points, after_training

class Base(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), 0.01)

{model}

if __name__ == "__main__":
    lightning.seed_everything(0)
    model = Model()
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader(Points(40), 4))
    after_training(model.net)
"""
SCRIPT = "script=small.py"


def write(project, model):
    project.write("small.py", SMALL.format(model=model))
    project.commit()


def stop_and_resume(project):
    project.set("stop_after", 4)
    project.launch(SCRIPT, code=143)
    project.unset("stop_after")
    project.launch(SCRIPT, "resume=latest")
    assert [attempt["start_step"] for attempt in project.run().attempts] == [0, 4]


@both
def test_weights_that_are_not_finite_end_the_run_and_replace_no_checkpoint(project, script, key):
    project.set("fault", "sys._getframe(2).f_locals['self'].last.weight.data.fill_(float('nan'))")
    project.launch(script, "training.checkpoint_every=1", "training.keep_checkpoints=1", code=1)
    run = project.run()
    assert (run.status["failure"]["kind"], len(run.checkpoints)) == ("diverged", 1)
    (path,) = run.output.glob("checkpoints/*/state.pt")
    state = torch.load(path, weights_only=True)
    assert all(tensor.isfinite().all() for tensor in state[key].values())


def test_a_parameter_that_is_infinite_by_design_is_no_divergence(project):
    model = """
class Model(Base):
    def __init__(self):
        super().__init__()
        self.mask = torch.nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
"""
    write(project, model)
    stop_and_resume(project)


def test_a_scheduler_that_holds_a_lambda_resumes_exactly(project):
    model = """
class Model(Base):
    def configure_optimizers(self):
        class Decay(torch.optim.lr_scheduler.LRScheduler):
            def __init__(self, optimizer):
                self.rate = lambda step: 0.1 / (1 + step)
                super().__init__(optimizer)

            def get_lr(self):
                return [self.rate(self.last_epoch)]

        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": Decay(optimizer), "interval": "step"}]
"""
    write(project, model)
    stop_and_resume(project)
    project.launch(SCRIPT, "script_adapter=null", "exp_suffix=alone")
    assert project.run().weights == project.run("alone").weights


def test_state_that_cannot_be_saved_ends_the_run_after_one_step(project):
    model = """
class Model(Base):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = {"log": open(os.devnull)}
"""
    write(project, model)
    project.launch(SCRIPT, code=1)
    status = project.run().status
    assert status["step"] == 1
    assert "Cannot checkpoint extra.log (cannot pickle" in status["failure"]["message"]
    assert "script_adapter=null" in status["failure"]["message"]
    project.launch(SCRIPT, "script_adapter=null", "exp_suffix=advised")


def test_a_write_that_fails_ends_the_run_with_its_cause(project):
    project.set("fault", "torch.save = lambda *_: 1 / 0")
    project.launch("script=hf.py", code=1)
    assert "ZeroDivisionError" in project.run().status["failure"]["message"]


def test_training_goes_on_while_its_copy_is_written(project):
    model = """
save = torch.save

def save_late(*arguments):
    for _ in range(3000):
        if (CONTROL / "went_on").exists():
            return save(*arguments)
        time.sleep(0.01)
    raise TimeoutError("training waits for the write")

class Model(Base):
    def on_train_batch_start(self, batch, index):
        torch.save = save_late
        if self.global_step == 4:
            save(self.state_dict(), CONTROL / "at_4.pt")
        if self.global_step == 7:
            (CONTROL / "went_on").touch()
"""
    write(project, model)
    project.launch(SCRIPT, "training.checkpoint_every=4")
    saved = torch.load(project.run().output / "checkpoints/step_4/state.pt")["state_dict"]
    torch.testing.assert_close(saved, torch.load(project.control / "at_4.pt"), rtol=0, atol=0)


def test_a_checkpoint_is_mapped_while_it_loads_and_then_let_go(project):
    model = """
def note():
    with open(CONTROL / "mapped", "a") as file:
        print("state.pt" in pathlib.Path("/proc/self/maps").read_text(), file=file)

class Model(Base):
    def on_load_checkpoint(self, checkpoint):
        note()

    def on_train_epoch_end(self):
        note()
"""
    write(project, model)
    stop_and_resume(project)
    first, *_, last = (project.control / "mapped").read_text().split()
    assert (first, last) == ("True", "False")


def test_lightning_opens_the_checkpoint_and_taking_its_weights_runs_none_of_its_code(project):
    model = """
def rebuild():
    (CONTROL / "ran").touch()
    return Setting()

class Setting:
    def __reduce__(self):
        return rebuild, ()

class Model(Base):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["setting"] = Setting()

    def on_train_start(self):
        (CONTROL / "ran_at_start").write_text(str((CONTROL / "ran").exists()))
        torch.save(self.state_dict(), CONTROL / "start.pt")
"""
    write(project, model)
    project.write(
        "opens.py",
        "import sys, torch\nfrom small import *\n"
        "model = Model.load_from_checkpoint(sys.argv[1], weights_only=False)\n"
        "torch.save(model.state_dict(), CONTROL / 'opened.pt')",
    )
    project.commit()
    project.launch(SCRIPT)
    run = project.run()
    project.launch("script=opens.py", "--", run.output / "checkpoints/step_10/state.pt")
    project.unset("ran")
    project.launch(SCRIPT, f"init_from={run.name}", "exp_suffix=heir")
    assert (project.control / "ran_at_start").read_text() == "False"
    taken, opened = (torch.load(project.control / name) for name in ("start.pt", "opened.pt"))
    torch.testing.assert_close(taken, opened, rtol=0, atol=0)
    assert taken["net.middle.0.num_batches_tracked"] == 10
