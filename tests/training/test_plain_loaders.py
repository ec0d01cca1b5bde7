"""A session's script that draws from ordinary DataLoaders."""

import io
import itertools
import random
import time
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from snaplaunch.runs.failures import MismatchError
from tests.training.sessions import attempts

STEPS = 14


class Noisy(torch.utils.data.Dataset):
    def __init__(self, length=20):
        self.length, self.own = length, np.random.default_rng(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        noise = torch.rand(()).item() + random.random() + np.random.rand() + self.own.random()  # noqa: NPY002
        return index + noise / 10


class Shuffling(IterableDataset):
    """It draws from a global generator as it goes, and counts its passes."""

    passes = 0

    def __iter__(self):
        left = list(range(10 + (get_worker_info().id if get_worker_info() else 0)))
        while left:
            yield 100 * self.passes + left.pop(int(torch.randint(len(left), ())))
        self.passes += 1


class Pools:
    """A batch sampler that shuffles its list in place, and draws again for each batch."""

    def __init__(self):
        self.indices = list(range(20))

    def __iter__(self):
        random.shuffle(self.indices)
        left = list(self.indices)
        while left:
            yield [left.pop(random.randrange(len(left))) for _ in range(4)]


def forever(loader):
    for epoch in itertools.count():
        getattr(loader.sampler, "set_epoch", id)(epoch)
        yield from loader


class Again:
    def __init__(self, loader):
        self.loader, self.iterator = loader, iter(loader)

    def __next__(self):
        try:
            return next(self.iterator)
        except StopIteration:
            self.iterator = iter(self.loader)
            return next(self.iterator)


def own_generator(**options):
    return DataLoader(Noisy(), 4, True, generator=torch.Generator().manual_seed(1), **options)


def by_epoch(**options):
    return DataLoader(data := Noisy(), 4, sampler=DistributedSampler(data, 1, 0), **options)


LOADERS = {
    "shuffled": lambda **options: DataLoader(Noisy(), 4, shuffle=True, **options),
    "own generator": own_generator,
    "set_epoch": by_epoch,
    "own sampler": lambda **options: DataLoader(Noisy(), batch_sampler=Pools(), **options),
    "stream": lambda **options: DataLoader(Shuffling(), 4, **options),
}
WORKERS = {
    "alone": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 3, "persistent_workers": True},
}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def seen(folder, make_batches, stops=()):
    found = {}

    def script(session, steps):
        session.register(model=torch.nn.Linear(1, 1))
        batches = make_batches()
        for step in steps(STEPS):
            torch.rand(step), random.random()
            found[step] = next(batches).tolist()

    attempts(script, folder, stops)
    return found


@pytest.mark.parametrize("wrap", [forever, Again])
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("loader", LOADERS)
def test_the_batches_are_those_of_an_unbroken_run(tmp_path, loader, workers, wrap):
    def make():
        return wrap(LOADERS[loader](**WORKERS[workers]))

    assert seen(tmp_path / "a", make, (1, 4, 5, 6, 10, 12)) == seen(tmp_path / "b", make)


def test_a_generator_may_stand_in_a_folder_with_our_name(tmp_path):
    moved = forever.__code__.replace(co_filename="/data/snaplaunch-runs/code/train.py")
    again = types.FunctionType(moved, globals())

    def make():
        return again(by_epoch())

    assert seen(tmp_path / "broken", make, (5, 10)) == seen(tmp_path / "whole", make)


def test_persistent_workers_come_back_after_a_pass_that_was_cut_short(tmp_path):
    def script(session, steps):
        session.register(model=torch.nn.Linear(1, 1))
        loader = DataLoader(Noisy(40), 4, shuffle=True, num_workers=2, persistent_workers=True)
        for step in steps(5):
            found.append([batch.tolist() for batch in itertools.islice(loader, step % 3 + 1)])

    found = []
    attempts(script, tmp_path / "broken", (1, 2, 3))
    attempts(script, tmp_path / "unbroken")
    assert found[:5] == found[5:]


def test_a_script_that_opens_its_loader_by_the_step_gets_a_whole_pass(tmp_path):
    def script(session, steps):
        session.register(model=torch.nn.Linear(1, 1))
        loader, each_step = (DataLoader(range(size), 4, shuffle=True) for size in (8, 40))
        for step in steps(6):
            if step % 2:
                batches = iter(loader)
            fresh = iter(each_step)
            found.append((next(batches).tolist(), next(fresh).tolist()))

    found = []
    attempts(script, tmp_path / "broken", (2, 4))
    attempts(script, tmp_path / "unbroken")
    assert found[:6] == found[6:]


@pytest.mark.parametrize("skips_epochs", [False, True])
def test_a_loop_for_each_epoch_gets_a_pass_for_each(tmp_path, skips_epochs):
    def script(session, steps):
        session.register(model=torch.nn.Linear(1, 1))
        loader = DataLoader(range(8), 2, shuffle=True)
        for epoch in range(1 + skips_epochs * session.step // 4, 4):
            found.extend((step, x.tolist()) for step, x in zip(steps(4 * epoch), loader))  # noqa: B905

    found = []
    attempts(script, tmp_path / "broken", (2, 4, 9))
    attempts(script, tmp_path / "unbroken")
    assert found[:12] == found[12:]


@pytest.mark.parametrize("workers", [0, 1])
def test_nothing_is_loaded_again(tmp_path, workers):
    class Noting(Noisy):
        def __getitem__(self, index):
            with (tmp_path / "loaded").open("a") as file:
                print(index, file=file)
            return index

    seen(tmp_path / "run", lambda: forever(DataLoader(Noting(STEPS), num_workers=workers)), (9,))
    loaded = list(map(int, (tmp_path / "loaded").read_text().split()))
    assert (loaded[:9], min(loaded[9:])) == (list(range(9)), 9)


def test_a_stream_that_gives_other_samples_stops_the_run(tmp_path):
    class FromFile(IterableDataset):
        def __iter__(self):
            return map(int, (tmp_path / "rows").read_text().split())

    def make():
        (tmp_path / "rows").write_text(" ".join(map(str, range(next(firsts), 99))))
        return iter(DataLoader(FromFile(), 2))

    firsts = iter([0, 1])
    with pytest.raises(
        MismatchError, match="the loader of FromFile gives other samples at batch 3"
    ):
        seen(tmp_path / "run", make, (3,))


def test_a_stream_may_keep_a_list_of_open_files(tmp_path):
    class FromFiles(IterableDataset):
        def __init__(self):
            self.files = []

        def __iter__(self):
            self.files[:] = [io.StringIO("1\n2\n3\n"), io.StringIO("4\n5\n")]
            return map(int, itertools.chain(*self.files))

    def make():
        return forever(DataLoader(FromFiles(), 2))

    assert seen(tmp_path / "a", make, (2, 7)) == seen(tmp_path / "b", make)


def test_a_stream_that_nobody_could_repeat_goes_on(tmp_path, capsys):
    class ByClock(IterableDataset):
        def __iter__(self):
            return iter(random.Random(time.time_ns()).sample(range(999), 99))

    assert len(seen(tmp_path, lambda: iter(DataLoader(ByClock(), 2)), (3,))) == STEPS
    assert "close at step 3 (the loader of ByClock" in capsys.readouterr().err
