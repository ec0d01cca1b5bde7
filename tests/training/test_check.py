"""The check of a resume under a session and the built-in loop, with no launcher."""

import copy
import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from snaplaunch.client import Stopped
from snaplaunch.ranks.check.steps import Record
from snaplaunch.ranks.digests import Sketch
from snaplaunch.ranks.seeding import Generators, generators_restored
from snaplaunch.runs.checks import Result
from snaplaunch.runs.failures import MismatchError
from tests.training.sessions import assert_resumes_exactly, attempts, built_in, stop, target


def loop(build, use=lambda thing: None, register=False):
    """Return a script that also holds `build(model, optimizer)`, and uses that in each step."""

    def script(session, steps):
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        session.register(model=model, optimizer=optimizer)
        thing = build(model, optimizer)
        if register:
            session.register(thing=thing)
        for _ in steps(6):
            optimizer.zero_grad()
            (model(torch.randn(2)) * (use(thing) or 1)).sum().backward()
            optimizer.step()
        return model

    return script


def nudge(model):
    model.weight.data += 1


UNREGISTERED = {
    "thing (StepLR)": (lambda _, o: torch.optim.lr_scheduler.StepLR(o, 2), lambda it: it.step()),
    "thing (Linear)": (lambda *_: nn.Linear(1, 1), nudge),
    "thing (Random)": (lambda *_: random.Random(0), lambda it: it.random()),
    "thing (Generator)": (lambda *_: np.random.default_rng(0), lambda it: it.random()),
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", UNREGISTERED)
def test_unregistered_state_is_named_at_once_stops_a_resume_and_can_be_registered(
    tmp_path, capsys, name
):
    with pytest.raises(MismatchError) as raised:
        attempts(loop(*UNREGISTERED[name]), tmp_path / "run", (3,))
    assert f"{name} is not registered" in str(raised.value)
    assert (
        f"register {name}, or a resume will find it different and stop." in capsys.readouterr().err
    )
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_3"]
    assert_resumes_exactly(loop(*UNREGISTERED[name], register=True), tmp_path, (3,))
    assert "register" not in capsys.readouterr().err.replace("unregister", "")


def test_a_cycle_over_a_loader_stops_a_resume(tmp_path):
    script = loop(lambda *_: itertools.cycle(DataLoader(range(1, 3))), next)
    with pytest.raises(MismatchError, match=r"thing \(cycle\)"):
        attempts(script, tmp_path, (3,))


def test_other_variables_are_named_and_clocks_bars_and_files_are_not(tmp_path, capsys):
    from tqdm import tqdm

    def script(session, steps):
        session.register(model=nn.Linear(1, 1))
        losses, count, started, bar = [], 0, time.time(), tqdm(disable=True)
        with (tmp_path / "log").open("a") as file:
            for step in steps(4):
                losses.append(step)
                count, started = count + 1, time.time()
                bar.update()
                print(started, file=file)

    attempts(script, tmp_path / "run", (2,))
    assert "as it is not registered: count, losses.\n" in capsys.readouterr().err


def test_a_script_that_brings_its_scheduler_back_by_itself_goes_on(tmp_path):
    def script(session, steps):
        optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 0.1)
        decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        session.register(model=model)
        for _ in range(session.step):
            optimizer.step(), decay.step()
        for _ in steps(4):
            optimizer.step(), decay.step()
        return decay.last_epoch

    assert attempts(script, tmp_path, (2,)) == 4


def test_a_reference_that_is_copied_from_the_restored_model_stops_a_resume(tmp_path):
    with pytest.raises(MismatchError, match=r"set-up has given thing\.weight other values"):
        attempts(loop(lambda model, _: copy.deepcopy(model)), tmp_path, (3,))


def test_an_object_that_does_not_take_its_state_back_stops_a_resume(tmp_path):
    class Forgetful:
        def __init__(self, *_):
            self.sums = torch.zeros(2)

        def state_dict(self):
            return {"sums": self.sums, "time": time.time()}

        def load_state_dict(self, state):
            pass

    script = loop(Forgetful, lambda thing: thing.sums.add_(1).sum().item(), register=True)
    with pytest.raises(MismatchError, match=r"differs: thing/sums is not as it was saved$"):
        attempts(script, tmp_path, (3,))


class Files(torch.utils.data.Dataset):
    def __init__(self, folder, numbers):
        self.samples = [(f"{folder}/{number}.jpg", number % 2) for number in numbers]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return index


ROWS = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
DATA = {  # at first, at the resume, and what the check says
    "another folder": (Files("/a", range(9)), Files("/b", range(9)), ""),
    "rounding": (TensorDataset(ROWS), TensorDataset(ROWS * (1 + 1e-6)), "close"),
    "listed anew": (Files("/a", range(9)), Files("/b", range(8, -1, -1)), "close"),
    "listed anew under a split": (
        Subset(Files("/a", range(9)), range(6)),
        Subset(Files("/a", range(8, -1, -1)), range(6)),
        "holds other samples",
    ),
    "one other file": (
        Files("/a", range(999)),
        Files("/a", [0, 1001, *range(2, 999)]),
        "holds other",
    ),
    "more rows": (TensorDataset(ROWS[:47]), TensorDataset(ROWS), "has 50 samples, and had 47"),
    "other values": (TensorDataset(ROWS), TensorDataset(-ROWS), "other values"),
    "another split": (Subset(range(9), [0, 1, 2]), Subset(range(9), [0, 1, 3]), "holds other"),
    "a list": ([{"x": 1}, {"x": 2}], [{"x": 1}, {"x": 3}], "holds other samples"),
}


@pytest.mark.parametrize("case", DATA)
def test_data_that_has_changed_stops_a_resume_unless_nobody_could_help_it(tmp_path, capsys, case):
    *sets, said = DATA[case]

    def script(session, steps):
        session.register(model=nn.Linear(1, 1))
        batches = session.batches(copy.deepcopy(sets[session.resumed]), 1)
        for _ in steps(3):
            next(batches)

    if said in ("", "close"):
        attempts(script, tmp_path, (1,))
        assert ("resume check: close" in capsys.readouterr().err) == bool(said)
    else:
        with pytest.raises(MismatchError, match=f"batches_0.* {said}"):
            attempts(script, tmp_path, (1,))


def test_a_stream_that_has_lost_a_file_stops_a_resume(tmp_path):
    class Shards(torch.utils.data.IterableDataset):
        def __init__(self):
            self.source = {"files": [*sorted(map(str, tmp_path.glob("*.jsonl"))), time.time()]}

        def __iter__(self):
            return iter(self.source["files"])

    def script(session, steps):
        session.register(model=nn.Linear(1, 1))
        loader = DataLoader(Shards())
        for _ in steps(3):
            (tmp_path / "c.jsonl").unlink(missing_ok=True)
        return loader

    for name in "abc":
        (tmp_path / f"{name}.jsonl").touch()
    with pytest.raises(MismatchError, match=r"loader\.dataset has 2 files, and had 3"):
        attempts(script, tmp_path / "run", (1,))


CALLS = {"forward": 0}


class Counting(nn.Linear):
    """It keeps state beside its state_dict, and in a global."""

    def __init__(self, after=0):
        super().__init__(4, 2)
        CALLS["forward"], self.history, self.here = 0, [], threading.local()
        self.here.after = after
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def forward(self, inputs):
        CALLS["forward"] += 1
        self.history.append(float(inputs.sum()))
        self.scale *= 0.9
        if CALLS["forward"] == self.here.after:
            stop()
        return super().forward(inputs) * self.scale + sum(self.history) / CALLS[
            "forward"
        ] * torch.arange(2)


def rows():
    return TensorDataset(ROWS.clone(), torch.arange(50) % 2)


def test_the_built_in_loop_saves_whatever_changes_in_the_model_and_the_project(tmp_path):
    options = {"max_steps": 6, "batch_size": 4}
    with pytest.raises(Stopped):
        built_in(tmp_path, target(Counting, after=3), target(rows), **options)
    _, resumed = built_in(tmp_path, target(Counting), target(rows), **options)
    assert resumed == built_in(tmp_path / "unbroken", target(Counting), target(rows), **options)[1]


FIRST = Record(0, 7, 1, 2, Sketch(3, 1.0, 0.01), 2.0)


@pytest.mark.parametrize(
    ("changes", "result"),
    [
        ({}, None),
        ({"loss": 2.0001}, Result.CLOSE),
        ({"generators": 9}, Result.CLOSE),
        ({"batch": Sketch(4, 1.0, 0.01), "loss": 3.0}, Result.CLOSE),
        ({"batch": Sketch(3, 1.001, 0.01), "loss": 3.0}, Result.DIFFERS),
        ({"loss": 2.1}, Result.DIFFERS),
        ({"samples": 9}, Result.DIFFERS),
    ],
)
def test_a_repeated_step_differs_only_in_what_could_have_been_saved(changes, result):
    found = FIRST._replace(**changes).against(FIRST)
    assert (found and found.result) == result


def test_a_save_sets_no_generator_of_a_gpu_that_has_not_moved(monkeypatch):
    class Watched:
        state, sets = torch.zeros(4), 0

        def get_state(self):
            return self.state

        def set_state(self, state):
            self.state, self.sets = state, self.sets + 1

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator := Watched(),))
    with generators_restored(with_gpu=True):
        pass
    assert generator.sets == 0
    before, generator.state = Generators.now(with_gpu=True), torch.ones(4)
    before.restore()
    assert (generator.sets, generator.state.tolist()) == (1, [0] * 4)
