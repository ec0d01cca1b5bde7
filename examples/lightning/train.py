"""An ordinary Lightning script, which continues from its own last checkpoint in each link.

snaplaunch launch script=train.py 'script_args=--nodes ${num_nodes} --devices ${procs_per_node}' \\
    slurm=true num_nodes=2 job_sequence_length=4
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(inputs), inputs.sum(1, keepdim=True))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_train_start(self) -> None:
        self.print(f"from epoch {self.current_epoch} on {self.trainer.world_size} ranks")


parser = argparse.ArgumentParser()
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

lightning.seed_everything(0)
trainer = lightning.Trainer(
    strategy="ddp",
    num_nodes=arguments.nodes,
    devices=arguments.devices,
    max_epochs=arguments.epochs,
    callbacks=[ModelCheckpoint("output", filename="last", enable_version_counter=False)],
    logger=False,
    enable_progress_bar=False,
)
last = Path("output/last.ckpt")
loader = DataLoader(torch.randn(512, 4), batch_size=16)
trainer.fit(Regression(), loader, ckpt_path=last if last.exists() else None)
