"""The work that every contender does. As a script, it is the plainest torchrun program."""

import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def mlp() -> nn.Module:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))

    def announce(*_: object) -> None:
        print("first step at", time.time(), flush=True)
        hook.remove()

    if "ANNOUNCE_STEP" in os.environ:
        hook = model.register_forward_hook(announce)
    return model


def noise() -> TensorDataset:
    return TensorDataset(torch.randn(32_000, 32), torch.randint(10, (32_000,)))


class OwnNoise(torch.utils.data.Dataset):
    """The same samples from a class of the user's, which we must seed."""

    def __init__(self) -> None:
        self.inputs, self.targets = noise().tensors

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs[index], self.targets[index]


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    inputs, targets = next(iter(DataLoader(noise(), 16, shuffle=True)))
    nn.functional.cross_entropy(model(inputs), targets).backward()
    optimizer.step()
    torch.distributed.destroy_process_group()
