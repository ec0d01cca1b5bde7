"""Neither a step nor a score of an adapted script is lost."""

import json

import pytest

pytestmark = pytest.mark.slow

OWN_WANDB = """
import os, signal, lightning, psutil, torch, wandb
from lightning.pytorch.loggers import WandbLogger
from task import Net, Points

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, batch):
        if self.global_step == 2:
            helpers = psutil.Process().children(recursive=True)
            for helper in helpers:
                helper.kill()
            psutil.wait_procs(helpers, 5)
            os.kill(os.getpid(), signal.SIGTERM)
        loss = self.net(**batch)["loss"]
        for _ in range(3):
            self.logger.experiment.log({"direct": 1})
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

logger = WandbLogger(save_dir="output")
trainer = lightning.Trainer(max_epochs=1, logger=logger, log_every_n_steps=1)
trainer.fit(Model(), torch.utils.data.DataLoader(Points(40), 4))
"""


def test_a_stop_saves_though_it_has_ended_the_scripts_wandb(project):
    project.write("own.py", OWN_WANDB)
    project.commit()
    assert "Step 3 is saved" in project.launch("script=own.py", code=143).text
    assert [row["step"] for row in project.run().metrics] == [1, 2, 3]


def test_a_stop_that_saved_nothing_says_where_the_run_goes_on(project):
    project.set("fault", "os.kill(os.getpid(), signal.SIGTERM); time.sleep(1); 1 / 0")
    said = "The stop saved nothing, so a resume goes on from step 2."
    assert said in project.launch("script=lit.py", "training.checkpoint_every=2", code=143).text
    run = project.run()
    assert said in project.call("status", run.name).out
    assert "resuming at step 2" in project.launch("script=lit.py", "resume=latest").text


TESTS_AFTERWARDS = """
import os
from task import Points
from hf import trainer
print("scores", [trainer.evaluate(Points(size))["eval_loss"] for size in (5, 6)])
raise SystemExit(os.environ["SNAPLAUNCH_ATTEMPT"] == "0")
"""


def test_a_test_score_is_kept_apart_from_the_validation_also_after_a_resume(project):
    project.write("tested.py", TESTS_AFTERWARDS)
    project.commit()
    project.launch("script=tested.py", "script_args=steps=4", code=1)
    run = project.run()
    first = run.steady_metrics
    printed = (
        project.launch("script=tested.py", "resume=latest")
        .out.partition("scores ")[2]
        .splitlines()[0]
    )
    for rows in (first, run.metrics):
        assert [row["step"] for row in rows if "eval_loss" in row] == [0, 2, 4]
        later = [row[name] for row in rows if (name := "after_training/eval_loss") in row]
        assert later == json.loads(printed)
    best = min(row["eval_loss"] for row in first if "eval_loss" in row)
    assert json.loads(project.call("compare", "--json").out)[0]["best"] == best


@pytest.mark.parametrize("script", ["script=lit.py", "script=hf.py"])
def test_validation_and_saving_are_not_counted_as_training(unbroken, script):
    seconds = unbroken(script, "script_args=''", "procs_per_node=1").status["seconds"]
    spent = {name for name, value in seconds.items() if value}
    assert spent == {"training", "validation", "saving", "start_up"}
