"""An ordinary torchrun script, which knows nothing of snaplaunch.

snaplaunch launch script=train.py script_args='--epochs 3' procs_per_node=2
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--out", type=Path, default=Path("output"))
arguments = parser.parse_args()

on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for epoch in range(arguments.epochs):
    for inputs in torch.randn(20, 32, 4, device=device):
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch} on {dist.get_world_size()} ranks: loss {loss.item():.4f}")
        arguments.out.mkdir(exist_ok=True)
        torch.save(model.module.state_dict(), arguments.out / "model.pt")
dist.destroy_process_group()
