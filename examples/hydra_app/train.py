"""An ordinary Hydra application, with Lightning. Its own overrides follow `--`.

snaplaunch launch hydra_app=train.py -m -- lr=0.1,0.01
python train.py -m hydra/launcher=snaplaunch lr=0.1,0.01
"""

import hydra
import lightning
import torch
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import DataLoader


class Sine(lightning.LightningModule):
    def __init__(self, width: int, lr: float) -> None:
        super().__init__()
        self.net, self.lr = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1)), lr

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(inputs), inputs.sin())

    def validation_step(self, inputs: torch.Tensor) -> None:
        self.log("val/loss", self.training_step(inputs))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config: DictConfig) -> float:
    lightning.seed_everything(config.seed)
    training, held_out = (2 * torch.randn(1280, 1)).split(1024)
    trainer = lightning.Trainer(
        devices=1, max_epochs=config.epochs, logger=False, enable_progress_bar=False
    )
    model = Sine(config.width, config.lr)
    trainer.fit(model, DataLoader(training, 32, shuffle=True), DataLoader(held_out, 256))
    return trainer.callback_metrics["val/loss"].item()


if __name__ == "__main__":
    main()
