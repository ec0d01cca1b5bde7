"""A loop as people write them by hand. It knows nothing of snaplaunch.

It has loader workers, noise, a schedule and an average of the weights. Its own checkpoint at each
epoch's end leaves most of that out, and it loads that checkpoint if it finds one.

snaplaunch launch script=train.py script_adapter=loop procs_per_node=2 -- --epochs 20
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

LAST = Path("output/last.pt")


class Waves(Dataset):
    def __init__(self, count: int) -> None:
        self.points = torch.rand(count, 2, generator=torch.Generator().manual_seed(count))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        point = self.points[index]
        return point + 0.01 * torch.randn(2), torch.sin(6 * point).sum(0, keepdim=True)


def train_one_epoch(model, average, optimizer, loader, device) -> float:
    total = 0.0
    for inputs, targets in loader:
        loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        average.update_parameters(model.module)
        total += loss.item()
    return total / len(loader)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    epochs = parser.parse_args().epochs

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(dist.get_rank())
    net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1)).to(device)
    model, average = nn.parallel.DistributedDataParallel(net), AveragedModel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    data = Waves(640)
    loader = DataLoader(data, 16, sampler=DistributedSampler(data), num_workers=1)

    first = 0
    if LAST.exists():
        saved = torch.load(LAST, device)
        net.load_state_dict(saved["model"])
        first = saved["epoch"] + 1

    for epoch in range(first, epochs):
        loader.sampler.set_epoch(epoch)
        loss = train_one_epoch(model, average, optimizer, loader, device)
        schedule.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss:.4f}")
            LAST.parent.mkdir(exist_ok=True)
            torch.save({"model": net.state_dict(), "epoch": epoch}, LAST)
    if dist.get_rank() == 0:
        save_file(average.module.state_dict(), LAST.with_name("final.safetensors"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
