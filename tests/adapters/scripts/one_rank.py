"""What works under `python one_rank.py`, and not inside DDP. Its last line says how it trained."""

import os
import sys

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint


class Recomputing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, points):
        guess = checkpoint(self.head, self.body(points), use_reentrant="ddp" not in sys.argv)
        return {"loss": nn.functional.mse_loss(guess, points)}


on_cpu = not torch.cuda.is_available()
if "own_group" in sys.argv:
    torch.distributed.init_process_group("gloo")
model = Recomputing()
if "ddp" not in sys.argv:
    model.hf_device_map = dict.fromkeys(("body", "head"), "cpu" if on_cpu else 0)
    model.to("cpu" if on_cpu else 0)
arguments = transformers.TrainingArguments(
    "output", max_steps=2, save_strategy="no", use_cpu=on_cpu, report_to=[], disable_tqdm=True
)
samples = [{"points": torch.full([3], index / 32)} for index in range(32)]
trainer = transformers.Trainer(model, arguments, train_dataset=samples)
trainer.train()
print("trained:", trainer.accelerator.distributed_type.name, os.environ["LOCAL_RANK"])
