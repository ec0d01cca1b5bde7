"""An ordinary Lightning script. It has no checkpoint code, and resumes exactly.

snaplaunch launch script=train.py procs_per_node=2 -- --devices 2
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.net(inputs), inputs.sum(1, keepdim=True))
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


parser = argparse.ArgumentParser()
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

lightning.seed_everything(0)
trainer = lightning.Trainer(
    num_nodes=arguments.nodes,
    devices=arguments.devices,
    max_epochs=arguments.epochs,
    log_every_n_steps=8,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Regression(), DataLoader(torch.randn(512, 4), batch_size=16, shuffle=True))
