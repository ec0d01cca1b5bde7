"""A Lightning script with no checkpoint code."""

import os

import task  # noqa: F401 (first, since it makes the other imports faster)

# isort: split
import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from task import RANKS, Net, Points, Stream, after_training, option
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.mean = Net(), torchmetrics.MeanMetric()
        self.best = torchmetrics.MinMetric()
        self.automatic_optimization = not option("manual")

    def on_train_start(self):
        self.best.reset()
        torch.nn.init.normal_(self.net.last.weight, std=0.1)

    def on_train_epoch_start(self):
        (optimizer,) = self.trainer.optimizers
        optimizer.param_groups[0]["eps"] *= 10
        if self.current_epoch == 1:
            optimizer.add_param_group({"params": self.net.first.parameters()})

    def training_step(self, batch, index):
        loss = self.net(**batch)["loss"]
        self.mean(loss)
        self.log("train/mean", self.mean, on_step=False, on_epoch=True)
        self.log("train/loss", loss, on_epoch=True, batch_size=4, sync_dist=not option("unsynced"))
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        self.optimizers().step()
        return None  # the gradients are left to pile up

    def validation_step(self, batch):
        loss = self.net(**batch)["loss"]
        self.log("val/loss", loss, sync_dist=True, batch_size=4)
        self.best.update(loss)

    def on_validation_epoch_end(self):
        self.log("val/best", self.best.compute())

    def test_step(self, batch):
        self.log("test/loss", self.net(**batch)["loss"], batch_size=4)

    def configure_optimizers(self):
        early = [*self.net.last.parameters(), *self.net.middle.parameters()]
        optimizer = torch.optim.Adam(early, lr=0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "train/loss_epoch"}]


def fit(model, seed):
    trainer = lightning.Trainer(
        strategy=option("strategy", "ddp" if RANKS > 1 else "auto"),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", "1")),
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        max_epochs=option("epochs", 3),
        accumulate_grad_batches=1 if option("manual") else 2,
        val_check_interval=3,
        log_every_n_steps=1,
        callbacks=[callbacks.ModelCheckpoint(monitor="val/loss", mode="max")],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(
        Stream() if option("stream") else Points(option("size", 20) * RANKS),
        batch_size=4,
        shuffle=not option("stream"),
        num_workers=option("workers"),
        persistent_workers=bool(option("persistent")),
        generator=torch.Generator().manual_seed(seed) if option("generator") else None,
    )
    held_out = DataLoader(Points(8 * RANKS, augments=False), batch_size=4)
    trainer.fit(model, loader, held_out)
    if option("best"):
        trainer.test(dataloaders=held_out, ckpt_path="best", verbose=False)


if __name__ == "__main__":
    if not option("unseeded"):
        lightning.seed_everything(0)
    model = Model()
    for number in range(option("fits", 1)):
        fit(model, number)
    after_training(model.net)
