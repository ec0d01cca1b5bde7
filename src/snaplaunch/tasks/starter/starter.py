"""A model and its data, for snaplaunch's built-in loop. Replace them with your own."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def network(width: int) -> nn.Module:
    """configs/model/starter.yaml names this function, and holds its arguments."""
    return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 2))


def points(count: int) -> tuple[TensorDataset, TensorDataset]:
    """A training set and a validation set of (input, target): is a point in the unit circle?"""
    inputs = torch.randn(count, 2)
    targets = (inputs.norm(dim=1) < 1).long()
    split = count * 9 // 10
    return (
        TensorDataset(inputs[:split], targets[:split]),
        TensorDataset(inputs[split:], targets[split:]),
    )
