"""What a script does around its loop must not change where a resumed run ends."""

import copy
import json
from collections import deque

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from snaplaunch import Session
from snaplaunch.training.session import Stopped
from tests.training.sessions import assert_resumes_exactly, attempts, on_ranks, stop

POINTS = torch.randn(60, 4, generator=torch.Generator().manual_seed(1))
STOPS = [(1,), (2,), (5,), (1, 2, 3, 6, 7)]


class Kit:
    def __init__(self, session, num_workers=0):
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1)
        self.model = session.parallel(nn.Sequential(*layers))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05)
        session.register(model=self.model, optimizer=self.optimizer)
        self.batches = session.batches(POINTS, 12, num_workers=num_workers)

    def loss(self, batch):
        return (self.model(batch) - batch[:, :1]).square().mean()

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def train(self, steps):
        for _ in steps:
            self.update(self.loss(next(self.batches)))
        return self.model


def peek(session, steps):
    kit = Kit(session, num_workers=1)
    assert next(kit.batches).shape == (12, 4)
    return kit.train(steps(9))


def constant(session, steps):
    kit = Kit(session)
    batch = next(kit.batches)
    mean = batch.mean(0)
    for _ in steps(9):
        batch = next(kit.batches)
        kit.update(kit.loss(batch - mean))
    return kit.model


def constant_and_work_before_each_draw(session, steps):
    kit = Kit(session)
    mean = next(kit.batches).mean(0)
    for _ in steps(9):
        fake = kit.model(torch.randn(4, 4)).mean()
        kit.update(fake + kit.loss(next(kit.batches) - mean))
    return kit.model


def kept(session, steps):
    kit = Kit(session)
    fixed = next(kit.batches)
    for _ in steps(9):
        kit.update(kit.loss(next(kit.batches)) + kit.loss(fixed))
    return kit.model


def ahead(session, steps):
    kit = Kit(session, num_workers=1)
    batch = next(kit.batches)
    for _ in steps(9):
        loss = kit.loss(batch)
        batch = next(kit.batches)
        kit.update(loss / 2)
    return kit.model


def ahead_as_a_copy(session, steps):
    kit = Kit(session)
    batch = next(kit.batches) / 2
    for _ in steps(9):
        kit.update(kit.loss(batch))
        batch = next(kit.batches) / 2
    return kit.model


def ahead_at_the_top(session, steps):
    kit = Kit(session)
    batch = next(kit.batches)
    for _ in steps(9):
        following = next(kit.batches)
        kit.update(kit.loss(batch))
        batch = following
    return kit.model


def kept_and_ahead(session, steps):
    kit = Kit(session)
    fixed, batch = next(kit.batches), next(kit.batches)
    for _ in steps(9):
        inputs = batch
        kit.update(kit.loss(inputs) + kit.loss(fixed))
        batch = next(kit.batches)
    return kit.model


def scheduler_after_register(session, steps):
    kit = Kit(session)
    (group,) = kit.optimizer.param_groups
    scheduler = lr_scheduler.LinearLR(kit.optimizer, 0.1, total_iters=7)
    session.register(scheduler=scheduler)
    for _ in steps(9):
        kit.update(kit.loss(next(kit.batches)) * group["lr"])
        scheduler.step()
    return kit.model


def changes_after_register(session, steps):
    kit = Kit(session)
    nn.init.orthogonal_(kit.model[0].weight)
    kit.loss(POINTS).backward()
    average = copy.deepcopy(kit.model)
    session.register(average=average)
    average.load_state_dict(kit.model.state_dict())
    for _ in steps(9):
        kit.update(kit.loss(next(kit.batches)))
        for mean, now in zip(average.parameters(), kit.model.parameters(), strict=True):
            mean.data.lerp_(now.data, 0.1)
    return average


def update_in_every_fourth_step(session, steps):
    kit = Kit(session)
    for step in steps(9):
        with session.accumulating(kit.model, sync=step % 4 == 0):
            kit.loss(next(kit.batches)).backward()
        if step % 4 == 0:
            kit.optimizer.step()
            kit.optimizer.zero_grad()
    return kit.model


def update_a_step_late(session, steps):
    kit = Kit(session)
    for _ in steps(9):
        kit.optimizer.step()
        kit.optimizer.zero_grad()
        kit.loss(next(kit.batches)).backward()
    return kit.model


def gradients_never_dropped(session, steps):
    kit = Kit(session)
    for _ in steps(9):
        kit.loss(next(kit.batches)).backward()
        kit.optimizer.step()
    return kit.model


def two_loops(session, steps):
    kit = Kit(session)
    kit.train(steps(5))
    kit.optimizer.param_groups[0]["lr"] /= 2
    kit.model[0].weight.data += torch.randn(8, 4) * next(kit.batches).mean()
    return kit.train(steps(9))


def two_loops_by_until(session, steps):
    kit = Kit(session)
    kit.train(steps(9, until=lambda: session.step >= 4))
    kit.optimizer.param_groups[0]["lr"] /= 2
    return kit.train(steps(9))


@pytest.mark.parametrize("stops", STOPS, ids=str)
@pytest.mark.parametrize(
    "script",
    [
        peek,
        constant,
        constant_and_work_before_each_draw,
        kept,
        ahead,
        ahead_as_a_copy,
        ahead_at_the_top,
        kept_and_ahead,
        scheduler_after_register,
        changes_after_register,
        update_in_every_fourth_step,
        update_a_step_late,
        gradients_never_dropped,
        two_loops,
        two_loops_by_until,
    ],
)
def test_it_resumes_to_the_same_bytes(script, stops, tmp_path):
    assert_resumes_exactly(script, tmp_path, stops)


def test_a_queue_of_batches_fetched_ahead_resumes(tmp_path):
    def script(session, steps):
        kit = Kit(session)
        queue = deque([next(kit.batches), next(kit.batches)])
        for _ in steps(9):
            kit.update(kit.loss(queue.popleft()))
            queue.append(next(kit.batches))
        return kit.model

    assert_resumes_exactly(script, tmp_path, (3, 7))


def test_a_finished_run_that_starts_again_ends_as_before(tmp_path):
    first, again = (attempts(changes_after_register, tmp_path).state_dict() for _ in range(2))
    torch.testing.assert_close(again, first, rtol=0, atol=0)


def test_register_restores_at_once(tmp_path):
    trained = attempts(kept, tmp_path)
    with Session(output_dir=tmp_path) as session:
        assert torch.equal(Kit(session).model[0].weight, trained[0].weight)


def constant_from_the_batch_fetched_ahead(session, steps):
    kit = Kit(session)
    batch = next(kit.batches)
    mean = batch.mean(0)
    for _ in steps(9):
        kit.update(kit.loss(batch - mean))
        batch = next(kit.batches)


def copy_fetched_ahead_at_the_top(session, steps):
    kit = Kit(session)
    batch = next(kit.batches) / 2
    for _ in steps(9):
        following = next(kit.batches) / 2
        kit.update(kit.loss(batch))
        batch = following


@pytest.mark.parametrize(
    "script", [constant_from_the_batch_fetched_ahead, copy_fetched_ahead_at_the_top]
)
def test_an_early_batch_that_cannot_be_given_back_is_announced(script, tmp_path, capsys):
    attempts(script, tmp_path, (5,))
    assert "Draw each step's batch inside the step" in capsys.readouterr().err


@pytest.mark.parametrize("script", [constant, kept])
def test_a_script_that_draws_inside_its_steps_gets_no_warning(script, tmp_path, capsys):
    attempts(script, tmp_path, (5,))
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("early", [False, True])
def test_a_stateful_loader_resumes_unless_it_warns_of_an_early_draw(early, tmp_path, capsys):
    def script(session, steps):
        kit, loader = Kit(session), StatefulDataLoader(POINTS, batch_size=4)
        session.register(loader=loader)
        kit.batches = iter(loader)
        if early:
            next(kit.batches)
        return kit.train(steps(9))

    if early:
        attempts(script, tmp_path)
    else:
        assert_resumes_exactly(script, tmp_path, (3, 5))
    assert ("loader gave a batch before steps()" in capsys.readouterr().err) == early


def test_gradients_that_will_be_dropped_take_no_room(tmp_path):
    attempts(kept, tmp_path)
    state = torch.load(tmp_path / "checkpoints/step_9/state.pt", weights_only=True)
    assert state["gradients"] == [{}]


class Irregular(nn.Module):
    """Needs a static graph: one layer is unused, and one is recomputed twice."""

    def __init__(self):
        super().__init__()
        self.last, self.unused = nn.Linear(600, 1), nn.Linear(2, 2)
        self.twice, self.first = nn.Linear(600, 600), nn.Linear(4, 600)

    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = checkpoint(self.twice, x, use_reentrant=True).tanh()
        return self.last(x)


def static_graph(session, steps, wrap=None):
    model = (wrap or session.parallel)(Irregular(), static_graph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    session.register(model=model, optimizer=optimizer)
    batches = session.batches(POINTS, 12)
    for _ in steps(6):
        model(next(batches)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def check_static_graph(folder):
    assert_resumes_exactly(static_graph, folder, (1, 3))
    plain = nn.parallel.DistributedDataParallel
    theirs = attempts(lambda *both: static_graph(*both, wrap=plain), folder / "plain")
    ours = attempts(static_graph, folder / "unbroken")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def check_leftovers(folder):
    for script in (update_in_every_fourth_step, update_a_step_late, ahead_as_a_copy):
        assert_resumes_exactly(script, folder / script.__name__, (2, 3, 5))


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_static_graph, check_leftovers])
def test_on_three_ranks(check, tmp_path):
    on_ranks(3, check, tmp_path)


def test_nothing_that_is_logged_outside_the_steps_is_lost(tmp_path):
    with Session(output_dir=tmp_path) as session:
        for number in range(3):
            session.log({"probe": number})
        for _ in session.steps(1):
            session.log({"loss": 1})
            session.log({"loss": 2})
        session.log({"test": 3})
        session.log({"test": 4})
        lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [
        *({"step": 0, "probe": number} for number in range(3)),
        {"step": 1, "loss": 2, "test": 3},
        {"step": 1, "test": 4},
    ]


LEAVING = """
import signal, sys, snaplaunch
with snaplaunch.Session() as session:
    for step in range(1, 4) if sys.argv[1] == "own" else session.steps(3):
        if step == (3 if sys.argv[1] == "late" else 2):
            signal.raise_signal(signal.SIGTERM)
        if session.stop_requested and sys.argv[1] != "late":
            if sys.argv[1] == "exit":
                sys.exit()
            break
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "outcome"),
    [
        ("own", "interrupted"),
        ("break", "interrupted"),
        ("exit", "interrupted"),
        ("late", "finished"),
    ],
)
def test_a_script_that_leaves_because_of_a_stop_has_not_finished(project, how, outcome):
    project.write("leaving.py", LEAVING)
    project.commit()
    project.launch("script=leaving.py", f"script_args={how}", code=None)
    assert project.run().status["state"] == outcome


def check_late_stop(folder):
    with pytest.raises(Stopped), Session(output_dir=folder) as session:  # noqa: PT012
        session.register(model=nn.Linear(1, 1))
        for step in session.steps(200):
            if (step, session.rank) == (100, 1):
                stop()
    assert 100 <= session.step <= 109
    assert (folder / f"checkpoints/step_{session.step}").is_dir()


@pytest.mark.slow
def test_fast_ranks_stop_together_soon_after_one_is_asked(tmp_path):
    on_ranks(2, check_late_stop, tmp_path)
