"""What the capture finds under some roots, and that it comes back in place."""

import argparse
import collections
import dataclasses
import io
import itertools
import logging
import pickle
import queue
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from snaplaunch.checkpoints.team import Team
from snaplaunch.ranks.capture.changes import Capture
from snaplaunch.ranks.capture.entries import Changes
from snaplaunch.ranks.digests import Sketch, array_digest, tensor_digest
from snaplaunch.runs import variables
from snaplaunch.runs.checks import Result

Box = types.SimpleNamespace


def stored(capture):
    torch.save(capture.save().gathered(Team()), file := io.BytesIO())
    return file.getvalue()


def restore(capture, content):
    changes = Changes.of_rank(torch.load(io.BytesIO(content), weights_only=True), 0)
    return capture.restore(changes) + capture.unfaithful()


def watch(root):
    return Capture({"root": root}, with_globals=False)


def moved(build, change, other=None):
    """Return an object that was changed, a new one that took its changes, and the findings."""
    torch.manual_seed(0)
    old = build()
    torch.manual_seed(0)
    new = (other or build)()
    before, after = watch(old), watch(new)
    change(old)
    return old, new, restore(after, stored(before))


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def local_class():
    class Local:
        count = 0

    return Box(make=Local, made=[])


def with_scheduler():
    optimizer = torch.optim.Adam([weight := nn.Parameter(torch.ones(2))])
    return Box(
        weight=weight, optimizer=optimizer, decay=torch.optim.lr_scheduler.StepLR(optimizer, 2)
    )


def optimize(box):
    box.weight.grad = box.weight.detach().clone()
    box.optimizer.step()
    box.decay.step()
    return box.weight.tolist()


def by_id(box):
    for weight in box.net.parameters():
        box.seen[id(weight)] = box.seen.get(id(weight), 0) + 1
    return list(box.seen.values())


def add_hook(net):
    factor = float(net.bias.sum())
    net.register_forward_hook(lambda _, __, output: output * factor)
    net.weight.register_hook(lambda gradient: gradient * 2)
    return torch.autograd.grad(net(torch.ones(2)).sum(), net.weight)[0].tolist()


def aliasing(box):
    box.best = getattr(box, "best", None) or box.net.state_dict()
    box.net.weight.data += 1
    return box.best["weight"].tolist()


def borrowing(box):
    if box.steps == 1:
        box.weight.data = box.first.data
    box.steps, box.weight.data[0] = box.steps + 1, box.steps
    return box.first.tolist()


def bump(holder, key):
    holder[key] += 1
    return holder[key]


def bump_attribute(holder, name):
    setattr(holder, name, getattr(holder, name) + 1)
    return getattr(holder, name)


def shuffle(box):
    box.generator.shuffle(box.samples)
    return box.samples[:3]


def prune_more(net):
    prune.l1_unstructured(net, "weight", 0.2)
    return net(torch.ones(4)).tolist()


def average(box):
    box.net.weight.data += 1
    box.mean = getattr(box, "mean", None) or AveragedModel(box.net)
    box.mean.update_parameters(box.net)
    return box.mean.module.weight.tolist()


def configuration():
    from transformers import PretrainedConfig

    return PretrainedConfig(rate=1)


def use_lately(cache):
    cache.move_to_end(next(iter(cache)))
    return list(cache)


# How each kind is built, and a step that changes it and returns what it has become.
KINDS = {
    "slots": (Slotted, lambda slotted: bump_attribute(slotted, "count")),
    "closure": (counter, lambda step: step()),
    "class attribute": (local_class, lambda box: bump_attribute(box.make, "count")),
    "local class": (local_class, lambda box: box.made.append(box.make()) or len(box.made)),
    "deque": (lambda: collections.deque(maxlen=3), lambda q: q.append(sum(q) + 1) or list(q)),
    "defaultdict": (lambda: collections.defaultdict(lambda: 5), lambda found: bump(found, "a")),
    "order of a dict": (lambda: collections.OrderedDict(a=1, b=2, c=3), use_lately),
    "set": (set, lambda seen: seen.add(len(seen)) or sorted(seen)),
    "item 3,000": (lambda: [0] * 5000, lambda items: bump(items, 3000)),
    "large list": (lambda: [0] * 50_000, lambda items: bump(items, 30_000)),
    "large dict": (lambda: dict.fromkeys(range(50_000), 0), lambda items: bump(items, 30_000)),
    "inside a large list": (
        lambda: [{"n": 0} for _ in range(20_000)],
        lambda rows: bump(rows[15_000], "n"),
    ),
    "shuffled": (
        lambda: Box(samples=[(f"/d/{n}", n) for n in range(20_000)], generator=random.Random(0)),
        shuffle,
    ),
    "large array": (lambda: np.zeros(2_000_000), lambda array: bump(array, 1_234_567)),
    "write to data": (lambda: torch.zeros(2_000_000), lambda t: float(bump(t.data, 1_234_567))),
    "resized": (lambda: torch.zeros(1), lambda t: len(t.resize_(len(t) + 1).fill_(1))),
    "namespace": (lambda: argparse.Namespace(rate=1), lambda args: bump_attribute(args, "rate")),
    "config": (lambda: OmegaConf.create({"a": {"b": 1}}), lambda config: bump(config.a, "b")),
    "generator of torch": (torch.Generator, lambda g: torch.rand(1, generator=g).item()),
    "generator with no seed": (np.random.default_rng, lambda generator: generator.random()),
    "iterator": (lambda: Box(it=itertools.cycle([1, 2, 3, 4])), lambda box: next(box.it)),
    "scheduler": (with_scheduler, optimize),
    "keyed by id": (lambda: Box(net=nn.Linear(1, 1), seen={}), by_id),
    "hooks": (lambda: nn.Linear(2, 2), add_hook),
    "view of a weight": (lambda: Box(net=nn.Linear(1, 1)), aliasing),
    "borrowed memory": (lambda: Box(steps=0, weight=torch.ones(1), first=torch.ones(1)), borrowing),
    "bound iterator": (lambda: Box(next=iter(range(99)).__next__), lambda box: box.next()),
    "config of transformers": (configuration, lambda config: bump_attribute(config, "rate")),
    "pruning": (lambda: nn.Linear(4, 4), prune_more),
    "late module": (lambda: Box(net=nn.Linear(1, 1)), average),
    "lazy module": (lambda: nn.LazyLinear(2), lambda net: net(torch.ones(3)).tolist()),
    "running statistics": (
        lambda: nn.BatchNorm1d(1),
        lambda n: n(torch.eye(2, 1)).sum().item() + n.running_mean.item(),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_state_goes_on_as_it_would_have(kind):
    build, step = KINDS[kind]
    old, new, findings = moved(build, lambda thing: [step(thing) for _ in range(3)])
    assert findings == []
    assert [step(new) for _ in range(3)] == [step(old) for _ in range(3)]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(sorted(KINDS)), min_size=1, max_size=4, unique=True), st.data())
def test_changes_survive_several_attempts_and_what_a_new_attempt_did_is_undone(kinds, data):
    def build():
        torch.manual_seed(0)
        return {kind: KINDS[kind][0]() for kind in kinds}

    def step(things):
        return [KINDS[kind][1](things[kind]) for kind in kinds]

    unbroken = build()
    capture = watch(unbroken)
    step(unbroken)
    for _ in range(2):
        resumed, content = build(), stored(capture)
        capture = watch(resumed)
        assert restore(capture, content) == []
        if data.draw(st.booleans()):
            step(resumed)
            assert restore(capture, content) == []
        for _ in range(data.draw(st.integers(0, 2))):
            assert step(resumed) == step(unbroken)
    assert step(resumed) == step(unbroken)


def test_what_has_not_changed_is_not_saved_and_stays_the_new_attempts(monkeypatch):
    def build(folder):
        monkeypatch.setenv(variables.DATASET_PATH, folder)
        paths = [f"{folder}/{number}" for number in range(3)]
        return Box(
            base=nn.Linear(500, 500),
            token=f"a-long-secret-of{len(folder)}",
            paths=paths,
            port=len(folder),
        )

    old = build("/staged/one")
    capture = watch(old)
    old.paths.reverse()
    old.headers, old.opened = {"key": old.token}, "/staged/one/" + "late"
    content = stored(capture)
    assert len(content) < 10_000
    assert [word for word in (b"secret", b"staged") if word in content] == []
    new = build("/elsewhere")
    assert restore(watch(new), content) == []
    assert (new.paths[0], new.opened, new.port) == ("/elsewhere/2", "/elsewhere/late", 10)
    assert new.headers == {"key": new.token}


def test_handles_are_left_alone_and_so_is_the_flag_that_they_are_open(tmp_path):
    def use(box):
        box.file, box.is_open, box.count = io.StringIO(), True, 3
        box.lock, box.logger = threading.Lock(), logging.getLogger("own")

    _, new, findings = moved(lambda: Box(file=None, is_open=False, count=0), use)
    assert (findings, new.file, new.is_open, new.count, new.logger.name) == (
        [],
        None,
        False,
        3,
        "own",
    )


def test_a_new_object_gets_the_handle_that_this_attempt_has_made_in_its_place():
    old, new = Box(), Box()
    before, after = watch(old), watch(new)
    old.meter, new.meter = Box(bar=io.StringIO(), total=7), Box(bar=(own := io.StringIO()), total=0)
    content = stored(before)
    assert restore(after, content) == []
    assert (new.meter.bar, new.meter.total) == (own, 7)
    (finding,) = restore(watch(Box()), content)
    assert (finding.result, finding.text.partition(" ")[0]) == (Result.CLOSE, "root.meter")


def test_the_time_between_two_attempts_does_not_count_on_a_clock(monkeypatch):
    old, new = Box(start=None), Box(start=None)
    before = watch(old)
    old.start = time.time() - 10.5
    content, later = stored(before), time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: later)
    assert restore(watch(new), content) == []
    assert later - new.start == pytest.approx(10.5, abs=2)


def test_a_running_generator_is_named_unless_a_new_one_would_do():
    def noise():
        while True:
            yield random.random()

    def build():
        return Box(numbers=(number for number in range(9)), noise=noise(), idle=(n for n in "a"))

    _, _, (finding,) = moved(build, lambda box: (next(box.numbers), next(box.noise)))
    assert (finding.result, finding.text[:28]) == (Result.DIFFERS, "root.numbers cannot be saved")


def test_state_whose_holder_is_missing_is_named():
    _, _, (finding,) = moved(lambda: Box(inner=[0]), lambda box: bump(box.inner, 0), Box)
    assert (finding.result, "root.inner" in finding.text) == (Result.DIFFERS, True)


WATCHER = """
import threading, torch
readings, peak, losses, weights = [], 0, [], torch.zeros(2)
class Monitor:
    def __init__(self):
        self.seen = []
class Data(torch.utils.data.Dataset):
    def __init__(self):
        self.read = []
monitor, data, passed = Monitor(), Data(), []
def sample():
    global peak
    peak += 1
    readings.append(peak)
    weights.add_(1)
    monitor.seen.append(1.5)
    data.read.append(peak)
def watch(into, turns):
    while turns.get():
        sample()
        into.append(2)
        turns.task_done()
"""


def test_what_a_monitoring_thread_changes_stops_no_resume(tmp_path, monkeypatch):
    script = types.ModuleType("watcher")
    script.__file__ = str(tmp_path / "watcher.py")
    monkeypatch.setitem(sys.modules, "watcher", script)
    exec(WATCHER, vars(script))
    capture, turns = watch(script), queue.Queue()
    thread = threading.Thread(target=script.watch, args=(script.passed, turns), daemon=True)
    thread.start()

    def change_all():
        script.losses.append(0.5)
        turns.put(True)
        turns.join()

    change_all()
    assert restore(capture, stored(capture)) == []
    change_all()
    found = {each.text.split()[0]: each.result for each in capture.unfaithful()}
    assert found == {
        **{f"root.{n}": Result.CLOSE for n in ("readings", "peak", "monitor.seen", "passed")},
        **{f"root.{n}": Result.DIFFERS for n in ("losses", "weights", "data.read")},
    }
    turns.put(False)
    thread.join()
    assert {each.result for each in capture.unfaithful()} == {Result.DIFFERS}


def test_a_restore_that_something_has_undone_is_noticed():
    old, new = (Box(sums=[1.0], total=torch.zeros(2)) for _ in range(2))
    before, after = watch(old), watch(new)
    old.sums.append(2.0)
    old.total += 1
    changes = before.save()
    assert after.restore(changes) == []
    new.sums[1] = new.total[0] = 3.0
    said = [f"root.{name} is not as it was saved" for name in ("total", "sums")]
    assert [found.text for found in after.unfaithful()] == said
    assert b"snaplaunch" not in pickle.dumps(changes.index)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.ones(()),
        torch.ones(3, 2)[:1, 0],
        torch.ones(3, dtype=torch.bfloat16),
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.ones(2).to_sparse(),
        torch.ones(1_100_001)[1:],
    ],
)
def test_a_digest_tells_tensors_of_any_form_apart(tensor):
    assert tensor_digest(tensor) == tensor_digest(tensor.clone()) != tensor_digest(2 * tensor)


@pytest.mark.parametrize("width", [1, 1018, 1024])
def test_a_digest_tells_an_order_of_rows_from_another(width):
    rows = torch.randn(2_000_000 // width, width)
    assert tensor_digest(rows) != tensor_digest(rows.flip(0))
    assert array_digest(rows.numpy()) != array_digest(rows.numpy()[::-1])


def test_a_sketch_allows_for_rounding_and_another_folder_but_for_nothing_else():
    def against(**changes):
        return Sketch().with_(batch | changes).against(Sketch().with_(batch))

    batch = {"x": torch.randn(64, 32), "y": torch.arange(64), "file": "/one/a.jpg"}
    assert against(file="/other/a.jpg") == Result.MATCHED
    assert against(x=batch["x"] * (1 + 1e-6)) == Result.CLOSE
    others = [{"x": batch["x"].flip(0)}, {"y": batch["y"].flip(0)}, {"file": "/one/b.jpg"}]
    assert [against(**changes) for changes in others] == [Result.DIFFERS] * 3


class Meters:
    def __init__(self):
        self.meters = {"loss": 1.5}

    def __getattr__(self, name):
        if name in self.meters:
            return self.meters[name]
        raise AttributeError(name)


class Dotted(dict):
    def __getattr__(self, name):
        return self[name]


def test_a_new_object_may_look_up_its_attributes_by_itself():
    _, new, findings = moved(list, lambda root: root.extend([Meters(), Dotted(lr=0.5)]))
    assert (new[0].loss, new[1].lr, findings) == (1.5, 0.5, [])
