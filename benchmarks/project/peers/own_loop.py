"""A hand-written loop over a DataLoader, which prints its first step's time and its median step."""

import itertools
import statistics
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

WIDTH, STEPS = int(sys.argv[1]), int(sys.argv[2])


def main() -> None:
    model = nn.Sequential(nn.Linear(32, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
    optimizer = torch.optim.AdamW(model.parameters())
    loader, times = DataLoader(torch.randn(16 * STEPS, 32), 32, shuffle=True), []
    for _ in range(2):
        for inputs in loader:
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()
            times.append(time.time())
    print("took a step at", times[0])
    print("median of", statistics.median(b - a for a, b in itertools.pairwise(times)))


main()
