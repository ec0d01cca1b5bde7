"""Training loops as people write them. The first argument names one, and it prints its weights.

The variable ENDS maps an attempt to the step in which it sends itself a signal, and that signal.
"""

import copy
import glob
import hashlib
import itertools
import json
import os
import random
import shutil
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset
from tqdm import tqdm

from snaplaunch.client import StatusBlock

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
if RANKS > 1:
    dist.init_process_group("gloo")
random.seed(RANK)
np.random.seed(RANK)  # noqa: NPY002
torch.manual_seed(RANK)
ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


class Noisy(Dataset):
    def __init__(self, length=16):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return ROWS[index] + 0.1 * torch.randn(4) + 0.1 * random.random()


class Stream(IterableDataset):
    def __iter__(self):
        return (ROWS[random.randrange(16)] for _ in range(16))


def shuffled(data=None, **options):
    return DataLoader(Noisy() if data is None else data, 4, shuffle=True, **options)


def build():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    return model, torch.optim.Adam(model.parameters(), 0.05)


def end_if_asked():
    beat = StatusBlock.inherited().read()
    ends = json.loads(os.environ.get("ENDS", "{}"))
    step, number = ends.get(os.environ.get("SNAPLAUNCH_ATTEMPT"), (0, 0))
    if not RANK and beat.role.sends_heartbeats and 0 < step <= beat.step + 1:
        time.sleep(0.3 * (number == 9))  # for the checkpoint before to reach the disk
        os.kill(os.getpid(), number)


def loss_of(model, batch):
    end_if_asked()
    return (model(batch)[:, 0] - batch.sum(1)).square().mean()


def update(model, optimizer, batch, scale=1.0):
    optimizer.zero_grad()
    loss = loss_of(model, batch) * scale
    loss.backward()
    optimizer.step()
    return loss.item()


def evaluate(model):
    model.eval()
    with torch.no_grad():
        losses = [model(batch).square().mean().item() for batch in DataLoader(Noisy(), 8)]
    model.train()
    return sum(losses)


def one_epoch(model, optimizer, batches):
    total = count = 0
    for count, batch in enumerate(batches, 1):
        total += update(model, optimizer, batch, 1 + total / 100 + count / 10)
    return total / count


def epochs(wrap=lambda loader: loader, **options):
    model, optimizer = build()
    sampler = DistributedSampler(Noisy(), 1, 0, seed=RANK)
    loader = DataLoader(Noisy(), 4, sampler=sampler, **options)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    average, history = copy.deepcopy(getattr(model, "module", model)), [evaluate(model)]
    for epoch in range(3):
        sampler.set_epoch(epoch)
        history.append(one_epoch(model, optimizer, wrap(loader)))
        average[0].weight.data.lerp_(next(model.parameters()), 0.5)
        history.append(evaluate(model))
        scheduler.step()
    return model, average, history


def workers():
    return epochs(num_workers=2)


def persistent_workers():
    return epochs(num_workers=2, persistent_workers=True)


def bar():
    return epochs(tqdm)


def logging_generator():
    def logged(loader):
        seen = 0
        for number, batch in enumerate(loader):
            yield batch * (1 + seen / 100)
            seen += len(batch)
            print(number, seen)

    return epochs(logged)


def prefetching():
    def ahead(loader):
        waiting = None
        for batch in loader:
            noisy = batch + torch.rand(())
            if waiting is not None:
                yield waiting
            waiting = noisy
        yield waiting

    return epochs(lambda loader: tqdm(ahead(loader)))


def prefetching_object():
    class Prefetcher:
        def __init__(self, loader):
            self.batches = iter(loader)
            self.waiting = next(self.batches)

        def __iter__(self):
            return self

        def __next__(self):
            if self.waiting is None:
                raise StopIteration
            batch, self.waiting = self.waiting, next(self.batches, None)
            return batch

    globals()["Prefetcher"], Prefetcher.__qualname__ = Prefetcher, "Prefetcher"
    return epochs(Prefetcher)


def filtering():
    return epochs(lambda loader: (b for b in itertools.chain(loader, loader) if b.sum() > -1))


def own_shuffle():
    def batches(_):
        for indices in torch.randperm(16).split(4):
            yield ROWS[indices]

    return epochs(batches)


def new_loader_each_epoch():
    return epochs(lambda _: tqdm(shuffled(Subset(Noisy(), random.choices(range(16), k=16)))))


def stream():
    return epochs(lambda _: DataLoader(Stream(), 4))


def cycling():
    other = shuffled(Noisy(8))
    return epochs(lambda loader: map(torch.add, loader, itertools.cycle(other)))


def bar_over_a_variable():
    (model, optimizer), loader = build(), shuffled()
    for epoch in tqdm(range(3)):
        batches = enumerate(loader)
        progress = tqdm(batches, total=len(loader))
        for number, batch in progress:
            progress.set_description(str(update(model, optimizer, batch, 1 + epoch + number)))
    return (model,)


def next_of_an_iterator():
    (model, optimizer), loader = build(), shuffled()
    batches, step = iter(loader), 0
    while step < 12:
        try:
            batch = next(batches)
        except StopIteration:
            batches = iter(loader)
            batch = next(batches)
        update(model, optimizer, batch)
        step += 1
    return (model,)


def next_of_a_generator():
    def forever(loader):
        for epoch in itertools.count():
            for batch in loader:
                yield batch + epoch

    def noise():
        level = 0.0
        while True:
            level += random.random()
            yield level

    (model, optimizer), batches, levels = build(), forever(shuffled()), noise()
    for _ in range(3):
        first = next(batches)
        for batch in itertools.islice(batches, 4):
            update(model, optimizer, batch + first, next(levels))
    return (model,)


def accumulation():
    (model, optimizer), scaler = build(), torch.amp.GradScaler("cpu", growth_interval=3)
    batch, step = ROWS[:4], 0
    while True:
        if step % 5 == 0 and evaluate(model) < 0:
            break
        for _ in range(2):
            scaler.scale(loss_of(model, batch)).backward()
            batch = ROWS[torch.randint(16, (4,))]
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        step += 1
        if step == 12:
            break
    return (model,)


def two_optimizers():
    (one, fast), (other, slow) = build(), build()
    for epoch in range(3):
        for number, batch in enumerate(shuffled()):
            (loss_of(one, batch) * loss_of(other, batch)).backward()
            fast.step()
            fast.zero_grad()
            if (number + epoch) % 3 == 2:
                slow.step()
                slow.zero_grad()
    return one, other


def by_hand():
    cell, state = nn.RNNCell(4, 4), torch.zeros(4, 4)
    for _epoch in range(3):
        for start in range(0, 16, 4):
            end_if_asked()
            cell.zero_grad()
            state = cell(ROWS[start : start + 4], state.detach())
            state.square().mean().backward()
            for weight in cell.parameters():
                weight.data.add_(weight.grad, alpha=-0.1)
    return (cell,)


def loops_in_a_row():
    """The way to the second loop depends on counters that it changes, and on chance."""
    (model, optimizer), loader, steps = build(), shuffled(Noisy(8)), 0
    for _ in range(4):
        if steps >= 12:
            break
        scale = one_epoch(model, optimizer, loader)
        if steps % 4 == 0 and random.random() < 0.9:
            for batch in loader:
                update(model, optimizer, batch, scale)
                steps += 1
        steps += 2
    return model, [steps]


def until(model, optimizer, last):
    for step in itertools.count(1):
        loss = update(model, optimizer, ROWS[torch.randperm(16)[:4]])
        if step == last:
            return loss


def phases():
    (model, optimizer), loader = build(), shuffled(num_workers=1, persistent_workers=True)
    for _ in range(1):
        one_epoch(model, optimizer, loader)
        torch.save(model.state_dict(), f"output/best{RANK}.pt")
    noise = random.random()
    loss = until(model, torch.optim.SGD(model.parameters(), 0.01 * noise), 4)
    model.load_state_dict(torch.load(f"output/best{RANK}.pt"))
    for batch in loader:
        update(model, optimizer, batch, loss)
        torch.save(model.state_dict(), f"output/best{RANK}.pt")
    return (model,)


def folds():
    scores = []
    for fold in range(3):
        model, optimizer = build()
        scores.append(one_epoch(model, optimizer, shuffled()) + fold)
    return model, scores


def models_made_in_the_loop():
    model, _ = build()
    for _ in range(3):
        local = copy.deepcopy(model)
        one_epoch(local, torch.optim.Adam(local.parameters()), shuffled())
        model.load_state_dict(local.state_dict())
    return (model,)


def own_checkpoints():
    """It resumes by itself, keeps a log, rotates its files, and reads one back as it trains."""
    (model, optimizer), start = build(), 0
    folder = os.environ.get("FOLDER", "output/mine")
    if found := sorted(glob.glob(f"{folder}/epoch_*.pt")):
        saved = torch.load(found[-1])
        model.load_state_dict(saved["model"])
        start = saved["epoch"] + 1
    else:
        shutil.rmtree(folder, ignore_errors=True)
        os.makedirs(folder)
    with open(f"{folder}/log.txt", "w") as log:
        print("epoch loss", file=log)
        for epoch in range(start, 3):
            torch.save(evaluate(model), f"{folder}/score.pt")
            for batch in shuffled():
                scale = 1 + (epoch == start) + torch.load(f"{folder}/score.pt") / 100
                print(epoch, update(model, optimizer, batch, scale), file=log, flush=True)
            torch.save({"model": model.state_dict(), "epoch": epoch}, f"{folder}/partial")
            os.rename(f"{folder}/partial", f"{folder}/epoch_{epoch}.pt")
            if epoch:
                os.remove(f"{folder}/epoch_{epoch - 1}.pt")
    with open(f"{folder}/log.txt") as log:
        return model, [log.read(), sorted(os.listdir(folder))]


def compiled():
    model, optimizer = build()
    fast, loader = torch.compile(model, backend="aot_eager"), shuffled()
    for _ in range(3):
        one_epoch(fast, optimizer, loader)
    return (model,)


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(Noisy(14), 2, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    for _ in range(3 * RANKS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    return (model,)


def fabric():
    from lightning import Fabric

    runtime = Fabric(accelerator="cpu", precision="bf16-mixed")
    model, optimizer = runtime.setup(*build())
    loader = runtime.setup_dataloaders(shuffled())
    for _ in range(3):
        for batch in loader:
            runtime.backward(loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
    return (model,)


def digest(results):
    found = hashlib.sha256()
    for result in results:
        tensors = result.state_dict().values() if isinstance(result, nn.Module) else ()
        found.update(repr([tensor.tolist() for tensor in tensors] or result).encode())
    return found.hexdigest()


if __name__ == "__main__":
    final = digest([*globals()[sys.argv[1]](), [torch.rand(()).item(), random.random()]])
    os.write(1, f"FINAL {RANK} {final}\n".encode())
