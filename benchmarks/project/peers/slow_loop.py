"""A model whose step takes a second. As a script, a bare loop that prints the time of its steps."""

import sys
import time

import torch
from torch import nn
from work import mlp, noise


def slow_mlp() -> nn.Module:
    model = mlp()
    model.register_forward_hook(lambda *_: time.sleep(1))
    return model


if __name__ == "__main__":
    model = slow_mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    batches = iter(torch.utils.data.DataLoader(noise(), 32, shuffle=True))
    start = time.time()
    for _, (inputs, targets) in zip(range(int(sys.argv[1])), batches, strict=False):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    print(time.time() - start)
