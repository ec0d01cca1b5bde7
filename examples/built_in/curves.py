"""A model and data for the built-in loop, named by the files in configs/.

snaplaunch launch frequency=5
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1))


def sine(frequency: float) -> tuple[TensorDataset, TensorDataset]:
    def part(count: int) -> TensorDataset:
        inputs = 2 * torch.rand(count, 1) - 1
        return TensorDataset(inputs, torch.sin(frequency * inputs))

    return part(2000), part(200)


def mean_error(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (outputs - targets).abs().mean()
